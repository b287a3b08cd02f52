//! Recovered volumes as an orchestrator's objects.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::recover::{Recovered, RecoveredSnapshot, RecoveredVolume};
use crate::id::digest;
use crate::params::AccessMode;

pub struct KubernetesOptions<'a> {
    pub driver: &'a str,
    pub storage_class: &'a str,
    /// Namespace and name.
    pub secret: Option<&'a (String, String)>,
}

/// Namespace and name.
type Claim<'a> = (&'a String, &'a String);

/// Everything is retained on delete, until the operator has seen that it is right.
pub fn kubernetes_list(recovered: &Recovered, options: &KubernetesOptions<'_>) -> Value {
    let claims = unambiguous(
        recovered.volumes.iter().map(|volume| volume.summary.namespace.as_ref().zip(volume.summary.claim.as_ref())),
    );
    let requests = unambiguous(
        recovered.snapshots.iter().map(|snapshot| snapshot.owner.get("/namespace").zip(snapshot.owner.get("/name"))),
    );
    let namespaces: BTreeSet<_> = claims.iter().chain(&requests).flatten().map(|(namespace, _)| namespace).collect();
    let namespace = |name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});

    let (mut items, mut names): (Vec<Value>, _) = (namespaces.into_iter().map(namespace).collect(), BTreeSet::new());
    let mut name_for = |wanted: &str, prefix: &str, id: &str| {
        let is_free = is_object_name(wanted) && names.insert(format!("{prefix} {wanted}"));
        if is_free { wanted.to_owned() } else { format!("{prefix}-{}", hex::encode(digest::<16>(&[id.as_bytes()]))) }
    };
    for (volume, claim) in recovered.volumes.iter().zip(&claims) {
        let summary = &volume.summary;
        let name = name_for(
            summary.persistent_volume.as_ref().unwrap_or(&summary.request_name),
            "pv",
            &summary.id.to_string(),
        );
        items.extend(volume_objects(volume, &name, *claim, options));
    }
    for (snapshot, request) in recovered.snapshots.iter().zip(&requests) {
        let name =
            name_for(snapshot.owner.get("content/name").unwrap_or(&snapshot.request_name), "snapshot", &snapshot.id);
        items.extend(snapshot_objects(snapshot, &name, *request, options));
    }
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// A retained volume and its successor both carry the claim's name, and nothing says which is meant.
fn unambiguous<'a>(claims: impl Iterator<Item = Option<Claim<'a>>>) -> Vec<Option<Claim<'a>>> {
    let (claims, mut counts): (Vec<_>, BTreeMap<Claim<'a>, usize>) = (claims.collect(), BTreeMap::new());
    claims.iter().flatten().for_each(|claim| *counts.entry(*claim).or_default() += 1);
    for ((namespace, name), count) in counts.iter().filter(|(_, count)| **count > 1) {
        tracing::warn!("{count} objects were made for {namespace}/{name}, so none is bound to it; choose one yourself");
    }
    claims.into_iter().map(|claim| claim.filter(|claim| counts.get(claim) == Some(&1))).collect()
}

fn is_object_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_label = |label: &str| {
        label.starts_with(is_plain) && label.ends_with(is_plain) && label.chars().all(|c| is_plain(c) || c == '-')
    };
    text.len() <= 253 && text.split('.').all(is_label)
}

fn volume_mode(is_block: bool) -> &'static str {
    if is_block { "Block" } else { "Filesystem" }
}

fn volume_objects(
    volume: &RecoveredVolume,
    name: &str,
    claim: Option<Claim<'_>>,
    options: &KubernetesOptions<'_>,
) -> Vec<Value> {
    let mode = |mode: &AccessMode| match mode {
        AccessMode::OneWorkload => "ReadWriteOncePod",
        AccessMode::OneNode => "ReadWriteOnce",
        AccessMode::Readers => "ReadOnlyMany",
        AccessMode::Shared => "ReadWriteMany",
    };
    let modes: BTreeSet<_> = volume.access.modes.iter().map(mode).collect();
    let storage = json!({"storage": volume.summary.size_bytes.to_string()});
    let common = json!({"accessModes": modes, "volumeMode": volume_mode(volume.access.block), "storageClassName": options.storage_class});

    let mut spec = common.clone();
    spec["capacity"] = storage.clone();
    spec["persistentVolumeReclaimPolicy"] = "Retain".into();
    spec["csi"] =
        json!({"driver": options.driver, "volumeHandle": volume.summary.id, "volumeAttributes": volume.attributes});
    // The kubelet applies a pod's fsGroup only to a volume that names its filesystem.
    // What an encrypted one holds cannot be seen.
    if !volume.access.block && !volume.is_encrypted {
        spec["csi"]["fsType"] = volume.filesystem.unwrap_or_default().name().into();
    }
    if let Some((namespace, name)) = options.secret {
        for key in ["controllerPublishSecretRef", "controllerExpandSecretRef", "nodeStageSecretRef"] {
            spec["csi"][key] = json!({"namespace": namespace, "name": name});
        }
    }
    if !volume.topology.is_empty() {
        let terms: Vec<_> = volume
            .topology
            .iter()
            .map(|(key, value)| json!({"key": key, "operator": "In", "values": [value]}))
            .collect();
        spec["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": terms}]}});
    }
    let claim = claim.map(|(namespace, claim)| {
        spec["claimRef"] = json!({"namespace": namespace, "name": claim});
        let mut spec = common;
        (spec["volumeName"], spec["resources"]) = (name.into(), json!({"requests": storage}));
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"namespace": namespace, "name": claim}, "spec": spec})
    });
    let metadata = json!({"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": options.driver}});
    [json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})]
        .into_iter()
        .chain(claim)
        .collect()
}

/// A content must name a VolumeSnapshot, so one with no known owner names one in `default`.
fn snapshot_objects(
    snapshot: &RecoveredSnapshot,
    name: &str,
    request: Option<Claim<'_>>,
    options: &KubernetesOptions<'_>,
) -> [Value; 2] {
    const API: &str = "snapshot.storage.k8s.io/v1";
    let (namespace, request) = request.map_or(("default", name), |(namespace, name)| (namespace, name));
    let reference = json!({"namespace": namespace, "name": request});
    let mut spec = json!({
        "driver": options.driver, "deletionPolicy": "Retain", "source": {"snapshotHandle": snapshot.id}, "volumeSnapshotRef": reference,
    });
    if let Some(is_block) = snapshot.block {
        spec["sourceVolumeMode"] = volume_mode(is_block).into();
    }
    let mut metadata = json!({"name": name});
    if let Some((namespace, name)) = options.secret {
        const KEY: &str = "snapshot.storage.kubernetes.io/deletion-secret";
        metadata["annotations"] = json!({format!("{KEY}-namespace"): namespace, format!("{KEY}-name"): name});
    }
    [
        json!({"apiVersion": API, "kind": "VolumeSnapshotContent", "metadata": metadata, "spec": spec}),
        json!({"apiVersion": API, "kind": "VolumeSnapshot", "metadata": reference, "spec": {"source": {"volumeSnapshotContentName": name}}}),
    ]
}

/// The spec of each volume, with the two IDs by which a script can tell whether Nomad knows that volume already.
pub fn nomad_list(recovered: &Recovered, plugin: &str) -> Value {
    let mut specs = Vec::new();
    for volume in &recovered.volumes {
        let summary = &volume.summary;
        specs.push(json!({"id": summary.request_name, "externalId": summary.id, "spec": nomad_spec(volume, plugin)}));
    }
    json!({"specs": specs})
}

/// For `nomad volume register`. Nomad's own ID of the volume is not in the pool, so its name stands in.
pub fn nomad_spec(volume: &RecoveredVolume, plugin: &str) -> String {
    let (name, id) = (quoted(&volume.summary.request_name), quoted(&volume.summary.id.to_string()));
    let mut spec = format!(
        "type        = \"csi\"\nid          = {name}\nname        = {name}\nexternal_id = {id}\nplugin_id   = {}\n",
        quoted(plugin)
    );
    for mode in &volume.access.modes {
        let access = match mode {
            AccessMode::OneWorkload | AccessMode::OneNode => "single-node-writer",
            AccessMode::Readers => "multi-node-reader-only",
            AccessMode::Shared => "multi-node-multi-writer",
        };
        let attachment = if volume.access.block { "block-device" } else { "file-system" };
        spec +=
            &format!("\ncapability {{\n  access_mode     = \"{access}\"\n  attachment_mode = \"{attachment}\"\n}}\n");
    }
    if !volume.topology.is_empty() {
        let segments: String = volume
            .topology
            .iter()
            .map(|(key, value)| format!("        {} = {}\n", quoted(key), quoted(value)))
            .collect();
        spec += &format!(
            "\ntopology_request {{\n  required {{\n    topology {{\n      segments {{\n{segments}      }}\n    }}\n  }}\n}}\n"
        );
    }
    spec
}

/// Nomad reads volume specs as HCL 1, which stumbles over `${` and does not know HCL 2's escape `$${`.
/// Both versions read a character that is given by its number as itself.
fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace("${", r"\u0024{").replace("%{", r"\u0025{")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_a_nomad_spec() {
        for name in ["plain", "a${b", "%{if x}", "$${b}", "\"\n\\"] {
            let spelled = quoted(name);
            assert!(!spelled.contains("${") && !spelled.contains("%{"), "{spelled}");
            assert_eq!(serde_json::from_str::<String>(&spelled).unwrap(), name);
        }
    }

    #[test]
    fn a_claim_that_two_volumes_name_is_bound_to_neither() {
        let [team, shared, own] = ["team", "shared", "own"].map(str::to_owned);
        let claims = [Some((&team, &shared)), Some((&team, &own)), Some((&team, &shared)), None];
        assert_eq!(unambiguous(claims.into_iter()), [None, Some((&team, &own)), None, None]);
    }

    #[test]
    fn only_a_dns_name_names_an_object() {
        for (name, expected) in [("pvc-1.a", true), ("", false), ("Upper", false), ("a..b", false), ("a-", false)] {
            assert_eq!(is_object_name(name), expected, "{name}");
        }
    }
}
