//! NodeExpandVolume. From the bottom up, since each layer can only grow into the one below:
//!
//! 1. The device catches up with its image.
//! 2. dm-crypt and the read-only views catch up with the device.
//! 3. The filesystem grows.
//!
//! Each step does nothing if its size is right, so a retry repeats them all.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use super::Node;
use super::handle::Handle;
use super::path::NodePath;
use super::periodic::nbd_image;
use super::volume_mount::VolumeMount;
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, ensure, error};
use crate::host::filesystem::{self, Superblock};
use crate::host::luks;
use crate::host::mapping::{Mapping, Mounter, view};
use crate::host::mount::MountTable;
use crate::id::VolumeRef;
use crate::params::CapacityRange;
use crate::progress::poll;
use crate::resolve;

/// rbd-nbd and rbd-fuse hear of the new size a moment after the controller's call returns.
const NOTICE: Duration = Duration::from_secs(2);

/// How the last growth of each staged filesystem has ended.
#[derive(Default)]
pub struct Growths(Mutex<HashMap<String, Result<()>>>);

impl Growths {
    pub fn forget(&self, handle: &Handle) {
        self.0.lock().remove(handle.as_str());
    }

    /// For the volume's condition. After a restart, only the sizes can tell.
    pub fn check(&self, handle: &Handle, volume: &VolumeMount) -> Result<()> {
        const SHORT: &str = "the filesystem is smaller than its volume";
        let last = self.0.lock().get(handle.as_str()).cloned();
        match last {
            Some(outcome) => outcome.map_err(|error| error.about(SHORT)),
            None if volume.mount.is_raw_block() || volume.mount.filesystem_options().is_read_only() => Ok(()),
            None if filesystem::falls_short(&volume.device)? => Err(error!(Precondition, "{SHORT}")),
            None => Ok(()),
        }
    }
}

/// Returns the size of the device.
pub fn expand_volume(
    node: &Node,
    path: Option<&NodePath>,
    handle: &Handle,
    range: CapacityRange,
    secrets: &Secrets,
) -> Result<u64> {
    let found = VolumeMount::find(&MountTable::read()?, path, handle)?;
    if let Err(error) = found.ensure_served() {
        // The driver is about to replace a dead rbd-nbd, so a retry will succeed.
        let will_recover = found.mapping.mounter == Mounter::Nbd;
        return Err(if will_recover { error.with_kind(Kind::Unavailable) } else { error });
    }
    let opened = luks::Opened::on(&found.mapping.device)?;
    let header = opened.as_ref().map(|_| luks::Header::read(&found.mapping.device)).transpose()?.flatten();
    if header.is_some_and(|header| header.has_integrity) {
        let size = found.mapping.front()?.size()?;
        ensure!(
            size >= range.required(),
            Precondition,
            "the volume has dm-integrity, which cannot grow from {size} bytes"
        );
        return Ok(size);
    }
    let offset = header.map_or(0, |header| header.data_offset);
    let wanted = if range.required() == 0 { 0 } else { range.required().saturating_add(offset) };
    let whole = catch_up(node, &found.mapping, handle, wanted, secrets)?;
    let size = whole.saturating_sub(offset);
    // ceph-csi counted the LUKS header as part of the volume.
    ensure!(
        whole >= range.required(),
        OutOfRange,
        "the image has only {size} bytes; ControllerExpandVolume must come first"
    );
    ensure!(range.admits(size.max(range.required())), OutOfRange, "the image has {size} bytes, more than limit_bytes");
    opened.iter().try_for_each(luks::Opened::resize)?;
    view::refresh_all(&found.mapping.front()?)?;
    ensure!(
        found.mount.is_raw_block() || !found.mount.filesystem_options().is_read_only(),
        Precondition,
        "the filesystem is mounted read-only; it grows when it is next staged for writing"
    );
    // The limits grow with the volume. Failing this, they follow within the next interval.
    node.limits.refresh_soon(handle.clone());
    grow_and_remember(node, handle, &found).map(|()| size)
}

pub(super) fn grow_and_remember(node: &Node, handle: &Handle, volume: &VolumeMount) -> Result<()> {
    let grown = grow_filesystem(volume);
    node.growths.0.lock().insert(handle.to_string(), grown.clone());
    grown
}

fn catch_up(node: &Node, mapping: &Mapping, handle: &Handle, required: u64, secrets: &Secrets) -> Result<u64> {
    let device = &mapping.device;
    let grown = poll(NOTICE, || {
        mapping.refresh()?;
        device.size().map(|size| (size >= required).then_some(()))
    })?;
    // The rbd-nbd of Ceph 16 cannot resize a device that has a cookie.
    if mapping.mounter == Mounter::Nbd && (grown.is_none() || required == 0) {
        const REASON: &str = "rbd-nbd has not grown the device, so the image's size must be read from Ceph";
        let found = match (mapping.daemon_spec(), VolumeRef::parse(handle.as_str())) {
            (Some(daemon_spec), _) => nbd_image::image_of(&node.backend, &daemon_spec, secrets)
                // The cookie proves that the image is this node's, whatever the request has brought.
                .or_else(|_| nbd_image::image_of(&node.backend, &daemon_spec, &Secrets::default()))
                .map_err(Error::from),
            (None, Ok(Some(volume))) => resolve::require_or_adopt(&node.backend, &volume, None, secrets),
            (None, _) => Err(error!(Precondition, "stage the volume anew")),
        };
        let size = found.map_err(|error| error.about(REASON))?.1.header.size;
        if size > device.size()? {
            mapping.grow_nbd(size)?;
        }
    }
    device.size()
}

/// Does nothing for a raw block volume, or a filesystem that is mounted read-only throughout.
fn grow_filesystem(volume: &VolumeMount) -> Result<()> {
    let table = MountTable::read()?;
    let mut mounts = table.of(&volume.device).into_iter();
    let Some(writable) = mounts.find(|mount| mount.is_whole() && !mount.options().is_read_only()) else {
        return Ok(());
    };
    let superblock = Superblock::require(&volume.device)?;
    filesystem::grow_mounted(&volume.device, &superblock, &writable.path)
}
