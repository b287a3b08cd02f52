//! The tools that check and repair a filesystem which is not mounted. All that they print goes into the log.
//!
//! The caller must have the kernel replay the journal first. e2fsck drops a journal that it fails to replay, with the
//! synced files in it, and still reports success. xfs_repair cannot replay a log at all.

use super::Filesystem;
use crate::error::{Result, ensure};
use crate::host::Device;
use crate::host::program::{Finished, Program};
use crate::progress::step;

/// The lower exit codes of e2fsck mean that it found nothing, or corrected all that it found.
const FIRST_E2FSCK_FAILURE: i32 = 4;
/// The exit code of xfs_repair for a log that has not been replayed.
const XFS_LOG_IS_DIRTY: i32 = 2;

/// Checks the whole filesystem, and makes only the repairs that are safe with nobody watching.
pub fn check_ext4(device: &Device) -> Result<()> {
    step(format_args!("checking the filesystem on {device}"));
    let check = run_tool("e2fsck", &["-fp"], device)?;
    ensure!(
        has_e2fsck_succeeded(&check),
        Precondition,
        "the filesystem needs repair by hand, or by `rbd-csi repair`; snapshot the image first. e2fsck ({}) found: {}",
        check.status,
        check.output
    );
    Ok(())
}

/// May give up files, and a journal that the kernel could not replay.
pub fn force_repair(device: &Device, filesystem: Filesystem) -> Result<()> {
    step(format_args!("repairing the filesystem on {device}"));
    let (has_succeeded, repair) = match filesystem {
        Filesystem::Ext4 | Filesystem::Ext3 => {
            let repair = run_tool("e2fsck", &["-fy"], device)?;
            (has_e2fsck_succeeded(&repair), repair)
        }
        Filesystem::Xfs => {
            let mut repair = run_tool("xfs_repair", &[], device)?;
            if repair.status.code() == Some(XFS_LOG_IS_DIRTY) {
                repair = run_tool("xfs_repair", &["-L"], device)?;
            }
            (repair.status.success(), repair)
        }
    };
    ensure!(has_succeeded, Precondition, "the forced repair failed ({}): {}", repair.status, repair.output);
    tracing::warn!("repaired {device} by force");
    device.flush()
}

fn run_tool(name: &'static str, options: &[&str], device: &Device) -> Result<Finished> {
    Program::new(name).args(options).arg(device.path()).logging_output().finish()
}

fn has_e2fsck_succeeded(run: &Finished) -> bool {
    run.status.code().is_some_and(|code| code < FIRST_E2FSCK_FAILURE)
}
