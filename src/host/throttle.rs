//! Limits on a block device, through cgroup v2's `io.max`.
//!
//! They are set on every cgroup below the root, so they hold for all of a volume's workloads
//! together, whichever orchestrator runs them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use rustix::fs::{major, minor};

use super::Device;
use crate::error::{Context, Result, ensure, error};

/// A runtime may put the container's own group at the first. With the host's process IDs, the second leads out.
const ROOTS: [&str; 2] = ["/sys/fs/cgroup", "/proc/1/root/sys/fs/cgroup"];
const NEED: &str = "limits on a krbd volume need the host's cgroup v2 with its io controller";

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Throttle {
    pub read_bps: Option<u64>,
    pub write_bps: Option<u64>,
    pub read_iops: Option<u64>,
    pub write_iops: Option<u64>,
}

impl Throttle {
    pub fn apply(&self, device: &Device) -> Result<()> {
        let is_limited = *self != Self::default();
        let Some(root) = ROOTS.into_iter().map(Path::new).find(|path| is_root(path)) else {
            ensure!(!is_limited, Precondition, "{NEED}; mount it at /sys/fs/cgroup, or use mounter rbd-nbd");
            return Ok(());
        };
        if is_limited {
            enable_controller(root)?;
        }
        let number = format!("{}:{} ", major(device.number()), minor(device.number()));
        // The kernel takes nothing below 2.
        let value = |limit: Option<u64>| limit.map_or_else(|| "max".to_owned(), |limit| limit.max(2).to_string());
        let [rbps, wbps, riops, wiops] = [self.read_bps, self.write_bps, self.read_iops, self.write_iops].map(value);
        let line = format!("{number}rbps={rbps} wbps={wbps} riops={riops} wiops={wiops}");

        for file in fs::read_dir(root).into_iter().flatten().flatten().map(|group| group.path().join("io.max")) {
            let Ok(present) = fs::read_to_string(&file) else { continue };
            // A write starts the kernel's accounting anew, so only a change is written.
            if present.lines().find(|found| found.starts_with(&number)) != is_limited.then_some(&line) {
                match fs::write(&file, &line) {
                    Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                    written => written.context(format_args!("write {}", file.display()))?,
                }
            }
        }
        Ok(())
    }
}

/// Only the real root has no type.
fn is_root(path: &Path) -> bool {
    path.join("cgroup.subtree_control").exists() && !path.join("cgroup.type").exists()
}

fn enable_controller(root: &Path) -> Result<()> {
    let control = root.join("cgroup.subtree_control");
    if fs::read_to_string(&control).is_ok_and(|enabled| enabled.split_whitespace().any(|name| name == "io")) {
        return Ok(());
    }
    fs::write(&control, "+io").map_err(|cause| error!(Precondition, "{NEED}: {cause}"))
}
