//! The filesystems that the driver makes, checks and grows.

mod baseline;
mod grow;
mod mkfs;
mod probe;

use std::fmt;
use std::fs::File;
use std::path::Path;

pub use grow::{falls_short, grow_mounted, grow_unmounted};
pub use mkfs::{MkfsOptions, mkfs};
pub use probe::{Superblock, is_blank, signature};

use super::Device;
use super::program::Program;
use crate::error::{Context, Result, ensure};
use crate::progress::step;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Filesystem {
    #[default]
    Ext4,
    Ext3,
    Xfs,
}

impl Filesystem {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Ext4, Self::Ext3, Self::Xfs].into_iter().find(|filesystem| filesystem.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Ext3 => "ext3",
            Self::Xfs => "xfs",
        }
    }

    pub fn can_be_mounted_as(self, other: Self) -> bool {
        self == other || (self, other) == (Self::Ext3, Self::Ext4)
    }

    /// The smallest device that its mkfs takes.
    pub fn minimum_bytes(self) -> u64 {
        match self {
            Self::Ext4 => 1 << 20,
            // Below that it gets no journal.
            Self::Ext3 => 8 << 20,
            Self::Xfs => 300 << 20,
        }
    }

    pub(super) fn default_mount_option(self) -> &'static str {
        match self {
            // Its own default is to write on after an error.
            Self::Ext4 | Self::Ext3 => "errors=remount-ro",
            // A clone has the UUID of its source.
            Self::Xfs => "nouuid",
        }
    }
}

impl fmt::Display for Filesystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Replays an ext4 journal, and makes only the repairs that are safe with nobody watching.
pub fn check_ext4(device: &Device, even_if_clean: bool) -> Result<()> {
    const FIRST_FAILURE_CODE: i32 = 4;
    step(format_args!("checking the filesystem on {device}"));
    let check = Program::new("e2fsck").arg("-p").args(even_if_clean.then_some("-f")).arg(device.path()).finish()?;
    ensure!(
        check.status.code().is_some_and(|code| code < FIRST_FAILURE_CODE),
        Precondition,
        "the filesystem needs repair by hand, or by `rbd-csi repair`; snapshot the image first. e2fsck ({}) found: {}",
        check.status,
        check.output
    );
    Ok(())
}

/// May give up files, and an xfs log that cannot be replayed.
pub fn force_repair(device: &Device, filesystem: Filesystem) -> Result<()> {
    step(format_args!("repairing the filesystem on {device}"));
    let (repair, first_failure_code) = match filesystem {
        Filesystem::Ext4 | Filesystem::Ext3 => (Program::new("e2fsck").arg("-fy").arg(device.path()).finish()?, 4),
        Filesystem::Xfs => {
            // It answers 2 if there is a log, which only the kernel could replay.
            let gentle = Program::new("xfs_repair").arg(device.path()).finish()?;
            (
                if gentle.status.code() == Some(2) {
                    Program::new("xfs_repair").arg("-L").arg(device.path()).finish()?
                } else {
                    gentle
                },
                1,
            )
        }
    };
    ensure!(
        repair.status.code().is_some_and(|code| code < first_failure_code),
        Precondition,
        "the forced repair failed ({}): {}",
        repair.status,
        repair.output
    );
    tracing::warn!("repaired {device} by force: {}", repair.output);
    device.flush()
}

/// Gives the free blocks of the filesystem that is mounted at `path` back to its device.
pub fn trim(path: &Path) -> Result<()> {
    step(format_args!("trimming {}", path.display()));
    // Blocks count as free only once their release has been committed.
    let trimmed = File::open(path)
        .and_then(|root| rustix::fs::syncfs(&root).map_err(Into::into).and_then(|()| super::sys::trim(&root)));
    let is_refused = trimmed.as_ref().is_err_and(|cause| cause.raw_os_error() == Some(libc::EOPNOTSUPP));
    ensure!(
        !is_refused,
        Unsupported,
        "the device takes no discards: it is rbd-fuse's, is mapped with notrim, or was unlocked by ceph-csi"
    );
    trimmed.context(format_args!("trim {}", path.display()))
}
