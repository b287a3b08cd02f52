//! The objects that take the place of those with our IDs. A handle cannot be edited, so each is made anew under its name.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::cephcsi::journal::Kind;
use crate::commands::Objects;
use crate::commands::kubernetes::objects::{name_of, strings_of, text_of};
use crate::config::Secrets;
use crate::error::{Result, bail};
use crate::finding::Finding;
use crate::id::{Handle, SnapshotId, VolumeId};
use crate::operations::hand_back::{Outcome, Replacement, needs_hand_back};
use crate::resolve::finishing;
use crate::session::Backend;

/// On a content that is retained only until the operator has seen that it is right.
const POLICY_LABEL: &str = "rbd-csi/deletion-policy";
const VOLUME_SECRET: &str = "volume.kubernetes.io/provisioner-deletion-secret";
const SNAPSHOT_SECRET: &str = "snapshot.storage.kubernetes.io/deletion-secret";

/// A namespace and a name.
type Secret<'a> = Option<&'a (String, String)>;

fn handle_in(item: &Value) -> &str {
    let places = [
        &item["spec"]["csi"]["volumeHandle"],
        &item["status"]["snapshotHandle"],
        &item["spec"]["source"]["snapshotHandle"],
    ];
    places.into_iter().find_map(Value::as_str).unwrap_or_default()
}

fn has_annotated_secret(item: &Value, key: &str) -> bool {
    !text_of(&item["metadata"]["annotations"][format!("{key}-name")]).is_empty()
}

pub fn handles_in(objects: &Objects) -> BTreeSet<&str> {
    objects.items.iter().map(handle_in).collect()
}

fn driver_of(item: &Value) -> Option<&str> {
    item["spec"]["csi"]["driver"].as_str().or(item["spec"]["driver"].as_str())
}

fn has_own_id(item: &Value) -> bool {
    matches!(VolumeId::parse(handle_in(item)), Ok(Some(_))) || matches!(SnapshotId::parse(handle_in(item)), Ok(Some(_)))
}

/// The driver's PVs and contents. If no object names the driver, the command has not been given --drivername, and so
/// the objects of every driver count that has issued an ID of ours or that has ceph-csi's name.
fn of_driver<'a>(objects: &'a Objects, driver: &'a str) -> Vec<&'a Value> {
    let mut drivers = BTreeSet::from([driver]);
    if objects.items.iter().all(|item| driver_of(item) != Some(driver)) {
        drivers = objects.items.iter().filter(|item| has_own_id(item)).filter_map(driver_of).collect();
        drivers.extend(objects.items.iter().filter_map(driver_of).filter(|name| name.ends_with("rbd.csi.ceph.com")));
    }
    objects.items.iter().filter(|item| driver_of(item).is_some_and(|name| drivers.contains(name))).collect()
}

/// A blocker for each object that ceph-csi could still not serve.
pub fn left_over(backend: &Backend, objects: &Objects, driver: &str, outcome: &Outcome) -> Vec<Finding> {
    const FLAGS: &str = "check --instanceid, --clustername, --cluster and --pool";
    let mut findings = Vec::new();
    for item in of_driver(objects, driver) {
        let (subject, handle) = (format!("{} {}", text_of(&item["kind"]), name_of(item)), handle_in(item));
        if has_own_id(item) {
            if !outcome.replacements.contains_key(handle) {
                findings
                    .push(Finding::blocker(subject, format!("it keeps its ID; if its image has no blocker, {FLAGS}")));
            }
        } else if !outcome.examined.contains(handle) {
            match has_been_changed(backend, item) {
                Ok(false) => {}
                Ok(true) => findings.push(Finding::blocker(
                    subject,
                    format!(
                        "ceph-csi cannot serve its image as it is, and the command has left the image out; {FLAGS}"
                    ),
                )),
                Err(error) => findings.push(Finding::blocker(subject, error)),
            }
        }
    }
    findings
}

/// For an object with a handle of ceph-csi's: whether this driver has moved its image, snapshotted it or rotated its key.
fn has_been_changed(backend: &Backend, item: &Value) -> Result<bool> {
    let Some(handle) = Handle::parse(handle_in(item))? else { return Ok(false) };
    let csi = &item["spec"]["csi"];
    let kind = if csi.is_object() { Kind::Volume } else { Kind::Snapshot };
    let named = csi["volumeAttributes"]["imageName"].as_str();
    let Some(located) = finishing::locate_handle(backend, &handle, kind, named, &Secrets::default())? else {
        return Ok(false);
    };
    match located.read()? {
        Some(image) if image.record.is_some() => needs_hand_back(backend, &image, &Secrets::default()),
        _ => Ok(false),
    }
}

/// ceph-csi has no credentials but those that an object names.
pub fn ensure_secrets_are_known(objects: &Objects, driver: &str) -> Result<()> {
    for item in of_driver(objects, driver).into_iter().filter(|item| has_own_id(item)) {
        let lacks = match &item["spec"]["csi"] {
            Value::Null => !has_annotated_secret(item, SNAPSHOT_SECRET),
            csi => csi["nodeStageSecretRef"].is_null(),
        };
        if lacks {
            bail!(Invalid, "{} names no Secret, which ceph-csi needs; give one with --secret", name_of(item));
        }
    }
    Ok(())
}

/// Those of the objects that have one of the IDs, with its replacement. A content brings its VolumeSnapshot along.
pub fn replace_objects(objects: &Objects, by_id: &BTreeMap<String, &Replacement>, secret: Secret<'_>) -> Vec<Value> {
    let mut items = Vec::new();
    for item in &objects.items {
        match (text_of(&item["kind"]), by_id.get(handle_in(item))) {
            ("PersistentVolume", Some(new)) if item["spec"]["csi"].is_object() => items.push(volume(item, new, secret)),
            ("VolumeSnapshotContent", Some(new)) => items.extend(snapshot(objects, item, new, secret)),
            _ => {}
        }
    }
    items
}

/// Without what the API server and the controllers have added.
fn anew(item: &Value, secret: Option<(&str, &(String, String))>) -> Value {
    let mut metadata = item["metadata"].as_object().cloned().unwrap_or_default();
    metadata.retain(|key, _| ["name", "namespace", "labels", "ownerReferences"].contains(&key.as_str()));
    let mut annotations = strings_of(&item["metadata"]["annotations"]);
    annotations
        .retain(|key, _| !key.ends_with("/last-applied-configuration") && !key.contains("/volumesnapshot-being-"));
    if let Some((key, (namespace, name))) = secret.filter(|(key, _)| !has_annotated_secret(item, key)) {
        annotations.extend([(format!("{key}-namespace"), namespace.clone()), (format!("{key}-name"), name.clone())]);
    }
    metadata.insert("annotations".to_owned(), json!(annotations));
    json!({"apiVersion": item["apiVersion"], "kind": item["kind"], "metadata": metadata, "spec": item["spec"]})
}

fn volume(item: &Value, new: &Replacement, secret: Secret<'_>) -> Value {
    let mut volume = anew(item, Some(VOLUME_SECRET).zip(secret));
    let csi = &mut volume["spec"]["csi"];
    // What an operator has set in the PV stays.
    let mut attributes = strings_of(&csi["volumeAttributes"]);
    attributes.retain(|key, value| key != "retention" && value != "rbd-fuse");
    for (key, value) in &new.attributes {
        let says_where = ["clusterID", "pool", "journalPool", "radosNamespace", "imageName"].contains(&key.as_str());
        if says_where || !attributes.contains_key(key) {
            attributes.insert(key.clone(), value.clone());
        }
    }
    (csi["volumeHandle"], csi["volumeAttributes"]) = (json!(new.handle), json!(attributes));
    for key in ["controllerExpandSecretRef", "controllerPublishSecretRef", "nodeStageSecretRef"] {
        if let Some((namespace, name)) = secret.filter(|_| csi[key].is_null()) {
            csi[key] = json!({"namespace": namespace, "name": name});
        }
    }
    volume
}

/// The content is retained. Otherwise a second deletion by the same list would delete the snapshot itself.
fn snapshot(objects: &Objects, item: &Value, new: &Replacement, secret: Secret<'_>) -> Vec<Value> {
    let (mut content, reference) = (anew(item, Some(SNAPSHOT_SECRET).zip(secret)), &item["spec"]["volumeSnapshotRef"]);
    let (namespace, name) = (text_of(&reference["namespace"]), text_of(&reference["name"]));
    if item["spec"]["deletionPolicy"] == "Delete" {
        content["metadata"]["labels"][POLICY_LABEL] = "Delete".into();
    }
    let spec = &mut content["spec"];
    (spec["deletionPolicy"], spec["source"]) = ("Retain".into(), json!({"snapshotHandle": new.handle}));
    spec["volumeSnapshotRef"] = json!({"namespace": namespace, "name": name});
    let is_bound = |found: &&Value| reference["uid"].is_null() || found["metadata"]["uid"] == reference["uid"];
    let request = objects.find("VolumeSnapshot", namespace, name).filter(is_bound).map(|found| {
        let mut request = anew(found, None);
        request["spec"]["source"] = json!({"volumeSnapshotContentName": name_of(item)});
        request
    });
    [content].into_iter().chain(request).collect()
}
