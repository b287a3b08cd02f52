//! Reaches a filesystem that the kernel has active on a device, even if it is no longer mounted anywhere.
//!
//! A frozen filesystem, a swap file or a loop device keeps a filesystem active after its last unmount.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen,
};

use crate::error::Result;
use crate::host::Device;
use crate::host::mount::MountTable;

/// A mount option with which the kernel refuses to start a filesystem.
#[derive(Clone, Copy)]
pub(super) struct RefusedOption {
    pub name: &'static str,
    pub value: &'static str,
}

/// An option that xfs parses and then refuses, because it is valid only together with `swidth`.
pub(super) const REFUSED_XFS_OPTION: RefusedOption = RefusedOption { name: "sunit", value: "8" };
/// An option that ext4 refuses, because its superblock is never in block 0.
const REFUSED_EXT4_OPTION: RefusedOption = RefusedOption { name: "sb", value: "0" };

/// Each row has a filesystem type, its folder in `/sys/fs`, and an option that makes a first mount fail. The kernel
/// ignores the options if the filesystem is already active. A mount with that option therefore reaches an active
/// filesystem, but can never start a filesystem.
const TYPES: [(&str, &str, RefusedOption); 4] = [
    ("ext4", "ext4", REFUSED_EXT4_OPTION),
    ("ext3", "ext4", REFUSED_EXT4_OPTION),
    ("ext2", "ext4", REFUSED_EXT4_OPTION),
    ("xfs", "xfs", REFUSED_XFS_OPTION),
];

/// Returns whether the kernel has an ext2, ext3, ext4 or xfs filesystem active on the device.
pub fn is_active_on(device: &Device) -> bool {
    TYPES.iter().any(|(_, folder, _)| is_listed(folder, device))
}

fn is_listed(folder: &str, device: &Device) -> bool {
    Path::new("/sys/fs").join(folder).join(device.name()).exists()
}

/// Opens the root directory of the device's filesystem. Returns `None` if no filesystem is active, or if the directory
/// cannot be opened, for example after xfs has shut down.
pub fn open_active_root(device: &Device) -> Result<Option<File>> {
    if !is_active_on(device) {
        return Ok(None);
    }
    for mount in MountTable::read()?.of(device) {
        // Another mount may cover this mount.
        if mount.is_filesystem_root()
            && let Ok(root) = File::open(&mount.path)
            && root.metadata().is_ok_and(|status| status.dev() == device.number())
        {
            return Ok(Some(root));
        }
    }
    for (fs_type, folder, refused_option) in TYPES {
        // The kernel returns the active filesystem only if the type and the read-only flag both match.
        for is_read_only in [false, true] {
            if is_listed(folder, device)
                && let Ok(root) = mount_privately(device, fs_type, refused_option, is_read_only)
            {
                return Ok(Some(root));
            }
        }
    }
    Ok(None)
}

/// Mounts the filesystem without a mount point, and opens its root directory. The mount ends when the directory is
/// closed.
fn mount_privately(
    device: &Device,
    fs_type: &str,
    refused_option: RefusedOption,
    is_read_only: bool,
) -> rustix::io::Result<File> {
    let context = fsopen(fs_type, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", device.path())?;
    fsconfig_set_string(&context, refused_option.name, refused_option.value)?;
    if is_read_only {
        fsconfig_set_flag(&context, "ro")?;
    }
    fsconfig_create(&context)?;
    let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok(openat(&mount, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
}
