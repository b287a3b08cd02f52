//! A mount that the kernel confirms to be a given volume's.

use std::path::PathBuf;

use super::handle::Handle;
use super::path::NodePath;
use super::staging::inherited;
use crate::error::{Result, bail, ensure};
use crate::host::filesystem::Filesystem;
use crate::host::mapping::{Mapping, view};
use crate::host::mount::{Mount, MountTable};
use crate::host::{Device, luks};
use crate::params::AccessType;

/// What an operator does about a mount that has stopped working.
pub const RESTAGE_CURE: &str =
    "stop all workloads on this node that use the volume, and it is staged anew when the next workload starts";

pub struct VolumeMount {
    pub mount: Mount,
    /// What the mount shows: the mapping's device or its decryption, or a read-only view of that.
    pub device: Device,
    pub mapping: Mapping,
}

impl VolumeMount {
    /// `None` unless the mount is backed by a mapping that was made for this handle.
    pub fn of(mount: &Mount, handle: &Handle) -> Result<Option<Self>> {
        let Some(mut found) = Self::of_any_mapping(mount)? else { return Ok(None) };
        if found.mapping.label.is_none() {
            found.mapping = inherited::label_by_mounts(found.mapping, handle)?;
        }
        Ok(Some(found).filter(|found| found.belongs_to(handle)))
    }

    pub fn of_any_mapping(mount: &Mount) -> Result<Option<Self>> {
        let Some(device) = mount.device()? else { return Ok(None) };
        let mapping = Mapping::of(luks::backing_of(view::source_of(&device)?.unwrap_or_else(|| device.clone()))?)?;
        Ok(mapping.map(|mapping| Self { mount: mount.clone(), device, mapping }))
    }

    /// The volume at `path`, which is where it is published or staged.
    pub fn find(table: &MountTable, path: Option<&NodePath>, handle: &Handle) -> Result<Self> {
        let Some(path) = path else { bail!(NotFound, "volume_path is not an absolute path, so no volume is there") };
        let mut mount = path.resolve_parent()?.and_then(|target| table.at(&target));
        if mount.is_none() {
            mount = path.resolve()?.and_then(|staging| table.at(&staging.join(handle.file_name())));
        }
        match mount.map(|mount| Self::of(mount, handle)).transpose()?.flatten() {
            Some(found) => Ok(found),
            None => bail!(NotFound, "volume {handle} is neither published nor staged at {path}"),
        }
    }

    pub fn belongs_to(&self, handle: &Handle) -> bool {
        self.mapping.label.is_some_and(|label| label.volume == handle.tag())
    }

    pub fn is_read_only(&self) -> Result<bool> {
        if self.mount.is_raw_block() { self.device.is_read_only() } else { Ok(self.mount.options().is_read_only()) }
    }

    /// How the mount differs from what is asked for, if it does.
    pub fn differs_from(&self, access: &AccessType) -> Option<String> {
        let present = if self.mount.is_raw_block() { "a raw block device" } else { &self.mount.fs_type };
        match access {
            AccessType::Block if self.mount.is_raw_block() => None,
            AccessType::Mount { filesystem, options }
                if !self.mount.is_raw_block()
                    && filesystem.is_none_or(|wanted| Filesystem::named(present) == Some(wanted)) =>
            {
                options.missing_from(&self.mount.filesystem_options()).map(|wish| format!("without {wish}"))
            }
            _ => Some(format!("as {present}")),
        }
    }

    /// For the mount at the staging path: where workloads have the volume.
    pub fn publications<'a>(&self, table: &'a MountTable) -> Result<Vec<&'a Mount>> {
        let mut mounts = mounts_of(table, &self.mapping.device)?;
        mounts.retain(|mount| !table.is_part_of(mount, &self.mount));
        Ok(mounts)
    }

    pub fn ensure_served(&self) -> Result<()> {
        let Mapping { device, mounter, .. } = &self.mapping;
        ensure!(
            self.mapping.is_served()?,
            Precondition,
            "the {mounter} daemon of {device} has died; unless the driver replaces it within a minute, {RESTAGE_CURE}"
        );
        Ok(())
    }
}

/// Every mount of the device or its decryption, or of a view of that.
pub fn mounts_of<'a>(table: &'a MountTable, device: &Device) -> Result<Vec<&'a Mount>> {
    let device = &luks::front_of(device)?;
    Ok(view::all_of(device)?.iter().chain([device]).flat_map(|device| table.of(device)).collect())
}

/// A volume that is staged on this node.
pub struct Staging {
    pub handle: Handle,
    pub directory: PathBuf,
    pub mapping: Mapping,
}

/// A staging's mount point is named after its volume. This leaves out handles that are no file names.
pub fn stagings(driver: &str) -> Result<Vec<Staging>> {
    let mut found = Vec::new();
    for mount in MountTable::read()?.iter() {
        let name = mount.path.file_name().and_then(|name| Handle::new(name.to_str()?).ok());
        let (Some(handle), Some(directory)) = (name, mount.path.parent()) else { continue };
        // Any of the machine's mounts may go at any moment.
        if let Ok(Some(staged)) = VolumeMount::of(mount, &handle)
            && !inherited::is_another_drivers(directory, driver)
        {
            found.push(Staging { handle, directory: directory.to_owned(), mapping: staged.mapping });
        }
    }
    Ok(found)
}
