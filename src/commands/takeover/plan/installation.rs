//! What the objects of a running ceph-csi say about it.

use serde_json::Value;

use crate::commands::Objects;
use crate::commands::kubernetes::objects::{list_of, name_of, namespace_of, text_of};
use crate::error::{Result, bail, error};

/// The DaemonSet of its nodes, or the Deployment of its controller.
pub struct Workload<'a> {
    pub object: &'a Value,
    /// ceph-csi's own container.
    pub plugin: Container<'a>,
}

#[derive(Clone, Copy)]
pub struct Container<'a>(pub &'a Value);

pub struct Installation<'a> {
    pub objects: &'a Objects,
    pub driver: String,
    pub namespace: &'a str,
    pub node: Workload<'a>,
    pub controller: Workload<'a>,
}

impl Container<'_> {
    /// The last value counts. One that is not given with `=` reads as `true`.
    pub fn flag(self, name: &str) -> Option<String> {
        let value = list_of(&self.0["args"]).iter().rev().find_map(|word| {
            let rest = text_of(word).trim_start_matches('-').strip_prefix(name)?;
            if rest.is_empty() { Some("true") } else { rest.strip_prefix('=') }
        });
        let variables =
            list_of(&self.0["env"]).iter().filter_map(|entry| entry["name"].as_str().zip(entry["value"].as_str()));
        let expanded =
            variables.fold(value?.to_owned(), |text, (name, value)| text.replace(&format!("$({name})"), value));
        Some(expanded).filter(|text| !text.is_empty())
    }

    pub fn is_on(self, name: &str) -> bool {
        self.flag(name).is_some_and(|value| crate::params::boolean(&value) == Ok(true))
    }

    fn driver(self) -> String {
        self.flag("drivername").unwrap_or_else(|| "rbd.csi.ceph.com".to_owned())
    }
}

impl<'a> Workload<'a> {
    fn all(objects: &'a Objects, kind: &'a str, role: &'a str) -> impl Iterator<Item = Self> {
        objects.of_kind(kind).filter_map(move |object| {
            let is_plugin =
                |container: &Container<'_>| container.flag("type").as_deref() == Some("rbd") && container.is_on(role);
            containers(object).find(is_plugin).map(|plugin| Self { object, plugin })
        })
    }

    pub fn pod(&self) -> &'a Value {
        &self.object["spec"]["template"]["spec"]
    }

    /// As kubectl names it.
    pub fn reference(&self) -> String {
        format!("{}/{}", text_of(&self.object["kind"]).to_lowercase(), name_of(self.object))
    }

    pub fn sidecar(&self, name: &str) -> Option<Container<'a>> {
        containers(self.object).find(|container| container.0["name"] == name)
    }

    /// The ConfigMap and its key that the plugin sees as this file.
    pub fn config_file(&self, directory: &str, file: &'a str) -> Option<(&'a str, &'a str)> {
        let mounts = list_of(&self.plugin.0["volumeMounts"]);
        let mount = mounts.iter().find(|mount| text_of(&mount["mountPath"]).trim_end_matches('/') == directory)?;
        let volume = list_of(&self.pod()["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?;
        let mut sources =
            list_of(&volume["projected"]["sources"]).iter().chain([volume]).map(|source| &source["configMap"]);
        sources.find_map(|map| match list_of(&map["items"]) {
            [] => Some((map["name"].as_str()?, file)),
            items => map["name"].as_str().zip(items.iter().find(|item| item["path"] == file)?["key"].as_str()),
        })
    }
}

fn containers(workload: &Value) -> impl Iterator<Item = Container<'_>> {
    list_of(&workload["spec"]["template"]["spec"]["containers"]).iter().map(Container)
}

impl<'a> Installation<'a> {
    /// `wanted` chooses among several.
    pub fn find(objects: &'a Objects, wanted: &str) -> Result<Self> {
        let mut nodes: Vec<_> = Workload::all(objects, "DaemonSet", "nodeserver").collect();
        let names: Vec<_> = nodes.iter().map(|node| node.plugin.driver()).collect();
        nodes.retain(|node| names.len() == 1 || node.plugin.driver() == wanted);
        let (Some(node), true) = (nodes.pop(), nodes.is_empty()) else {
            match names.len() {
                0 => bail!(NotFound, "no DaemonSet runs ceph-csi's RBD driver; get the daemonsets of all namespaces"),
                _ => {
                    bail!(Invalid, "the DaemonSets run the drivers {}; choose one with --drivername", names.join(", "))
                }
            }
        };
        let (driver, namespace) = (node.plugin.driver(), namespace_of(node.object));
        let controller = Workload::all(objects, "Deployment", "controllerserver")
            .find(|controller| controller.plugin.driver() == driver && namespace_of(controller.object) == namespace)
            .ok_or_else(|| {
                error!(
                    NotFound,
                    "no Deployment in {namespace} runs the controller of {driver}; get the deployments too"
                )
            })?;
        Ok(Self { objects, driver, namespace, node, controller })
    }

    pub fn has_operator(&self) -> bool {
        list_of(&self.node.object["metadata"]["ownerReferences"]).iter().any(|owner| owner["kind"] == "Driver")
    }

    pub fn helm_release(&self) -> Option<&'a str> {
        self.node.object["metadata"]["annotations"]["meta.helm.sh/release-name"].as_str()
    }

    /// `None` if there is no such key.
    pub fn read_config(&self, (name, key): (&str, &str)) -> Option<&'a str> {
        self.objects.find("ConfigMap", self.namespace, name)?["data"][key].as_str()
    }
}
