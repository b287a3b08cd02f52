//! NodeGetVolumeStats: reports a volume's usage and condition. This call changes nothing and takes no lock.

use super::handle::VolumeHandle;
use super::path::NodePath;
use super::volume_mount::VolumeMount;
use super::{Node, health};
use crate::error::{Context, Result};
use crate::health::{Impact, VolumeProblem};
use crate::host::mount::MountTable;
use crate::progress::step;

#[derive(Default)]
pub struct VolumeUsage {
    pub total: u64,
    pub used: u64,
    pub available: u64,
}

pub struct VolumeStats {
    pub bytes: Option<VolumeUsage>,
    pub inodes: Option<VolumeUsage>,
    /// What is wrong, if anything is.
    pub trouble: Option<VolumeProblem>,
}

pub fn volume_stats(node: &Node, path: Option<&NodePath>, handle: &VolumeHandle) -> Result<VolumeStats> {
    let found = VolumeMount::find(&MountTable::read()?, path, handle)?;
    let trouble = health::check(node, handle, &found).err();
    match usage(&found) {
        Ok((bytes, inodes)) => Ok(VolumeStats { bytes, inodes, trouble }),
        Err(error) => {
            let trouble = trouble.unwrap_or_else(|| VolumeProblem::new(Impact::Degraded, "UsageUnknown", error));
            Ok(VolumeStats { bytes: None, inodes: None, trouble: Some(trouble) })
        }
    }
}

/// Returns the usage in bytes and the usage in inodes. A raw block volume has only a total size in bytes.
fn usage(found: &VolumeMount) -> Result<(Option<VolumeUsage>, Option<VolumeUsage>)> {
    if found.mount.is_raw_block() {
        return Ok((Some(VolumeUsage { total: found.device.size()?, ..VolumeUsage::default() }), None));
    }
    step("reading the filesystem's usage");
    let counts = rustix::fs::statvfs(&found.mount.path).context("read the filesystem's usage")?;
    let usage = |total: u64, free: u64, available: u64, unit: u64| VolumeUsage {
        total: total.saturating_mul(unit),
        used: total.saturating_sub(free).saturating_mul(unit),
        available: available.saturating_mul(unit),
    };
    let bytes = usage(counts.f_blocks, counts.f_bfree, counts.f_bavail, counts.f_frsize);
    Ok((Some(bytes), Some(usage(counts.f_files, counts.f_ffree, counts.f_favail, 1))))
}
