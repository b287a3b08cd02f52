//! The snapshot that clones of a volume are made through. Ceph's monitors give out one snapshot of an image a second,
//! so the clones that wait together share one.
//!
//! A clone takes only a snapshot that was begun after it was asked for, and so has every write that was answered before.
//! The source's name stays locked for as long as the snapshot is there. So whoever gets that lock may remove any that
//! it finds, and the source's keys stay those of the snapshot.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock, RwLockUpgradableReadGuard, RwLockWriteGuard};

use super::content_source::temporary_name;
use super::create::{CreateRequest, Creation};
use crate::resolve;

use crate::ceph::{Image, RbdSnapshot, SnapshotKind};
use crate::error::{Error, Kind, Result, error};
use crate::fail_point;
use crate::id::{Generation, VolumeId};
use crate::operations::chain_limits::{Purpose, limit_snapshots};
use crate::progress::{ensure_awaited, step};
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::{ContentSource, TEMPORARY_SNAPSHOT_PREFIX, VolumeImage, remove_snapshots, take_snapshot};

/// Between two snapshots, so that a stream of clones lets in others who poll for the source's lock.
const GAP: Duration = Duration::from_millis(250);

/// A snapshot that has just been taken, under the lock on its volume's name.
pub struct Cut {
    pub lock: LockedName,
    /// As it is after the snapshot, when it has been used at least as much.
    pub source: VolumeImage,
    pub snapshot: RbdSnapshot,
    begun: Instant,
}

impl Cut {
    /// `is_stale` tells the names of those that killed calls have left.
    pub fn take(
        creation: &Creation<'_>,
        (session, id): (&Session, &VolumeId),
        name: &str,
        is_stale: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let (mut lock, source) =
            resolve::find_and_lock(session, id)?.ok_or_else(|| error!(NotFound, "volume {id} does not exist"))?;
        source.ensure_whole()?;
        // Another cluster would not know that this process has been fenced. From here on, the source's lock sees to that.
        creation.lock.confirm()?;
        remove_snapshots(&source, |found| found.kind == SnapshotKind::User && is_stale(&found.name))?;
        limit_snapshots(&lock, creation.controller, session, &source, Purpose::Clone)?;
        let cut = || {
            fail_point::named("snapshot.take");
            step(format_args!("snapshotting {source}"));
            let opened = Image::open(&source.pool, &source.image_id)?;
            let begun = Instant::now();
            if let Err(error) = take_snapshot(&source, &opened, name) {
                // A retry by another process would remove the snapshot too, but there may be no retry.
                if error.kind() == Kind::Busy {
                    remove_snapshots(&source, |found| found.kind == SnapshotKind::User && found.name == name)?;
                }
                return Err(error);
            }
            let snapshot = opened.snapshots()?.into_iter().find(|it| it.kind == SnapshotKind::User && it.name == name);
            let (source, snapshot) = source
                .reread()?
                .zip(snapshot)
                .ok_or_else(|| error!(Busy, "{source} changed while it was being cloned"))?;
            // Other calls share the snapshot, and the last of them releases the lock.
            lock.detach_from_thread();
            Ok(Self { lock, source, snapshot, begun })
        };
        cut().map_err(Error::after_write)
    }

    pub fn remove(self) -> Result<()> {
        remove_snapshots(&self.source, |found| found.name == self.snapshot.name).map_err(Error::after_write)
    }
}

/// Read by the clones that are being made.
#[derive(Default)]
struct Shared(RwLock<Option<Cut>>);

impl Drop for Shared {
    /// The last caller has given up while it waited, and this thread must not block.
    fn drop(&mut self) {
        if let Some(cut) = self.0.get_mut().take() {
            let _ = thread::Builder::new().spawn(|| cut.remove().inspect_err(|error| tracing::warn!("{error}")));
        }
    }
}

/// The volumes that clones have been asked of.
#[derive(Default)]
pub struct CloneSources(Mutex<HashMap<String, Weak<Shared>>>);

/// Keeps its source's snapshot for a call, from the moment that the call has come in.
pub struct CloneTicket {
    asked: Instant,
    shared: Mutex<Option<Arc<Shared>>>,
}

impl CloneSources {
    pub fn ticket(&self, request: &CreateRequest) -> CloneTicket {
        let shared = match &request.source {
            // Calls for another cluster or other keys may hang, or copy, and must not keep this one's snapshot meanwhile.
            Some(ContentSource::Volume(volume)) => {
                Some(self.shared(format!("{volume} {} {:?}", request.class.cluster, request.key_holder())))
            }
            Some(ContentSource::Snapshot(_)) | None => None,
        };
        CloneTicket { asked: Instant::now(), shared: Mutex::new(shared) }
    }

    fn shared(&self, volume: String) -> Arc<Shared> {
        let mut sources = self.0.lock();
        sources.retain(|_, shared| shared.strong_count() > 0);
        sources.get(&volume).and_then(Weak::upgrade).unwrap_or_else(|| {
            let shared = Arc::default();
            sources.insert(volume, Arc::downgrade(&shared));
            shared
        })
    }
}

impl CloneTicket {
    /// Runs `clone` with a snapshot that is new enough, and leaves.
    pub fn with_snapshot<T>(
        &self,
        creation: &Creation<'_>,
        volume: (&Session, &VolumeId),
        clone: impl FnOnce(&Cut) -> Result<T>,
    ) -> Result<T> {
        let shared = self.shared.lock().clone().ok_or_else(|| error!(Internal, "the clone has no ticket"))?;
        let cloned = self.use_or_replace(&shared, creation, volume, clone);
        drop(shared);
        self.leave().and(cloned)
    }

    fn use_or_replace<T>(
        &self,
        shared: &Shared,
        creation: &Creation<'_>,
        volume: (&Session, &VolumeId),
        clone: impl FnOnce(&Cut) -> Result<T>,
    ) -> Result<T> {
        step(format_args!("waiting for the snapshot that the clones of volume {} share", volume.1));
        let present = shared.0.upgradable_read();
        let cut = if present.as_ref().is_some_and(|cut| self.asked < cut.begun) {
            RwLockUpgradableReadGuard::downgrade(present)
        } else {
            ensure_awaited()?;
            let mut slot = RwLockUpgradableReadGuard::upgrade(present);
            if let Some(outdated) = slot.take() {
                // If that fails, it goes with the stale ones.
                drop(outdated.remove());
                thread::sleep(GAP);
            }
            let prefix = format!("{TEMPORARY_SNAPSHOT_PREFIX}shared-");
            let name = format!("{prefix}{}{}", Generation::random()?, Generation::random()?);
            let is_stale = |found: &str| found.starts_with(&prefix) || found == temporary_name(creation.name);
            *slot = Some(Cut::take(creation, volume, &name, is_stale)?);
            RwLockWriteGuard::downgrade(slot)
        };
        clone(cut.as_ref().ok_or_else(|| error!(Internal, "the clone has no snapshot"))?)
    }

    /// The last to leave removes the snapshot. After a kill, the next clone or the delete of the source does.
    pub fn leave(&self) -> Result<()> {
        let last = self.shared.lock().take().and_then(Arc::into_inner);
        last.and_then(|mut shared| shared.0.get_mut().take()).map_or(Ok(()), Cut::remove)
    }
}
