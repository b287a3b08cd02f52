//! Finds the Secrets that an installation's classes, volumes and snapshots name.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::installation::Installation;
use crate::commands::kubernetes::objects::{strings_of, text_of};
use crate::params::Strings;

/// The namespace and the name of a Secret. In a class, either part may be a template such as `${pvc.namespace}`.
pub type Secret = (String, String);

/// Returns the Secrets that parameters or annotations name, each with its purpose, such as `provisioner` or
/// `node-stage`.
fn named_in(strings: &Strings) -> Vec<(&str, Secret)> {
    let mut found = Vec::new();
    for (key, name) in strings {
        let Some(prefix) = key.strip_suffix("-secret-name") else { continue };
        let Some(namespace) = strings.get(&format!("{prefix}-secret-namespace")) else { continue };
        if !name.is_empty() {
            let purpose = prefix.rsplit('/').next().unwrap_or(prefix);
            found.push((purpose, (namespace.clone(), name.clone())));
        }
    }
    found
}

fn is_template(text: &str) -> bool {
    text.contains("${")
}

/// Parses a Kubernetes `SecretReference`.
pub fn reference(value: &Value) -> Option<Secret> {
    Some((value["namespace"].as_str()?.to_owned(), value["name"].as_str()?.to_owned()))
}

/// Returns the Secrets that the controller's sidecars read.
/// The node plugin needs no access, because the kubelet reads its Secrets.
pub fn of_controller(installation: &Installation<'_>) -> BTreeSet<Secret> {
    let mut all = BTreeSet::new();
    for item in &installation.objects.items {
        let csi = &item["spec"]["csi"];
        let driver_fields = [&item["provisioner"], &item["driver"], &item["spec"]["driver"], &csi["driver"]];
        if !driver_fields.iter().any(|name| **name == installation.driver) {
            continue;
        }
        for strings in [strings_of(&item["parameters"]), strings_of(&item["metadata"]["annotations"])] {
            for (purpose, secret) in named_in(&strings) {
                if !purpose.starts_with("node-") {
                    all.insert(secret);
                }
            }
        }
        for key in ["controllerExpandSecretRef", "controllerPublishSecretRef"] {
            if let Some(secret) = reference(&csi[key]) {
                all.insert(secret);
            }
        }
    }
    all
}

/// Returns the chart value `classSecrets` that lets the controller read these Secrets.
pub fn grants(secrets: &BTreeSet<Secret>) -> Value {
    let mut needs_all_namespaces = false;
    let mut namespaces: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (namespace, name) in secrets {
        if is_template(namespace) {
            needs_all_namespaces = true;
        } else {
            namespaces.entry(namespace).or_default().push(name);
        }
    }
    // A template can produce any name, and an empty list grants every Secret of the namespace.
    for names in namespaces.values_mut() {
        if names.iter().any(|name| is_template(name)) {
            names.clear();
        }
    }
    json!({"namespaces": namespaces, "all": needs_all_namespaces})
}

/// Returns the cluster's entry for the chart value `credentials`, from the first StorageClass whose Secrets the
/// driver's pods can mount.
pub fn credentials(installation: &Installation<'_>, cluster: &str) -> Option<Value> {
    for class in installation.objects.classes("StorageClass", &installation.driver) {
        if text_of(&class["parameters"]["clusterID"]) != cluster {
            continue;
        }
        let parameters = strings_of(&class["parameters"]);
        let controller = mountable_secret(installation, &parameters, "provisioner");
        let node = mountable_secret(installation, &parameters, "node-stage");
        if let (Some(controller), Some(node)) = (controller, node) {
            return Some(json!({"controllerSecret": controller, "nodeSecret": node}));
        }
    }
    None
}

/// Returns the name of the class's Secret for one purpose, if that Secret has a fixed name and is in the driver's
/// namespace.
fn mountable_secret(installation: &Installation<'_>, parameters: &Strings, wanted: &str) -> Option<String> {
    let (_, (namespace, name)) = named_in(parameters).into_iter().find(|(purpose, _)| *purpose == wanted)?;
    if namespace == installation.namespace && !is_template(&name) { Some(name) } else { None }
}
