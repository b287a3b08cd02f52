//! Recognizes volumes that ceph-csi has staged. Their mappings have no label in the kernel, so this module gives each
//! mapping, in memory only, the label that this driver would have set.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::cephcsi::Stash;
use crate::error::Result;
use crate::host::luks;
use crate::host::mapping::{Label, LabelDigest, Mapping};
use crate::host::mount::MountTable;
use crate::node::handle::VolumeHandle;

/// Returns the candidates that ceph-csi has mapped for the mount point `mount_point`, even if nothing is mounted there
/// now.
pub fn mappings_at(mount_point: &Path, handle: &VolumeHandle, candidates: Vec<Mapping>) -> Result<Vec<Mapping>> {
    let Some(directory) = mount_point.parent() else { return Ok(Vec::new()) };
    let Some(stash) = Stash::read(directory)? else { return Ok(Vec::new()) };

    let mut mounted = None;
    if let Some(mount) = MountTable::read()?.at(mount_point)
        && let Some(device) = mount.device()?
    {
        mounted = Some(luks::backing_of(device)?);
    }
    let mut found = Vec::new();
    for mapping in candidates {
        let is_mounted_here = mounted.as_ref() == Some(&mapping.device);
        // Another cluster may have a pool and an image with the same names, so a mounted device rules out all other
        // devices.
        let could_be = is_mounted_here || mounted.is_none();
        if could_be && stash.describes(&mapping, handle.as_str(), is_mounted_here)? {
            let staging = LabelDigest::of(mount_point.as_os_str().as_bytes());
            let label = Label { volume: handle.tag(), staging, force_unmap: stash.forces_unmap(), watch_only: false };
            found.push(Mapping { label: Some(label), log: stash.daemon_log(handle.as_str()), ..mapping });
        }
    }
    Ok(found)
}

/// Labels the mapping if its mounts show that ceph-csi has staged it for this handle. Otherwise returns the mapping
/// unchanged.
pub fn label_by_mounts(mapping: Mapping, handle: &VolumeHandle) -> Result<Mapping> {
    let table = MountTable::read()?;
    for mount in
        table.of(&mapping.workload_device()?).into_iter().filter(|mount| mount.path.ends_with(handle.file_name()))
    {
        if let Some(labelled) = mappings_at(&mount.path, handle, vec![mapping.clone()])?.pop() {
            return Ok(labelled);
        }
    }
    Ok(mapping)
}

/// Whether the kubelet has created the staging directory for another driver, such as a ceph-csi that runs beside this
/// driver.
pub fn is_another_drivers(directory: &Path, driver: &str) -> bool {
    if let Some(parent) = directory.parent()
        && let Some(recorded) = recorded_driver(parent)
    {
        return recorded != driver;
    }

    // A raw block volume is staged in `volumeDevices/staging/<PV>`, and the kubelet's file is in
    // `volumeDevices/<PV>/data`.
    if let Some(devices) = directory.ancestors().nth(2)
        && let Some(name) = directory.file_name()
        && let Some(recorded) = recorded_driver(&devices.join(name).join("data"))
    {
        return recorded != driver;
    }
    false
}

/// Returns the driver name from the kubelet's `vol_data.json` in `directory`, or `None` if the file cannot be read.
fn recorded_driver(directory: &Path) -> Option<String> {
    let bytes = std::fs::read(directory.join("vol_data.json")).ok()?;
    let volume_data: serde_json::Value = serde_json::from_slice(&bytes).ok()?;
    Some(volume_data.get("driverName")?.as_str()?.to_owned())
}
