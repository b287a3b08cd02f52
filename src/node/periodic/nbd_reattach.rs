//! Gives an nbd device a new daemon when its own has died, as all do with the driver's container.
//!
//! The kernel holds the device's I/O meanwhile, and then repeats what was unanswered. That is safe
//! only on the same image, and only if no other node has written to it since. The new daemon's address is
//! not known until it runs, so the image's metadata says meanwhile that this node cannot be fenced.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::nbd_image::{Failure, image_of, inherit};
use crate::ceph::{Image, Mirroring, Watcher};
use crate::config::Secrets;
use crate::error::{Context, Error, Kind, Result, ensure, error};
use crate::fail_point;
use crate::host::mapping::{DaemonSpec, Mapping, Mounter, PendingWrites, Target};
use crate::host::mount::MountTable;
use crate::id::PoolName;
use crate::limiter::Limiter;
use crate::node::device::client_notes;
use crate::node::path::NodePath;
use crate::node::staging::staging_dir::StagingDir;
use crate::node::volume_mount::{Staging, stagings};
use crate::periodic::{NextRun, PeriodicTask};
use crate::progress::{poll, step};
use crate::session::Backend;
use crate::store::locks::MappingLock;
use crate::store::nodes::attachments;
use crate::store::{
    Attachments, DEAD_WATCH, LocalNode, NodeClient, User, VolumeImage, cache_overrides, forbid_caching, users_of,
};

const TICK: Duration = Duration::from_secs(2);
const AFTER_REFUSAL: Duration = Duration::from_secs(20);

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Lost(error) | Failure::Obstacle(error) => error,
        }
    }
}

#[derive(Clone)]
pub struct Reattacher {
    backend: Arc<Backend>,
    driver_name: String,
    node: String,
    /// Has one permit for each device, which the thread that works on the device holds.
    devices: Arc<Limiter<String>>,
}

impl Reattacher {
    pub fn start(backend: Arc<Backend>, driver_name: &str, node: &str) -> Result<Self> {
        let reattacher =
            Self { backend, driver_name: driver_name.to_owned(), node: node.to_owned(), devices: Arc::default() };
        let shared = reattacher.clone();
        PeriodicTask::new("reattacher", TICK).spawn(move || {
            if let Err(error) = shared.look_around() {
                tracing::warn!("cannot look for dead rbd-nbd daemons: {error}");
            }
            NextRun::AfterInterval
        })?;
        Ok(reattacher)
    }

    pub fn owner(&self) -> String {
        format!("{}/{}", self.driver_name, self.backend.instance)
    }

    fn look_around(&self) -> Result<()> {
        if !Mapping::any_nbd_lacks_daemon()? {
            return Ok(());
        }
        for staging in stagings(&self.driver_name)? {
            if !is_dead_nbd(&staging.mapping)? || !self.is_mine(&staging) {
                continue;
            }
            let device = staging.mapping.device.to_string();
            let Some(permit) = self.devices.semaphore(device, 1).try_acquire() else { continue };
            let reattacher = self.clone();
            let reattach = move || {
                reattacher.reattach_in_background(staging);
                drop(permit);
            };
            thread::Builder::new().spawn(reattach).context("start a thread")?;
        }
        Ok(())
    }

    fn is_mine(&self, staging: &Staging) -> bool {
        staging.mapping.daemon_spec().is_none_or(|daemon_spec| daemon_spec.owner == self.owner())
    }

    fn reattach_in_background(&self, Staging { handle, directory, .. }: Staging) {
        let _span = tracing::info_span!("reattach", volume = %handle).entered();
        let staging_dir = StagingDir::open(&NodePath::from_mount_table(directory), &handle);
        if let Err(error) = staging_dir.and_then(|staging_dir| self.reattach_or_fail_requests(&staging_dir)) {
            fail_point::named("nbd.reattach_failed");
            tracing::error!("its rbd-nbd daemon has died and cannot be replaced: {error}");
            if !matches!(error.kind(), Kind::Unavailable | Kind::Busy) {
                thread::sleep(AFTER_REFUSAL);
            }
        }
    }

    /// The kernel would hold the I/O of a device that will never get a daemon, and its workload could not even be killed.
    fn reattach_or_fail_requests(&self, staging_dir: &StagingDir) -> Result<()> {
        let outcome = self.reattach_if_dead(staging_dir, &Secrets::default());
        if matches!(outcome, Err(Failure::Lost(_))) {
            for mapping in staging_dir.mappings()? {
                if is_dead_nbd(&mapping)? {
                    mapping.fail_requests()?;
                }
            }
        }
        Ok(outcome?)
    }

    /// Does nothing unless the staging directory has a mounted nbd device with no daemon.
    pub fn reattach_if_dead(&self, staging_dir: &StagingDir, secrets: &Secrets) -> Result<(), Failure> {
        let table = MountTable::read()?;
        for mapping in staging_dir.mappings()? {
            let mounts = table.of(&mapping.front()?);
            let Some(mount) = mounts.first() else { continue };
            if !is_dead_nbd(&mapping)? {
                continue;
            }
            let read_only = mapping.device.is_read_only()? && !mapping.device.has_read_only_flag()?;
            let (session, image, daemon_spec) = match mapping.daemon_spec() {
                Some(daemon_spec) => image_of(&self.backend, &daemon_spec, secrets)
                    .map(|(session, image)| (session, image, daemon_spec))?,
                // Nothing says whether ceph-csi staged a raw block volume for several nodes.
                None => inherit(
                    &self.backend,
                    self.owner(),
                    staging_dir,
                    &mapping,
                    !read_only && !mount.is_raw_block(),
                    secrets,
                )?,
            };
            if !read_only
                && (daemon_spec.has_cache() || (!daemon_spec.settings_checked && !cache_overrides(&image)?.is_empty()))
            {
                return Err(Failure::Lost(error!(
                    Precondition,
                    "it ran with rbd_cache, so writes that it had answered may be lost"
                )));
            }
            let pool = PoolName::new(image.pool.name())?;
            let target = Target { access: &session.access, pool, image: &image.name, read_only };
            self.await_sole_use(&mapping, &image, &daemon_spec)?;
            // A static volume's readers may lack the right to write a note.
            if read_only && image.record.is_none() {
                mapping.reattach(&target, &daemon_spec).map_err(Error::after_write)?;
            } else {
                let lock = MappingLock::take(&image.pool, &image.image_id)?;
                self.reattach_and_note(&lock, &mapping, &target, &image, &daemon_spec)?;
            }
            fail_point::named("nbd.reattached");
            tracing::info!("reattached {} to {image}", mapping.device);
        }
        Ok(())
    }

    /// An unmount with no daemon loses what was not yet written, so it must wait while there is hope.
    pub fn reattach_before_unstage(&self, staging_dir: &StagingDir) -> Result<()> {
        let (writes, error) = match self.reattach_if_dead(staging_dir, &Secrets::default()) {
            Ok(()) => return Ok(()),
            Err(Failure::Obstacle(error)) => (PendingWrites::AwaitingDaemon, error),
            Err(Failure::Lost(error)) => (PendingWrites::Unsavable, error),
        };
        let is_forced = staging_dir.mappings().is_ok_and(|mappings| mappings.iter().any(Mapping::is_forced));
        if !writes.may_be_given_up(is_forced) {
            return Err(error
                .about("rbd-nbd has died and must be replaced first, or unsynced writes are lost")
                .after_write());
        }
        tracing::warn!("what was not synced is lost, since rbd-nbd cannot be replaced: {error}");
        Ok(())
    }

    fn reattach_and_note(
        &self,
        _lock: &MappingLock,
        mapping: &Mapping,
        target: &Target<'_>,
        image: &VolumeImage,
        daemon_spec: &DaemonSpec,
    ) -> Result<(), Failure> {
        // Again, now that no other node can be half-way through its staging.
        let opened = self.await_sole_use(mapping, image, daemon_spec)?;
        if !target.read_only {
            forbid_caching(image)?;
        }
        let before = opened.watchers()?;
        let is_ours = |attachments: &Attachments| self.ensure_not_fenced(attachments, mapping, image, daemon_spec);
        let announce = |is_reattaching: bool| {
            attachments::update(image, |attachments| {
                attachments.reattaching.remove(&self.node);
                if is_reattaching && !target.read_only {
                    is_ours(attachments)?;
                    attachments.reattaching.insert(self.node.clone());
                }
                Ok(())
            })
        };
        announce(true)?;
        if daemon_spec.alone
            && let Err(error) = self.blocklist_predecessors(image, &before)
        {
            tracing::warn!("I/O may wait until Ceph misses the dead daemon: {error}");
        }
        let note = NodeClient {
            node: self.node.clone(),
            alone: daemon_spec.alone,
            reader: target.read_only,
            fenceable: true,
            ..NodeClient::default()
        };
        let noted = mapping.reattach(target, daemon_spec).map_err(Error::after_write).and_then(|()| {
            attachments::note_clients(image, &[client_notes::new_daemon(image, &opened, &before)?], &note, is_ours)
        });
        // Nobody could fence a daemon that is not noted.
        if noted.is_err() {
            mapping.kill_daemon()?;
            announce(false)?;
        }
        Ok(noted?)
    }

    /// The new daemon can take the image's lock only from a client that no longer watches. Those of a sole writer's node
    /// can only be this device's earlier daemons.
    fn blocklist_predecessors(&self, image: &VolumeImage, watchers: &[Watcher]) -> Result<()> {
        let noted = attachments::read(image)?.clients;
        let this_node = LocalNode { name: &self.node, image };
        let is_own = |watcher: &&Watcher| {
            noted.get(&watcher.client).is_some_and(|client| this_node.owns(client) && client.alone)
        };
        let mut dead = watchers.iter().filter(|watcher| !watcher.is_kernel).filter(is_own);
        Ok(dead.try_for_each(|watcher| image.pool.cluster().blocklist_dead(&watcher.address))?)
    }

    fn await_sole_use(
        &self,
        mapping: &Mapping,
        image: &VolumeImage,
        daemon_spec: &DaemonSpec,
    ) -> Result<Image, Failure> {
        step(format_args!("checking who uses {image}"));
        let (opened, mut others) = (image.peek()?, Vec::new());
        let this_node = LocalNode { name: &self.node, image };
        let is_clear = poll(DEAD_WATCH, || {
            let attachments = attachments::read(image)?;
            self.ensure_not_fenced(&attachments, mapping, image, daemon_spec).map_err(Failure::Lost)?;
            image.ensure_not_deleted()?;
            // After a forced demotion, no write can reach the image.
            if opened.mirroring()? == Mirroring::Secondary {
                let demoted =
                    error!(Precondition, "{image} is the secondary copy of a mirrored image; promote it first");
                return Err(Failure::Lost(demoted));
            }
            others = if daemon_spec.alone { users_of(image, &opened)? } else { Vec::new() };
            others.retain(|user| !attachments.clients.get(&user.watcher.client).is_some_and(|it| this_node.owns(it)));
            Result::<_, Failure>::Ok(others.is_empty().then_some(()))
        })?;
        is_clear.ok_or_else(|| error!(Precondition, "{image} is now in use by {}", User::list(&others)))?;
        Ok(opened)
    }

    fn ensure_not_fenced(
        &self,
        attachments: &Attachments,
        mapping: &Mapping,
        image: &VolumeImage,
        daemon_spec: &DaemonSpec,
    ) -> Result<()> {
        let was_noted = mapping.daemon_spec().is_some() && (daemon_spec.alone || image.record.is_some());
        ensure!(
            !LocalNode { name: &self.node, image }.is_shut_out(attachments, was_noted),
            Precondition,
            "another node has had {image} since, or this one has been fenced"
        );
        Ok(())
    }
}

fn is_dead_nbd(mapping: &Mapping) -> Result<bool> {
    Ok(mapping.mounter == Mounter::Nbd && !mapping.is_served()?)
}
