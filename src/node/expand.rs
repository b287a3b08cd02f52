//! NodeExpandVolume: the device catches up with its image, and the filesystem with its device.

use std::time::Duration;

use super::path::NodePath;
use super::site::Handle;
use super::volume_mount::VolumeMount;
use crate::error::{Result, ensure, error};
use crate::host::filesystem::{self, Superblock};
use crate::host::mapping::view;
use crate::host::mount::MountTable;
use crate::progress::poll;
use crate::volume::CapacityRange;

/// rbd-nbd and rbd-fuse hear of the new size a moment after the controller's call returns.
const NOTICE: Duration = Duration::from_secs(5);

/// Returns the size of the device.
pub fn expand(path: Option<&NodePath>, handle: &Handle, range: CapacityRange) -> Result<u64> {
    let found = VolumeMount::find(&MountTable::read()?, path, handle)?;
    found.ensure_served()?;
    let device = &found.mapping.device;
    poll(NOTICE, || {
        found.mapping.refresh()?;
        device.size().map(|size| (size >= range.required()).then_some(()))
    })?;
    let size = device.size()?;
    ensure!(
        size >= range.required(),
        OutOfRange,
        "the image has only {size} bytes; ControllerExpandVolume must come first"
    );
    ensure!(range.admits(size), OutOfRange, "the image has {size} bytes, more than limit_bytes");
    view::refresh_all(device)?;
    ensure!(
        found.mount.is_raw_block() || !found.mount.filesystem_options().is_read_only(),
        Precondition,
        "the filesystem is mounted read-only; it grows when it is next staged for writing"
    );
    grow_filesystem(&found).map(|()| size)
}

/// Does nothing for a raw block volume, or a filesystem that is mounted read-only throughout.
pub fn grow_filesystem(volume: &VolumeMount) -> Result<()> {
    let table = MountTable::read()?;
    let mut mounts = table.of(&volume.device).into_iter();
    let Some(writable) = mounts.find(|mount| mount.is_whole() && !mount.options().is_read_only()) else {
        return Ok(());
    };
    let superblock = Superblock::read(&volume.device)?;
    let superblock =
        superblock.ok_or_else(|| error!(Precondition, "the superblock of {} is damaged", volume.device))?;
    filesystem::grow_mounted(&volume.device, &superblock, &writable.path)
}
