//! NodeExpandVolume: the device catches up with its image, and the filesystem with its device.

use std::time::Duration;

use super::Node;
use super::path::NodePath;
use super::site::Handle;
use super::volume_mount::VolumeMount;
use crate::config::Secrets;
use crate::error::{Result, ensure, error};
use crate::host::filesystem::{self, Superblock};
use crate::host::luks;
use crate::host::mapping::{Mapping, Mounter, view};
use crate::host::mount::MountTable;
use crate::legacy::VolumeRef;
use crate::progress::poll;
use crate::volume::CapacityRange;

/// rbd-nbd and rbd-fuse hear of the new size a moment after the controller's call returns.
const NOTICE: Duration = Duration::from_secs(2);

impl Node {
    /// Returns the size of the device.
    pub fn expand(
        &self,
        path: Option<&NodePath>,
        handle: &Handle,
        range: CapacityRange,
        secrets: &Secrets,
    ) -> Result<u64> {
        let found = VolumeMount::find(&MountTable::read()?, path, handle)?;
        found.ensure_served()?;
        let opened = luks::Opened::on(&found.mapping.device)?;
        let header = opened.as_ref().map(|_| luks::Header::read(&found.mapping.device)).transpose()?.flatten();
        let offset = header.map_or(0, |header| header.data_offset);
        let wanted = if range.required() == 0 { 0 } else { range.required().saturating_add(offset) };
        let whole = self.catch_up(&found.mapping, handle, wanted, secrets)?;
        let size = whole.saturating_sub(offset);
        // ceph-csi counted the LUKS header as part of the volume.
        ensure!(
            whole >= range.required(),
            OutOfRange,
            "the image has only {size} bytes; ControllerExpandVolume must come first"
        );
        ensure!(
            range.admits(size.max(range.required())),
            OutOfRange,
            "the image has {size} bytes, more than limit_bytes"
        );
        opened.iter().try_for_each(luks::Opened::resize)?;
        view::refresh_all(&found.mapping.front()?)?;
        ensure!(
            found.mount.is_raw_block() || !found.mount.filesystem_options().is_read_only(),
            Precondition,
            "the filesystem is mounted read-only; it grows when it is next staged for writing"
        );
        // The limits grow with the volume. Failing this, they follow within the next interval.
        self.limits.refresh_soon(handle.clone());
        grow_filesystem(&found).map(|()| size)
    }

    fn catch_up(&self, mapping: &Mapping, handle: &Handle, required: u64, secrets: &Secrets) -> Result<u64> {
        let device = &mapping.device;
        let grown = poll(NOTICE, || {
            mapping.refresh()?;
            device.size().map(|size| (size >= required).then_some(()))
        })?;
        // The rbd-nbd of Ceph 16 cannot resize a device that has a cookie.
        if mapping.mounter == Mounter::Nbd && (grown.is_none() || required == 0) {
            const REASON: &str = "rbd-nbd has not grown the device, so the image's size must be read from Ceph";
            let found = match (mapping.recipe(), VolumeRef::parse(handle.as_str())) {
                (Some(recipe), _) => self.healer.image_of(&recipe, secrets),
                (None, Ok(Some(volume))) => self.backend.live_volume(&volume, None, secrets),
                (None, _) => Err(error!(Precondition, "stage the volume anew")),
            };
            let size = found.map_err(|error| error.about(REASON))?.1.header.size;
            if size > device.size()? {
                mapping.grow_nbd(size)?;
            }
        }
        device.size()
    }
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
