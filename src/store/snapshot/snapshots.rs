//! Describes snapshots. A snapshot exists while it has both a live record and an RBD snapshot.

use std::time::SystemTime;

use super::record::{SnapshotRecord, SnapshotState, snapshot_records};
use crate::ceph::{Image, RbdSnapshot};
use crate::error::Result;
use crate::id::{Reference, SnapshotRef, VolumeRef};
use crate::kms::Encryption;
use crate::store::volume::image::{VolumeImage, capacity_of};

/// A snapshot as the orchestrator sees it.
pub struct SnapshotDescription {
    pub id: SnapshotRef,
    pub source: VolumeRef,
    pub size: u64,
    pub time: SystemTime,
}

/// A live snapshot, with its record, its RBD snapshot and the image that has both.
pub struct FoundSnapshot {
    pub image: VolumeImage,
    pub record: SnapshotRecord,
    pub rbd: RbdSnapshot,
    /// The open image, which shows the state at the time when the snapshot was found.
    pub opened: Image,
}

impl FoundSnapshot {
    /// Looks up the record's RBD snapshot. Returns `None` if the record is not live or the RBD snapshot is missing.
    pub fn of(volume_image: VolumeImage, record: SnapshotRecord) -> Result<Option<Self>> {
        if record.state != SnapshotState::Live {
            return Ok(None);
        }
        let opened = volume_image.open_without_watch()?;
        let snapshots = opened.snapshots()?;
        let Some(rbd) = snapshots.into_iter().find(|snapshot| record.describes(snapshot)) else { return Ok(None) };
        Ok(Some(Self { image: volume_image, record, rbd, opened }))
    }

    pub fn encryption(&self) -> Option<Encryption> {
        self.record.encryption_on(&self.image)
    }

    pub fn describe(&self) -> Result<SnapshotDescription> {
        describe(&self.image, &self.opened, &self.record, &self.rbd)
    }
}

fn describe(
    image: &VolumeImage,
    opened: &Image,
    record: &SnapshotRecord,
    rbd: &RbdSnapshot,
) -> Result<SnapshotDescription> {
    let source = record.source.as_ref().or(image.own_record()?.handle.as_ref());
    Ok(SnapshotDescription {
        id: Reference::as_issued(record.id.clone(), record.handle.as_ref()),
        source: Reference::as_issued(record.id.volume.clone(), source),
        size: capacity_of(rbd.size, record.encryption_on(image).as_ref()),
        time: record.time(opened, rbd)?,
    })
}

/// Describes the image's snapshots that the orchestrator knows, each with its snapshot key.
pub fn describe_snapshots(image: &VolumeImage) -> Result<Vec<(String, SnapshotDescription)>> {
    let mut records = snapshot_records(image, "")?;
    records.retain(|record| record.state == SnapshotState::Live && record.purpose.is_known_to_orchestrator());
    if records.is_empty() {
        return Ok(Vec::new());
    }

    let opened = match image.open_without_watch() {
        // The image has been purged since its records were read.
        Err(_) if image.pool.header(&image.image_id, &[])?.is_none() => return Ok(Vec::new()),
        opened => opened?,
    };
    let rbd_snapshots = opened.snapshots()?;
    let mut described = Vec::new();
    for record in &records {
        if let Some(rbd) = rbd_snapshots.iter().find(|snapshot| record.describes(snapshot)) {
            // A tombstone and an imported backup can have the same name and the same snapshot keys, in one pool.
            let key = format!("{}.{}", record.id.key, record.id.volume.token.generation);
            described.push((key, describe(image, &opened, record, rbd)?));
        }
    }
    Ok(described)
}
