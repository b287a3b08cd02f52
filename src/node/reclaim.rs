//! NodeReclaimSpace: discards the free blocks of a mounted filesystem.

use super::Node;
use super::handle::VolumeHandle;
use super::path::NodePath;
use super::volume_mount::VolumeMount;
use crate::config::Secrets;
use crate::error::{Result, ensure};
use crate::host::filesystem;
use crate::host::mount::MountTable;
use crate::id::VolumeRef;
use crate::resolve;
use crate::store::{Reclaimed, used_bytes};

/// Trims the filesystem, and returns the image's usage in Ceph before and after the trim. If the usage is not known, as
/// for a static volume, the filesystem is still trimmed and the result is `None`.
pub fn trim_volume(
    node: &Node,
    path: &NodePath,
    handle: &VolumeHandle,
    secrets: &Secrets,
) -> Result<Option<Reclaimed>> {
    let found = VolumeMount::find(&MountTable::read()?, Some(path), handle)?;
    ensure!(
        !found.mount.is_raw_block(),
        Unsupported,
        "only its workload knows which blocks of a raw block volume are free"
    );
    ensure!(!found.mapping.device.is_read_only()?, Unsupported, "the volume is staged read-only");
    found.ensure_served()?;

    let before = usage_if_known(node, handle, secrets);
    filesystem::trim(&found.mount.path, &found.mapping.device)?;
    let Some(before) = before else { return Ok(None) };
    let Some(after) = usage_if_known(node, handle, secrets) else { return Ok(None) };
    Ok(Some(Reclaimed { before, after }))
}

/// Returns the bytes that the volume uses in Ceph. Returns `None` for a static volume, or if Ceph cannot be asked.
fn usage_if_known(node: &Node, handle: &VolumeHandle, secrets: &Secrets) -> Option<u64> {
    let Ok(Some(volume)) = VolumeRef::parse(handle.as_str()) else { return None };
    let used = match resolve::require_or_adopt(&node.backend, &volume, None, secrets) {
        Ok((_, image)) => used_bytes(&image),
        Err(error) => Err(error),
    };
    if let Err(error) = &used {
        tracing::warn!("the usage is not known: {error}");
    }
    used.ok()
}
