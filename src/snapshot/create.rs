//! CreateSnapshot. Under the volume's name lock, which keeps out a delete, in this order:
//!
//! 1. Write a pending record, and claim the snapshot's name.
//! 2. Take the RBD snapshot.
//! 3. Make the record live.
//!
//! A retry removes all of a snapshot that is still pending, and starts over.

use std::slice;

use super::record::{Phase, SnapshotRecord};
use super::{Found, Snapshot, claim, inventory, remove_snapshots};
use crate::ceph::{Image, NameLock};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, error};
use crate::id::{Generation, SnapshotId, SnapshotKey, VolumeId};
use crate::legacy::VolumeRef;
use crate::progress::step;
use crate::volume::{Contents, Purpose, Session, SnapshotClass, State, Stored, Strings, Volumes};

impl Volumes {
    pub fn create_snapshot(
        &self,
        name: &str,
        source: &VolumeRef,
        class: &SnapshotClass,
        secrets: &Secrets,
    ) -> Result<Snapshot> {
        let source = &self.backend.existing_volume_id(source, secrets)?;
        class.check_cluster(&source.cluster)?;
        let session = self.backend.connect(&source.cluster, secrets)?;
        let (lock, holder) = session.locked_source(source)?;
        if let Some(pool) = class.pool.as_ref().filter(|pool| pool.as_str() != holder.pool.name()) {
            tracing::warn!("parameter pool is \"{pool}\", but a snapshot is always in its volume's pool");
        }
        NameLock::hold_during(slice::from_ref(&lock), || {
            let earlier = holder.snapshot_records(&SnapshotKey::stem(&self.backend.instance, name))?;
            let earlier = earlier.into_iter().find(|record| record.request_name == name && record.group.is_none());
            if let Some(record) = earlier {
                if let Some(found) = Found::of(holder.clone(), record.clone())? {
                    return found.describe();
                }
                inventory::remove(&holder, &record).map_err(Error::unsettled)?;
            }
            if let Some(snapshot) = self.begun_snapshot(&session, &holder, name)? {
                return Ok(snapshot);
            }
            ensure_live(&holder, source)?;
            self.make_room(&session, &holder, Purpose::Snapshot)?;

            let key = SnapshotKey::new(&self.backend.instance, name, Generation::random()?);
            let rbd_name = format!("{}{key}", class.prefix);
            let mut record =
                SnapshotRecord::pending(SnapshotId { volume: source.clone(), key }, name, rbd_name, self.owner(class));
            record.save(&holder)?;
            if let Err(error) = claim::take(&session, &holder, &record).and_then(|()| cut(&lock, &holder, &record)) {
                // A request that timed out may still be applied, and the record is what marks its snapshot as ours.
                if error.kind == Kind::Unavailable {
                    return Err(error);
                }
                // The caller gets no ID, and so could never ask for the remains to be deleted.
                return Err(if inventory::remove(&holder, &record).is_ok() { error } else { error.unsettled() });
            }
            make_live(&holder, record.clone())
                .or_else(|error| {
                    // After a long stall, a retry has taken over, and knows nothing of this snapshot.
                    if holder.snapshot_record(&record.id.key)?.is_none() {
                        remove_snapshots(&holder, |snapshot| record.describes(snapshot))?;
                    }
                    Err(error)
                })
                .map_err(Error::unsettled)
        })
    }

    pub(super) fn owner(&self, class: &SnapshotClass) -> Strings {
        if self.settings.set_metadata { class.owner.clone() } else { Strings::new() }
    }
}

impl Session {
    /// The volume or its tombstone, which still answers a retry for a snapshot that it has.
    pub(super) fn locked_source(&self, id: &VolumeId) -> Result<(NameLock, Stored)> {
        match self.locked_holder(id)? {
            Some(locked) => Ok(locked),
            None => {
                self.live_volume(id)?.own_record()?;
                bail!(Busy, "volume {id} has just changed; retry")
            }
        }
    }
}

pub(super) fn ensure_live(holder: &Stored, id: &VolumeId) -> Result<()> {
    match holder.state() {
        Some(State::Live | State::Deleted) => holder.ensure_not_deleted(),
        _ => bail!(NotFound, "volume {id} does not exist"),
    }
}

fn cut(lock: &NameLock, holder: &Stored, record: &SnapshotRecord) -> Result<()> {
    step(format_args!("snapshotting {holder}"));
    let image = Image::open(&holder.pool, &holder.image_id)?;
    lock.confirm()?;
    Ok(image.create_snapshot(&record.name)?)
}

pub(super) fn make_live(holder: &Stored, mut record: SnapshotRecord) -> Result<Snapshot> {
    // Read after the snapshot: a node may have begun to use the volume just before it.
    let now = holder.reread()?.ok_or_else(|| error!(Busy, "{holder} was removed while it was being snapshotted"))?;
    (record.state, record.contents) = (Phase::Live, now.contents().unwrap_or(Contents::Used));
    record.encryption = now.encryption().cloned();
    record.save(&now)?;
    Found::of(now, record)?.ok_or_else(|| error!(Busy, "the new snapshot of {holder} has been removed"))?.describe()
}
