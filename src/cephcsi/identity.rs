//! Finds the handle and the request name under which ceph-csi knows an image.

use super::journal::{self, JournalKind};
use crate::ceph::Pool;
use crate::error::Result;
use crate::id::{CephCsiHandle, InstanceId, TEMP_SUFFIX, Uuid};
use crate::session::Session;
use crate::store::{SnapshotRecord, VolumeImage};

/// What ceph-csi's journal says about an image.
pub struct CephCsiIdentity {
    pub handle: CephCsiHandle,
    pub request_name: String,
    /// Whether the image belongs to the ceph-csi instance that the caller has asked about.
    pub is_own: bool,
    pub is_snapshot: bool,
}

/// Returns the image's entry in ceph-csi's journal. The entry is found by the UUID at the end of the image's name.
pub fn entry_of(image: &VolumeImage) -> Result<Option<(JournalKind, journal::JournalEntry)>> {
    entry_named(&image.pool, image.name.as_str())
}

/// Whether ceph-csi's journal has the image. The temporary parent of a clone counts if the journal has the clone.
pub fn is_journaled(image: &VolumeImage) -> Result<bool> {
    let name = image.name.as_str();
    Ok(entry_named(&image.pool, name.strip_suffix(TEMP_SUFFIX).unwrap_or(name))?.is_some())
}

fn entry_named(pool: &Pool, name: &str) -> Result<Option<(JournalKind, journal::JournalEntry)>> {
    let Some(uuid) = Uuid::at_end_of(name) else { return Ok(None) };
    for kind in [JournalKind::Volume, JournalKind::Snapshot] {
        if let Some(entry) = journal::JournalEntry::read(pool, kind, &uuid)?
            && entry.image().is_ok_and(|image| image.as_str() == name)
        {
            return Ok(Some((kind, entry)));
        }
    }
    Ok(None)
}

/// Returns what ceph-csi's journal says about the image, or `None` if the journal does not have the image.
pub fn identify(session: &Session, image: &VolumeImage, instance: &InstanceId) -> Result<Option<CephCsiIdentity>> {
    let Some((kind, entry)) = entry_of(image)? else { return Ok(None) };

    Ok(Some(CephCsiIdentity {
        handle: CephCsiHandle::new(session.cluster.id(), image.pool.number(), &entry.uuid),
        request_name: entry.request_name().unwrap_or(image.name.as_str()).to_owned(),
        is_own: entry.reservation(session, instance)?.is_some(),
        is_snapshot: kind == JournalKind::Snapshot,
    }))
}

/// What ceph-csi knows about a snapshot, which it keeps as an image of its own.
pub struct SnapshotIdentity {
    pub handle: CephCsiHandle,
    pub request_name: String,
    /// The UUID of the volume that the snapshot was taken of.
    pub source: Option<Uuid>,
}

/// Returns `None` unless the image is a snapshot of ceph-csi's, adopted or not. `records` are its snapshot records.
pub fn identify_snapshot(
    session: &Session,
    image: &VolumeImage,
    records: &[SnapshotRecord],
    instance: &InstanceId,
) -> Result<Option<SnapshotIdentity>> {
    if image.record.is_some() {
        if image.is_volume_elsewhere() {
            return Ok(None);
        }
        for record in records {
            if let Some(handle) = record.handle.clone() {
                let source = record.source.as_ref().and_then(CephCsiHandle::uuid).cloned();
                return Ok(Some(SnapshotIdentity { handle, request_name: record.request_name.clone(), source }));
            }
        }
        return Ok(None);
    }
    let Some(CephCsiIdentity { handle, request_name, is_snapshot: true, .. }) = identify(session, image, instance)?
    else {
        return Ok(None);
    };
    let source = match entry_of(image)? {
        Some((_, entry)) => entry.source().and_then(Uuid::at_end_of),
        None => None,
    };
    Ok(Some(SnapshotIdentity { handle, request_name, source }))
}
