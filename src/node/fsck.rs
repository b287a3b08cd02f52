//! Checks a filesystem before it is mounted for writing. Only an operator's request allows a repair that may lose files.

use super::path::MountPoint;
use super::staging_dir::StagingDir;
use crate::error::{Kind, Result};
use crate::host::Device;
use crate::host::filesystem::{self, Filesystem, Superblock};
use crate::host::mount::{self, MountOptions};
use crate::store::{VolumeImage, repair};

pub fn check_or_repair(
    staging_dir: &StagingDir,
    image: &VolumeImage,
    device: &Device,
    superblock: &Superblock,
) -> Result<()> {
    if !repair::begin(image)? {
        return if superblock.needs_check { filesystem::check_ext4(device, false) } else { Ok(()) };
    }
    if superblock.filesystem == Filesystem::Xfs {
        try_replay(staging_dir, device)?;
    }
    filesystem::force_repair(device, superblock.filesystem)?;
    repair::end(image)
}

/// Only the kernel can replay an xfs log. The repair gives up what is left of it.
fn try_replay(staging_dir: &StagingDir, device: &Device) -> Result<()> {
    let scratch = staging_dir.scratch();
    MountPoint::Directory.create(&scratch)?;
    match mount::mount(device, &scratch, Filesystem::Xfs, &MountOptions::default()) {
        Err(damage) if damage.kind == Kind::Precondition => tracing::warn!("{damage}"),
        mounted => _ = mounted?,
    }
    MountPoint::remove(&scratch)
}
