//! NodeGetVolumeHealth and NodeGetStorageHealth, and the condition in a volume's stats. They change nothing and take no lock.

use std::collections::HashSet;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

use super::Node;
use super::handle::Handle;
use super::volume_mount::VolumeMount;
use crate::config::Secrets;
use crate::error::{Context, Error, Kind, Result, bail, ensure};
use crate::health::{Impact, Trouble};
use crate::host::Device;
use crate::host::filesystem::Superblock;
use crate::host::mount::MountTable;
use crate::parallel;
use crate::progress::{poll, step};

const READ_PATIENCE: Duration = Duration::from_secs(5);
const CURE: &str = "restart the workload, so that the volume is staged anew";

/// It goes by the kernel's mounts, not by the caller's paths. Nothing is known against a volume that is not staged.
pub fn volume_health(node: &Node, handle: &Handle) -> Result<Option<Trouble>> {
    let table = MountTable::read()?;
    let mut stagings = table.iter().filter(|mount| mount.path.ends_with(handle.file_name()));
    let staged = stagings.find_map(|mount| VolumeMount::of(mount, handle).transpose()).transpose()?;
    Ok(staged.and_then(|staged| check(node, handle, &staged).err()))
}

pub(super) fn check(node: &Node, handle: &Handle, found: &VolumeMount) -> Result<(), Trouble> {
    let as_trouble = |impact, reason| move |error: Error| Trouble::new(impact, reason, error);
    found.ensure_served().map_err(as_trouble(Impact::Inaccessible, "DaemonDead"))?;
    node.probes.read(&found.mapping.device).map_err(as_trouble(Impact::Inaccessible, "ReadFailed"))?;
    if !found.mount.is_raw_block() {
        ensure_running(found).map_err(as_trouble(Impact::Inaccessible, "FilesystemStopped"))?;
        ensure_no_errors(found).map_err(as_trouble(Impact::Degraded, "FilesystemErrors"))?;
    }
    node.growths.check(handle, found).map_err(as_trouble(Impact::Degraded, "FilesystemNotGrown"))
}

fn ensure_running(found: &VolumeMount) -> Result<()> {
    let shared = found.mount.filesystem_options();
    let stopped =
        shared.has("emergency_ro") || shared.has("shutdown") || (shared.is_read_only() && !found.is_read_only()?);
    ensure!(!stopped, Precondition, "the filesystem has turned read-only, as it does after an error; {CURE}");
    if let Err(cause) = std::fs::metadata(&found.mount.path) {
        bail!(Precondition, "the filesystem has shut down ({cause}); {CURE}");
    }
    Ok(())
}

fn ensure_no_errors(found: &VolumeMount) -> Result<()> {
    let errors = Superblock::errors_on_record(&found.device)?;
    ensure!(errors == 0, Precondition, "the filesystem has recorded {errors} errors; {CURE}");
    Ok(())
}

/// Why each cluster that gives no answer does not. Those that there are no credentials for are left out.
pub fn unreachable_clusters(node: &Node, secrets: &Secrets) -> Vec<Error> {
    let backend = &node.backend;
    let accesses = backend.config.cluster_ids().into_iter().filter_map(|id| backend.config.access(&id, secrets).ok());
    let failures = parallel::map(accesses.collect(), 16, |access| backend.connect_with(access).err());
    failures.into_iter().flatten().filter(|error| error.kind == Kind::Unavailable).collect()
}

/// The devices with a test read under way. A read that hangs cannot be cancelled, so each
/// device gets only one.
#[derive(Default)]
pub struct Probes(Arc<Mutex<HashSet<Device>>>);

impl Probes {
    pub fn read(&self, device: &Device) -> Result<()> {
        step(format_args!("reading from {device}"));
        let turn = poll(READ_PATIENCE, || Result::<_>::Ok(self.0.lock().insert(device.clone()).then_some(())))?;
        let (sender, receiver) = mpsc::channel();
        if turn.is_some() {
            let (pending, probed) = (self.0.clone(), device.clone());
            let started = std::thread::Builder::new().spawn(move || {
                let outcome = probed.read_uncached();
                pending.lock().remove(&probed);
                sender.send(outcome)
            });
            started.inspect_err(|_| _ = self.0.lock().remove(device)).context("start a thread")?;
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
