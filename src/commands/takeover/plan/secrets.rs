//! The Secrets that an installation's classes, volumes and snapshots name.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::installation::Installation;
use crate::commands::kubernetes::objects::{strings_of, text_of};
use crate::params::Strings;

/// A namespace and a name. In a class, either may be a template.
pub type Secret = (String, String);

fn named_in(strings: &Strings) -> impl Iterator<Item = (&str, Secret)> {
    strings.iter().filter_map(|(key, name)| {
        let purpose = key.strip_suffix("-secret-name")?;
        let namespace = strings.get(&format!("{purpose}-secret-namespace"))?;
        (!name.is_empty()).then(|| (purpose.rsplit('/').next().unwrap_or(purpose), (namespace.clone(), name.clone())))
    })
}

pub fn reference(value: &Value) -> Option<Secret> {
    Some((value["namespace"].as_str()?.to_owned(), value["name"].as_str()?.to_owned()))
}

/// Those that the controller's sidecars read. A node's come from the kubelet.
pub fn of_controller(Installation { objects, driver, .. }: &Installation<'_>) -> BTreeSet<Secret> {
    let mut all = BTreeSet::new();
    for item in &objects.items {
        let (spec, csi) = (&item["spec"], &item["spec"]["csi"]);
        if [&item["provisioner"], &item["driver"], &spec["driver"], &csi["driver"]].iter().any(|name| *name == driver) {
            for strings in [&item["parameters"], &item["metadata"]["annotations"]].map(strings_of) {
                all.extend(
                    named_in(&strings).filter(|(purpose, _)| !purpose.starts_with("node-")).map(|(_, secret)| secret),
                );
            }
            all.extend(
                ["controllerExpandSecretRef", "controllerPublishSecretRef"]
                    .iter()
                    .filter_map(|key| reference(&csi[key])),
            );
        }
    }
    all
}

/// The chart's `classSecrets`.
pub fn grants(secrets: &BTreeSet<Secret>) -> Value {
    let mut namespaces: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (namespace, name) in secrets.iter().filter(|(namespace, _)| !namespace.contains("${")) {
        namespaces.entry(namespace).or_default().push(name);
    }
    namespaces.values_mut().filter(|names| names.iter().any(|name| name.contains("${"))).for_each(Vec::clear);
    json!({"namespaces": namespaces, "all": secrets.iter().any(|(namespace, _)| namespace.contains("${"))})
}

/// An entry of the chart's `credentials`, from the first class whose Secrets a pod could mount.
pub fn credentials(installation: &Installation<'_>, cluster: &str) -> Option<Value> {
    let classes = installation.objects.classes("StorageClass", &installation.driver);
    classes.filter(|class| text_of(&class["parameters"]["clusterID"]) == cluster).find_map(|class| {
        let parameters = strings_of(&class["parameters"]);
        let secret_for = |wanted| {
            let (_, (namespace, name)) = named_in(&parameters).find(|(purpose, _)| *purpose == wanted)?;
            (namespace == installation.namespace && !name.contains("${")).then_some(name)
        };
        Some(json!({"controllerSecret": secret_for("provisioner")?, "nodeSecret": secret_for("node-stage")?}))
    })
}
