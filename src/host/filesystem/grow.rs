//! Growth of a filesystem to the size of its device.

use std::fs::File;
use std::path::Path;

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use super::{Filesystem, Superblock, check_ext4, ensure_not_frozen, force_repair, growth_marker};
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
    // The growth would wait for the thaw, and keep out the unpublish and the unstage meanwhile.
    ensure_not_frozen(device, superblock, at)?;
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

/// Does before mounting what [`grow_mounted`] would not be permitted to do. The ext4 journal must have been replayed.
///
/// No journal covers this growth. So it is done only on a filesystem that has just passed a full check, and only where it
/// adds block groups and moves nothing. It then writes to no file or directory, and all that it can leave half-written
/// are tables that e2fsck rebuilds: see [`recover_from_unfinished_growth`].
pub fn grow_unmounted(device: &Device, superblock: &Superblock) -> Result<()> {
    let in_reach = superblock.bytes.saturating_add(EXT4_SLACK_BYTES)..=superblock.reserved_bytes;
    if !in_reach.contains(&device.size()?) || may_grow_mounted_ext4() {
        return Ok(());
    }
    step(format_args!("growing the filesystem on {device}"));
    // This check only reads. A check that writes and then fails would mark the filesystem as damaged.
    if let Err(damage) = Program::new("e2fsck").arg("-fn").arg(device.path()).run() {
        tracing::warn!("the filesystem is not grown: {damage}");
        return Ok(());
    }
    if !growth_marker::set(device, superblock.mounted_at)? {
        tracing::warn!("the filesystem is not grown, because the second sector of {device} is in use");
        return Ok(());
    }
    // resize2fs insists that the superblock records a full check.
    let grown = check_ext4(device).and_then(|()| Program::new("resize2fs").arg(device.path()).logging_output().run());
    if let Err(failure) = grown {
        tracing::warn!("the filesystem is not grown: {failure}");
        return recover_from_unfinished_growth(device, superblock);
    }
    growth_marker::clear(device)
}

/// Makes the filesystem consistent again after [`grow_unmounted`] was cut short.
pub fn recover_from_unfinished_growth(device: &Device, superblock: &Superblock) -> Result<()> {
    tracing::warn!("the last growth of the filesystem on {device} did not finish");
    force_repair(device, superblock.filesystem)?;
    growth_marker::clear(device)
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
