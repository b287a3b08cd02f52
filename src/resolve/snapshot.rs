//! From what an orchestrator calls a snapshot to our ID of it.

use super::adopt::adopt_snapshot;
use super::locate::{Located, locate_and_read, locate_handle};
use super::{lookup, moved_snapshots};
use crate::cephcsi::journal::{self, Kind};
use crate::config::Secrets;
use crate::error::{Result, error};
use crate::id::{GroupSnapshotId, Handle, Reference, SnapshotId, SnapshotRef, Target, Uuid, VolumeRef};
use crate::session::{Backend, Session};
use crate::store::{FoundSnapshot, GroupSnapshotEntry, VolumeImage, find_snapshot_record};

/// As [`volume_id_or_adopt`](super::volume_id_or_adopt).
pub fn snapshot_id_or_adopt(
    backend: &Backend,
    reference: &SnapshotRef,
    secrets: &Secrets,
) -> Result<Option<SnapshotId>> {
    match reference {
        Reference::Own(id) => Ok(Some(id.clone())),
        Reference::CephCsi(handle) => locate_and_read(backend, handle, Kind::Snapshot, None, secrets)?
            .map_or(Ok(None), |(located, image)| adopt_snapshot(backend, &located, image, handle)),
    }
}

pub fn require_snapshot_id_or_adopt(
    backend: &Backend,
    reference: &SnapshotRef,
    secrets: &Secrets,
) -> Result<SnapshotId> {
    snapshot_id_or_adopt(backend, reference, secrets)?
        .ok_or_else(|| error!(NotFound, "snapshot {reference} does not exist"))
}

/// The images of the snapshots that ceph-csi took of a volume, which may be gone by now.
pub fn adopt_snapshots_of(backend: &Backend, source: &VolumeRef, secrets: &Secrets) -> Result<Vec<VolumeImage>> {
    let Reference::CephCsi(source @ Handle { target: Target::Journaled(number, uuid), .. }) = source else {
        return Ok(Vec::new());
    };
    let (session, directory) = match locate_handle(backend, source, Kind::Volume, None, secrets)? {
        Some(Located { session, journal: Some(entry), .. }) => (session.clone(), entry.directory_pool(&session)?),
        Some(located) => {
            if let Some(volume) = located.read()? {
                // A mirror has carried the volume here, and does not carry the snapshots of ceph-csi.
                if !volume.has_moved() {
                    return Ok(Vec::new());
                }
                // After a failover, the cluster that the handle names may be down.
                if volume.pool.is_mirrored(&volume.image_id)? {
                    return moved_snapshots::find_in(&located.session, &located.session.all_pools()?, source);
                }
            }
            (backend.connect(&source.cluster, secrets)?, None)
        }
        None => (backend.connect(&source.cluster, secrets)?, None),
    };
    let pools = match directory {
        Some(pool) => vec![pool],
        None => session.all_pools()?.into_iter().filter(|pool| pool.number() == *number).collect(),
    };
    let destinations = moved_snapshots::destination_pools(&session, source)?;
    let mut images = moved_snapshots::find_in(&session, &destinations, source)?;
    for pool in pools {
        for entry in journal::snapshot_entries(&session, &pool, &backend.instance)? {
            if entry.source().and_then(Uuid::at_end_of).as_ref() != Some(uuid) {
                continue;
            }
            let handle = Handle::new(session.cluster.id(), entry.pool.number(), &entry.uuid);
            let located = Located::from_journal(&session, entry)?;
            if let Some(image) = located.read()?
                && adopt_snapshot(backend, &located, image, &handle)?.is_some()
            {
                images.extend(located.read()?);
            }
        }
    }
    Ok(images)
}

pub fn find_snapshot(session: &Session, id: &SnapshotId) -> Result<Option<FoundSnapshot>> {
    let Some(holder) = lookup::holder(session, &id.volume)? else { return Ok(None) };
    find_snapshot_record(&holder, &id.key)?.map_or(Ok(None), |record| FoundSnapshot::of(holder, record))
}

pub fn require_snapshot(session: &Session, id: &SnapshotId) -> Result<FoundSnapshot> {
    find_snapshot(session, id)?.ok_or_else(|| error!(NotFound, "snapshot {id} does not exist"))
}

/// Whether the snapshot has a record, in any phase.
pub fn has_snapshot_record(session: &Session, id: &SnapshotId) -> Result<bool> {
    let Some(holder) = lookup::holder(session, &id.volume)? else { return Ok(false) };
    Ok(find_snapshot_record(&holder, &id.key)?.is_some())
}

/// Also a group of that name with no record, which is what a killed removal leaves.
pub fn find_group_snapshot(session: &Session, id: &GroupSnapshotId) -> Result<Option<GroupSnapshotEntry>> {
    session.search(&id.token, |pool| {
        Ok(GroupSnapshotEntry::read(pool, &id.group)?
            .filter(|entry| entry.record.as_ref().is_none_or(|record| record.id == *id)))
    })
}
