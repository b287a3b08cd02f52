//! Which parameter names exist. A setting is honoured or refused, never ignored.

use super::{Strings, boolean, read};
use crate::error::{Result, bail, ensure};

/// These go into the record and the volume context.
pub const KEPT: [&str; 11] = [
    "dataPool",
    "imageFeatures",
    "mapOptions",
    "mkfsOptions",
    "mounter",
    "objectSize",
    "stripeCount",
    "stripeUnit",
    "tryOtherMounters",
    "unmapOptions",
    "volumeNamePrefix",
];

/// `fsType` is the provisioner's, which passes it on in the volume capability.
const OTHER: [&str; 6] = ["clusterID", "pool", "radosNamespace", "imageFormat", "fsType", "fstype"];

pub const CONTEXT_ONLY: [&str; 3] = ["staticVolume", "imageName", "journalPool"];

/// ceph-csi's switches that may only be off.
const OFF_ONLY: [&str; 3] = ["encrypted", "thickProvision", "migration"];

const UNSUPPORTED: [&str; 41] = [
    "cephLogDir",
    "cephLogStrategy",
    "topologyConstrainedPools",
    "encryptionType",
    "encryptionKMSID",
    "encryptionCipher",
    "encryptionKeySize",
    "encryptionSectorSize",
    "integrityMode",
    "baseIops",
    "baseReadIops",
    "baseWriteIops",
    "iopsPerGiB",
    "readIopsPerGiB",
    "writeIopsPerGiB",
    "maxIops",
    "maxReadIops",
    "maxWriteIops",
    "baseBps",
    "baseReadBps",
    "baseWriteBps",
    "bpsPerGiB",
    "readBpsPerGiB",
    "writeBpsPerGiB",
    "maxBps",
    "maxReadBps",
    "maxWriteBps",
    "baseVolSizeBytes",
    "BaseIops",
    "BaseReadIops",
    "BaseWriteIops",
    "BaseBytesPerSecond",
    "BaseReadBytesPerSecond",
    "BaseWriteBytesPerSecond",
    "IopsPerGiB",
    "ReadIopsPerGiB",
    "WriteIopsPerGiB",
    "BpsPerGiB",
    "ReadBpsPerGiB",
    "WriteBpsPerGiB",
    "BaseVolSizeBytes",
];

const ORCHESTRATOR_PREFIXES: [&str; 2] = ["csi.storage.k8s.io/", "storage.kubernetes.io/"];

pub fn check(strings: &Strings, also_known: &[&str]) -> Result<()> {
    let known = [&KEPT[..], &OTHER, &OFF_ONLY, &UNSUPPORTED, also_known].concat();
    for key in strings.keys().filter(|key| !ORCHESTRATOR_PREFIXES.iter().any(|prefix| key.starts_with(prefix))) {
        let is_on = OFF_ONLY.contains(&key.as_str()) && read(strings, key, boolean)? == Some(true);
        ensure!(
            !is_on && !UNSUPPORTED.contains(&key.as_str()),
            Invalid,
            "parameter {key} is not supported by this driver; remove it"
        );
        check_spelling(key, &known)?;
    }
    ensure!(
        strings.get("imageFormat").is_none_or(|format| format.trim() == "2"),
        Invalid,
        "parameter imageFormat must be 2"
    );
    Ok(())
}

fn check_spelling(key: &str, known: &[&str]) -> Result<()> {
    if known.contains(&key) {
        return Ok(());
    }
    let plain = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let distances = known.iter().map(|name| (strsim::osa_distance(&plain(key), &plain(name)), name));
    match distances.min() {
        Some((distance, name)) if distance <= if name.len() < 8 { 1 } else { 2 } => {
            bail!(Invalid, "parameter {key:?} is unknown; the spelling is {name:?}")
        }
        _ => tracing::warn!("parameter {key:?} is unknown and has no effect"),
    }
    Ok(())
}
