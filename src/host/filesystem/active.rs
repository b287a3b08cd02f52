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

/// An option that xfs parses and then refuses, since it is valid only together with `swidth`.
pub(super) const REFUSED_XFS_OPTION: (&str, &str) = ("sunit", "8");
/// No ext4 has its superblock in block 0.
const REFUSED_EXT4_OPTION: (&str, &str) = ("sb", "0");

/// Each type with its folder in `/sys/fs`, and with an option that makes a first mount fail. The kernel ignores the options
/// of a filesystem that is active already, so a mount with that option can never start a filesystem.
const TYPES: [(&str, &str, (&str, &str)); 4] = [
    ("ext4", "ext4", REFUSED_EXT4_OPTION),
    ("ext3", "ext4", REFUSED_EXT4_OPTION),
    ("ext2", "ext4", REFUSED_EXT4_OPTION),
    ("xfs", "xfs", REFUSED_XFS_OPTION),
];

/// It knows ext2, ext3, ext4 and xfs.
pub fn is_active_on(device: &Device) -> bool {
    TYPES.iter().any(|(_, folder, _)| is_listed(folder, device))
}

fn is_listed(folder: &str, device: &Device) -> bool {
    Path::new("/sys/fs").join(folder).join(device.name()).exists()
}

/// The root directory of the device's filesystem. `None` if no filesystem is active, or if it cannot be opened, as after
/// a shutdown of xfs.
pub fn open_active_root(device: &Device) -> Result<Option<File>> {
    if !is_active_on(device) {
        return Ok(None);
    }
    for mount in MountTable::read()?.of(device) {
        // Another mount may cover this mount.
        if mount.is_whole()
            && let Ok(root) = File::open(&mount.path)
            && root.metadata().is_ok_and(|status| status.dev() == device.number())
        {
            return Ok(Some(root));
        }
    }
    for (fs_type, folder, refused_option) in TYPES {
        // The kernel hands out the active filesystem only for the same type and the same direction.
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

/// The mount has no path, and ends when the directory is closed.
fn mount_privately(
    device: &Device,
    fs_type: &str,
    (option, value): (&str, &str),
    is_read_only: bool,
) -> rustix::io::Result<File> {
    let context = fsopen(fs_type, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", device.path())?;
    fsconfig_set_string(&context, option, value)?;
    if is_read_only {
        fsconfig_set_flag(&context, "ro")?;
    }
    fsconfig_create(&context)?;
    let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok(openat(&mount, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
}
