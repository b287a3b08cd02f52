//! Which parameter names exist. A setting is honoured or refused, never ignored.

use super::{Strings, boolean, encryption, protections, read, topology};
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
/// Those of [`KEPT`] that do not shape or name an image.
pub const OF_IMPORTS: [&str; 8] = [
    "cephLogDir",
    "cephLogStrategy",
    "mapOptions",
    "mkfsOptions",
    "mounter",
    "retention",
    "tryOtherMounters",
    "unmapOptions",
];
/// `fsType` is the provisioner's, which passes it on in the volume capability.
const OTHER: [&str; 6] = ["clusterID", "pool", "radosNamespace", "imageFormat", "fsType", "fstype"];
const CONTEXT_ONLY: [&str; 3] = ["staticVolume", "imageName", "journalPool"];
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

const MAX_PARAMETERS: usize = 512;
const MAX_KEY_BYTES: usize = 512;
const MAX_VALUE_BYTES: usize = 4096;

/// Comes before any other look at a class. Its values are kept with each volume, and repeated in listings.
pub fn check_size(strings: &Strings) -> Result<()> {
    let count = strings.len();
    ensure!(count <= MAX_PARAMETERS, Invalid, "there are {count} parameters, and the limit is {MAX_PARAMETERS}");
    for (key, value) in strings {
        let (length, most) = (value.len(), if key == topology::KEY { topology::MAX_BYTES } else { MAX_VALUE_BYTES });
        ensure!(key.len() <= MAX_KEY_BYTES, Invalid, "parameter {key:.40}... has a name of over {MAX_KEY_BYTES} bytes");
        ensure!(length <= most, Invalid, "parameter {key} has {length} bytes, and the limit is {most}");
    }
    Ok(())
}

/// For a class other than a StorageClass, whose own keys are `known`.
pub fn check_other_class(strings: &Strings, known: &[&str]) -> Result<()> {
    check_size(strings)?;
    own_keys(strings).try_for_each(|key| check_spelling(key, known))
}

/// The keys of a StorageClass that are not limits or topology.
pub fn of_classes() -> Vec<&'static str> {
    [&KEPT[..], &OTHER, &OFF_ONLY, &encryption::KEYS].concat()
}

/// The keys that are meant for the driver.
pub fn own_keys(strings: &Strings) -> impl Iterator<Item = &String> {
    strings.keys().filter(|key| !ORCHESTRATOR_PREFIXES.iter().any(|prefix| key.starts_with(prefix)))
}

pub fn check_class(strings: &Strings, also_known: &[String]) -> Result<()> {
    check_size(strings).and_then(|()| check(strings, also_known, check_spelling))
}

/// A PV's attributes cannot be edited, so a refusal would lock its owner out of the data.
pub fn check_attributes(strings: &Strings) -> Result<()> {
    check(strings, &CONTEXT_ONLY.map(str::to_owned), |key, known| {
        if !is_known(key, known)? {
            let advice = protections::advice(key, &[]).map(|advice| format!("; {advice}")).unwrap_or_default();
            tracing::warn!("attribute {key:?} is unknown and has no effect{advice}");
        }
        Ok(())
    })
}

fn check(strings: &Strings, also_known: &[String], check_key: impl Fn(&str, &[&str]) -> Result<()>) -> Result<()> {
    let known: Vec<&str> = also_known.iter().map(String::as_str).chain(of_classes()).collect();
    for key in OFF_ONLY {
        let is_on = read(strings, key, boolean)? == Some(true);
        ensure!(!is_on, Invalid, "parameter {key} is not supported by this driver; remove it");
    }
    // Only attributes can be past these limits, and the rest of theirs get no warning.
    let mut within_limits = own_keys(strings).filter(|key| key.len() <= MAX_KEY_BYTES).take(MAX_PARAMETERS);
    within_limits.try_for_each(|key| check_key(key, &known))?;
    ensure!(
        strings.get("imageFormat").is_none_or(|format| matches!(format.trim(), "" | "2")),
        Invalid,
        "parameter imageFormat must be 2"
    );
    Ok(())
}

/// For a key of any kind of class, whose own keys are `known`.
pub fn check_spelling(key: &str, known: &[&str]) -> Result<()> {
    if is_known(key, known)? {
        return Ok(());
    }
    if let Some(advice) = protections::advice(key, known) {
        bail!(Invalid, "parameter {key:?} is unknown here and would have no effect, so remove it; {advice}");
    }
    tracing::warn!("parameter {key:?} is unknown and has no effect");
    Ok(())
}

/// A near miss is an error.
fn is_known(key: &str, known: &[&str]) -> Result<bool> {
    if known.contains(&key) {
        return Ok(true);
    }
    let plain = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let distances = known.iter().map(|name| (strsim::osa_distance(&plain(key), &plain(name)), name));
    match distances.min_by_key(|(distance, _)| *distance) {
        Some((distance, name)) if distance <= if name.len() < 8 { 1 } else { 2 } => {
            bail!(Invalid, "parameter {key:?} is unknown; the spelling is {name:?}")
        }
        _ => Ok(false),
    }
}
