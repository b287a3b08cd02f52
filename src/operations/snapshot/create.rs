//! CreateSnapshot. Under the volume's name lock, which keeps out a delete, in this order:
//!
//! 1. Write a pending record, and claim the snapshot's name.
//! 2. Take the RBD snapshot.
//! 3. Make the record live.
//!
//! A retry removes all of a snapshot that is still pending, and starts over.

use crate::ceph::Image;
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, ensure, error};
use crate::id::{Generation, SnapshotId, SnapshotKey, VolumeId, VolumeRef};
use crate::operations::Controller;
use crate::operations::chain_limits::{Purpose, limit_snapshots};
use crate::operations::takeover::begun_snapshot;
use crate::params::{SnapshotClass, Strings};
use crate::progress::{self, step};
use crate::resolve::finishing;
use crate::session::Session;
use crate::store::SnapshotPurpose;
use crate::store::locks::LockedName;
use crate::store::snapshot::{inventory, name_reservation};
use crate::store::{
    Contents, FoundSnapshot, Phase, Snapshot, SnapshotRecord, State, VolumeImage, find_snapshot_record,
    snapshot_records, take_snapshot,
};
use crate::{fail_point, resolve};

pub fn create_snapshot(
    controller: &Controller,
    name: &str,
    source: &VolumeRef,
    class: &SnapshotClass,
    secrets: &Secrets,
) -> Result<Snapshot> {
    let source = &resolve::require_volume_id_or_adopt(&controller.backend, source, secrets)?;
    let session = finishing::connect(&controller.backend, source, secrets)?;
    check_cluster(controller, class, &session, source)?;
    let (lock, holder) = locked_source(&session, source)?;
    progress::ensure_awaited()?;
    if let Some(pool) = class.pool.as_ref().filter(|pool| pool.as_str() != holder.pool.name()) {
        tracing::warn!("parameter pool is \"{pool}\", but a snapshot is always in its volume's pool");
    }
    let earlier = snapshot_records(&holder, &SnapshotKey::stem(&controller.backend.instance, name))?;
    let earlier = earlier.into_iter().find(|record| record.request_name == name && record.group.is_none());
    if let Some(record) = earlier {
        if let Some(found) = FoundSnapshot::of(holder.clone(), record.clone())? {
            return found.describe();
        }
        inventory::remove(&holder, &record).map_err(Error::after_write)?;
    }
    if let Some(snapshot) = begun_snapshot(&lock, controller, &session, &holder, name)? {
        return Ok(snapshot);
    }
    ensure_live(&holder, source)?;
    limit_snapshots(&lock, controller, &session, &holder, Purpose::Snapshot)?;

    let key = SnapshotKey::new(&controller.backend.instance, name, Generation::random()?);
    let rbd_name = format!("{}{key}", class.prefix);
    let mut record = SnapshotRecord::pending(
        SnapshotId { volume: source.clone(), key },
        name,
        rbd_name,
        owner_names(controller, class),
    );
    record.save(&holder)?;
    let reserved = name_reservation::take(&holder, &record, |rival| finishing::has_snapshot_record(&session, rival));
    if let Err(error) = reserved.and_then(|()| cut(&holder, &record)) {
        // A request that timed out may still be applied, and the record is what marks its snapshot as ours.
        if error.kind() == Kind::Unavailable {
            return Err(error);
        }
        // The caller gets no ID, and so could never ask for the remains to be deleted.
        return Err(if inventory::remove(&holder, &record).is_ok() { error } else { error.after_write() });
    }
    make_live(&holder, record).map_err(Error::after_write)
}

/// Keeps a volume's data before a revert. Removes what an earlier attempt has left of this snapshot.
pub fn take_undo_snapshot(_lock: &LockedName, holder: &VolumeImage, id: SnapshotId, name: &str) -> Result<()> {
    find_snapshot_record(holder, &id.key)?.map_or(Ok(()), |unfinished| inventory::remove(holder, &unfinished))?;
    let rbd_name = format!("before-revert-{}", id.key);
    let mut record = SnapshotRecord::pending(id, name, rbd_name, Strings::new());
    record.purpose = SnapshotPurpose::UndoRevert;
    record.save(holder)?;
    cut(holder, &record)?;
    make_live(holder, record).map(drop)
}

/// Fails where the revert that is to follow could not keep the present state.
pub fn ensure_room_for_snapshot(
    lock: &LockedName,
    controller: &Controller,
    session: &Session,
    holder: &VolumeImage,
) -> Result<()> {
    holder.pool.ensure_not_full(holder.header.data_pool)?;
    limit_snapshots(lock, controller, session, holder, Purpose::Snapshot)
}

/// Each RADOS namespace has a clusterID of its own, and one class may serve all of a Ceph cluster.
pub fn check_cluster(controller: &Controller, class: &SnapshotClass, of_volume: &Session, id: &VolumeId) -> Result<()> {
    let (backend, own) = (&controller.backend, &of_volume.access.cluster);
    // A volume that has been moved keeps its class.
    let Some(named) = class.cluster.as_ref().filter(|named| **named != id.cluster) else { return Ok(()) };
    let is_same = match backend.config.cluster(named) {
        Ok(entry) if entry.monitors == own.monitors => true,
        Ok(_) => backend.connect(named, &of_volume.secrets)?.cluster.fsid()? == of_volume.cluster.fsid()?,
        Err(_) => false,
    };
    ensure!(
        is_same,
        Invalid,
        "the volume is in clusterID \"{}\"; use a class with that clusterID, or with none",
        own.id
    );
    Ok(())
}

pub fn owner_names(controller: &Controller, class: &SnapshotClass) -> Strings {
    if controller.settings.set_metadata { class.owner.clone() } else { Strings::new() }
}

/// The volume or its tombstone, which still answers a retry for a snapshot that it has.
pub fn locked_source(session: &Session, id: &VolumeId) -> Result<(LockedName, VolumeImage)> {
    match resolve::find_and_lock(session, id)? {
        Some(locked) => Ok(locked),
        None => {
            finishing::require_live_volume(session, id)?.own_record()?;
            bail!(Busy, "volume {id} has just changed; retry")
        }
    }
}

pub fn ensure_live(holder: &VolumeImage, id: &VolumeId) -> Result<()> {
    match holder.state() {
        State::Live | State::Reverting | State::Deleted => holder.ensure_whole(),
        _ => bail!(NotFound, "volume {id} does not exist"),
    }
}

fn cut(holder: &VolumeImage, record: &SnapshotRecord) -> Result<()> {
    fail_point::named("snapshot.take");
    step(format_args!("snapshotting {holder}"));
    let opened = Image::open(&holder.pool, &holder.image_id)?;
    take_snapshot(holder, &opened, &record.name)
}

pub fn make_live(holder: &VolumeImage, mut record: SnapshotRecord) -> Result<Snapshot> {
    // Read after the snapshot: a node may have begun to use the volume just before it.
    let now = holder.reread()?.ok_or_else(|| error!(Busy, "{holder} was removed while it was being snapshotted"))?;
    (record.state, record.contents) = (Phase::Live, now.contents().unwrap_or(Contents::Used));
    record.encryption = now.encryption().cloned();
    record.save(&now)?;
    FoundSnapshot::of(now, record)?
        .ok_or_else(|| error!(Busy, "the new snapshot of {holder} has been removed"))?
        .describe()
}
