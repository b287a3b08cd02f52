//! Stagings that ceph-csi made. Their mappings get, in memory, the label that they would have had.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::cephcsi::Stash;
use crate::error::Result;
use crate::host::luks;
use crate::host::mapping::{Label, Mapping, Tag};
use crate::host::mount::MountTable;
use crate::node::handle::Handle;

/// The mappings of the staging whose mount point is `entry`, mounted or not.
pub fn mappings_at(entry: &Path, handle: &Handle, candidates: Vec<Mapping>) -> Result<Vec<Mapping>> {
    let Some(stash) = entry.parent().map(Stash::read).transpose()?.flatten() else { return Ok(Vec::new()) };
    let mounted = MountTable::read()?.at(entry).map(|mount| mount.device()).transpose()?.flatten();
    let mounted = mounted.map(luks::backing_of).transpose()?;
    let mut found = Vec::new();
    for mapping in candidates {
        let is_mounted_here = mounted.as_ref() == Some(&mapping.device);
        // Another cluster may have a pool and an image of these names.
        let could_be = is_mounted_here || mounted.is_none();
        if could_be && stash.describes(&mapping, handle.as_str(), is_mounted_here)? {
            let staging = Tag::of(entry.as_os_str().as_bytes());
            let label = Label { volume: handle.tag(), staging, force_unmap: stash.forces_unmap(), watch_only: false };
            found.push(Mapping { label: Some(label), log: stash.daemon_log(handle.as_str()), ..mapping });
        }
    }
    Ok(found)
}

/// Leaves the mapping as it is unless ceph-csi has staged it for this handle.
pub fn label_by_mounts(mapping: Mapping, handle: &Handle) -> Result<Mapping> {
    let table = MountTable::read()?;
    for mount in table.of(&mapping.front()?).into_iter().filter(|mount| mount.path.ends_with(handle.file_name())) {
        if let Some(labelled) = mappings_at(&mount.path, handle, vec![mapping.clone()])?.pop() {
            return Ok(labelled);
        }
    }
    Ok(mapping)
}

/// Whether the kubelet staged it for another driver, such as a ceph-csi that runs beside this one.
pub fn is_another_drivers(directory: &Path, driver: &str) -> bool {
    // For raw block, the directory is …/volumeDevices/staging/<PV>.
    let of_block =
        directory.ancestors().nth(2).zip(directory.file_name()).map(|(devices, name)| devices.join(name).join("data"));
    let named = |place: &Path| {
        let facts: serde_json::Value =
            serde_json::from_slice(&std::fs::read(place.join("vol_data.json")).ok()?).ok()?;
        Some(facts.get("driverName")?.as_str()? != driver)
    };
    directory.parent().into_iter().chain(of_block.as_deref()).find_map(named).unwrap_or(false)
}
