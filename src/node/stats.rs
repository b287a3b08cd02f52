//! NodeGetVolumeStats: usage and health. It changes nothing and takes no lock.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use super::Node;
use super::path::NodePath;
use super::site::Handle;
use super::volume_mount::VolumeMount;
use crate::error::{Context, Result, bail, ensure};
use crate::host::Device;
use crate::host::filesystem::Superblock;
use crate::host::mount::MountTable;
use crate::progress::{lock, poll, step};

const READ_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Usage {
    pub total: u64,
    pub used: u64,
    pub available: u64,
}

pub struct Stats {
    pub bytes: Option<Usage>,
    pub inodes: Option<Usage>,
    /// What is wrong, if anything is.
    pub trouble: Option<String>,
}

impl Node {
    pub fn stats(&self, path: Option<&NodePath>, handle: &Handle) -> Result<Stats> {
        let found = VolumeMount::find(&MountTable::read()?, path, handle)?;
        let health = found
            .ensure_served()
            .and_then(|()| self.probes.read(&found.mapping.device))
            .and_then(|()| check_filesystem(&found));
        let (usage, failure) = match usage(&found) {
            Ok(usage) => (usage, None),
            Err(error) => ((None, None), Some(error)),
        };
        Ok(Stats { bytes: usage.0, inodes: usage.1, trouble: health.err().or(failure).map(|error| error.message) })
    }
}

fn usage(found: &VolumeMount) -> Result<(Option<Usage>, Option<Usage>)> {
    if found.mount.is_raw_block() {
        return Ok((Some(Usage { total: found.device.size()?, ..Usage::default() }), None));
    }
    step("reading the filesystem's usage");
    let counts = rustix::fs::statvfs(&found.mount.path).context("read the filesystem's usage")?;
    let usage = |total: u64, free: u64, available: u64, unit: u64| Usage {
        total: total.saturating_mul(unit),
        used: total.saturating_sub(free).saturating_mul(unit),
        available: available.saturating_mul(unit),
    };
    let bytes = usage(counts.f_blocks, counts.f_bfree, counts.f_bavail, counts.f_frsize);
    Ok((Some(bytes), Some(usage(counts.f_files, counts.f_ffree, counts.f_favail, 1))))
}

fn check_filesystem(found: &VolumeMount) -> Result<()> {
    const CURE: &str = "restart the workload, so that the volume is staged anew";
    if found.mount.is_raw_block() {
        return Ok(());
    }
    let shared = found.mount.filesystem_options();
    let stopped =
        shared.has("emergency_ro") || shared.has("shutdown") || (shared.is_read_only() && !found.is_read_only()?);
    ensure!(!stopped, Precondition, "the filesystem has turned read-only, as it does after an error; {CURE}");
    let errors = Superblock::errors_on_record(&found.device)?;
    ensure!(errors == 0, Precondition, "the filesystem has recorded {errors} errors; {CURE}");
    if let Err(cause) = std::fs::metadata(&found.mount.path) {
        bail!(Precondition, "the filesystem has shut down ({cause}); {CURE}");
    }
    Ok(())
}

/// The devices with a test read under way. A read that hangs cannot be cancelled, so each
/// device gets only one.
#[derive(Default)]
pub struct Probes(Arc<Mutex<HashSet<Device>>>);

impl Probes {
    pub fn read(&self, device: &Device) -> Result<()> {
        step(format_args!("reading from {device}"));
        let turn = poll(READ_PATIENCE, || Result::<_>::Ok(lock(&self.0).insert(device.clone()).then_some(())))?;
        let (sender, receiver) = mpsc::channel();
        if turn.is_some() {
            let (pending, probed) = (self.0.clone(), device.clone());
            let started = std::thread::Builder::new().spawn(move || {
                let outcome = probed.read_uncached();
                lock(&pending).remove(&probed);
                sender.send(outcome)
            });
            started.inspect_err(|_| _ = lock(&self.0).remove(device)).context("start a thread")?;
            if let Ok(outcome) = receiver.recv_timeout(READ_PATIENCE) {
                return outcome.map_err(|error| error.about("I/O fails; the client may be blocklisted"));
            }
        }
        bail!(
            Unavailable,
            "a read from {device} has not returned in {} s; check `ceph status`",
            READ_PATIENCE.as_secs()
        )
    }
}
