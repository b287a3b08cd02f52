//! Growth of a filesystem to the size of its device.

use std::fs::File;
use std::path::Path;

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use super::{Filesystem, Superblock, check_ext4};
use crate::error::{Context, Result, bail};
use crate::host::Device;
use crate::host::program::Program;
use crate::progress::step;

/// ext4 leaves out a last block group that is too small for its own tables.
const EXT4_SLACK_BYTES: u64 = 8 << 20;

/// `at` is a writable mount of the filesystem.
pub fn grow_mounted(device: &Device, superblock: &Superblock, at: &Path) -> Result<()> {
    let size = device.size()?;
    let spare = size.saturating_sub(superblock.bytes);
    if spare < superblock.block_size {
        return Ok(());
    }
    step(format_args!("growing the filesystem on {device}"));
    if superblock.filesystem == Filesystem::Xfs {
        return Program::new("xfs_growfs").arg("-d").arg(at).run().map(drop);
    }
    let root = File::open(at).context(format_args!("open {}", at.display()))?;
    match rustix::fs::ext4_ioc_resize_fs(&root, size / superblock.block_size) {
        Err(Errno::PERM | Errno::OPNOTSUPP) if spare < EXT4_SLACK_BYTES => Ok(()),
        Err(Errno::PERM) if !may_grow_mounted_ext4() => bail!(
            Precondition,
            "growing a mounted ext4 needs CAP_SYS_RESOURCE, which the driver lacks; grant it{}",
            if size <= superblock.reserved_bytes { ", or stage the volume anew" } else { "" }
        ),
        other => other.context(format_args!("grow the filesystem on {device}")),
    }
}

/// Does before mounting what [`grow_mounted`] would not be permitted to do. No journal covers
/// this, so it is done only where it adds block groups and moves nothing. A refusal leaves it as it was.
pub fn grow_unmounted(device: &Device, superblock: &Superblock) -> Result<()> {
    let in_reach = superblock.bytes.saturating_add(EXT4_SLACK_BYTES)..=superblock.reserved_bytes;
    if !in_reach.contains(&device.size()?) || may_grow_mounted_ext4() {
        return Ok(());
    }
    step(format_args!("growing the filesystem on {device}"));
    // resize2fs insists on a full check. One that writes and fails would mark the filesystem as damaged.
    let grown = Program::new("e2fsck").arg("-fn").arg(device.path()).run().and_then(|_| {
        check_ext4(device, true)?;
        Program::new("resize2fs").arg(device.path()).run()
    });
    let Err(refusal) = grown else { return Ok(()) };
    tracing::warn!("{refusal}");
    // resize2fs marks it while it works.
    if Superblock::read(device)?.is_none_or(|now| now.needs_check) { check_ext4(device, false) } else { Ok(()) }
}

/// Whether it lacks more of its device than a filesystem may leave unused.
pub fn falls_short(device: &Device) -> Result<bool> {
    const SLACK_BYTES: u64 = 128 << 20;
    let (size, start) = (device.size()?, device.read_start_uncached(4096)?);
    Ok(Superblock::parse(&start).is_some_and(|superblock| size.saturating_sub(superblock.bytes) > SLACK_BYTES))
}

fn may_grow_mounted_ext4() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE))
}
