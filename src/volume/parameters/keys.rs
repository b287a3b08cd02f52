//! Which parameter names exist. A setting is honoured or refused, never ignored.

use super::{Strings, boolean, encryption, read};
use crate::error::{Result, bail, ensure};

/// These go into the record and the volume context.
pub const KEPT: [&str; 14] = [
    "cephLogDir",
    "cephLogStrategy",
    "dataPool",
    "imageFeatures",
    "mapOptions",
    "mkfsOptions",
    "mounter",
    "objectSize",
    "retention",
    "stripeCount",
    "stripeUnit",
    "tryOtherMounters",
    "unmapOptions",
    "volumeNamePrefix",
];

/// `fsType` is the provisioner's, which passes it on in the volume capability.
const OTHER: [&str; 6] = ["clusterID", "pool", "radosNamespace", "imageFormat", "fsType", "fstype"];

pub const CONTEXT_ONLY: [&str; 3] = ["staticVolume", "imageName", "journalPool"];

/// Of the attributes that ceph-csi gave a volume, those that a node must honour.
pub const INHERITED: [&str; 11] = [
    "cephLogDir",
    "cephLogStrategy",
    "clusterID",
    "imageName",
    "mapOptions",
    "mkfsOptions",
    "mounter",
    "pool",
    "staticVolume",
    "tryOtherMounters",
    "unmapOptions",
];
/// ceph-csi's switches that may only be off.
const OFF_ONLY: [&str; 2] = ["thickProvision", "migration"];

const ORCHESTRATOR_PREFIXES: [&str; 2] = ["csi.storage.k8s.io/", "storage.kubernetes.io/"];

/// The keys of a StorageClass that are not limits or topology.
pub fn of_classes() -> Vec<&'static str> {
    [&KEPT[..], &OTHER, &OFF_ONLY, &encryption::KEYS].concat()
}

/// The keys that are meant for the driver.
pub fn own_keys(strings: &Strings) -> impl Iterator<Item = &String> {
    strings.keys().filter(|key| !ORCHESTRATOR_PREFIXES.iter().any(|prefix| key.starts_with(prefix)))
}

pub fn check(strings: &Strings, also_known: &[String]) -> Result<()> {
    let known: Vec<&str> = also_known.iter().map(String::as_str).chain(of_classes()).collect();
    for key in own_keys(strings) {
        let is_on = OFF_ONLY.contains(&key.as_str()) && read(strings, key, boolean)? == Some(true);
        ensure!(!is_on, Invalid, "parameter {key} is not supported by this driver; remove it");
        check_spelling(key, &known)?;
    }
    ensure!(
        strings.get("imageFormat").is_none_or(|format| format.trim() == "2"),
        Invalid,
        "parameter imageFormat must be 2"
    );
    Ok(())
}

pub fn check_spelling(key: &str, known: &[&str]) -> Result<()> {
    if known.contains(&key) {
        return Ok(());
    }
    let plain = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let distances = known.iter().map(|name| (strsim::osa_distance(&plain(key), &plain(name)), name));
    match distances.min_by_key(|(distance, _)| *distance) {
        Some((distance, name)) if distance <= if name.len() < 8 { 1 } else { 2 } => {
            bail!(Invalid, "parameter {key:?} is unknown; the spelling is {name:?}")
        }
        _ => tracing::warn!("parameter {key:?} is unknown and has no effect"),
    }
    Ok(())
}
