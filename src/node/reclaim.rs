//! NodeReclaimSpace: discards the free blocks of a mounted filesystem.

use super::Node;
use super::handle::Handle;
use super::path::NodePath;
use super::volume_mount::VolumeMount;
use crate::config::Secrets;
use crate::error::{Result, ensure};
use crate::host::filesystem;
use crate::host::mount::MountTable;
use crate::id::VolumeRef;
use crate::resolve;
use crate::store::{Reclaimed, used_bytes};

/// The figures come from Ceph. Without them, as for a static volume, the space is freed all the same.
pub fn trim_volume(node: &Node, path: &NodePath, handle: &Handle, secrets: &Secrets) -> Result<Option<Reclaimed>> {
    let found = VolumeMount::find(&MountTable::read()?, Some(path), handle)?;
    ensure!(
        !found.mount.is_raw_block(),
        Unsupported,
        "only its workload knows which blocks of a raw block volume are free"
    );
    ensure!(!found.mapping.device.is_read_only()?, Unsupported, "the volume is staged read-only");
    found.ensure_served()?;
    let measure = || {
        let volume = VolumeRef::parse(handle.as_str()).ok()??;
        let used =
            resolve::require_or_adopt(&node.backend, &volume, None, secrets).and_then(|(_, image)| used_bytes(&image));
        used.inspect_err(|error| tracing::warn!("the usage is not known: {error}")).ok()
    };
    let before = measure();
    filesystem::trim(&found.mount.path, &found.mapping.device)?;
    Ok(before.and_then(|before| Some(Reclaimed { before, after: measure()? })))
}
