//! Describes snapshots. A snapshot exists while it has both a live record and an RBD snapshot.

use std::time::SystemTime;

use super::record::{Phase, SnapshotRecord, snapshot_records};
use crate::ceph::{Image, RbdSnapshot};
use crate::error::Result;
use crate::id::{Reference, SnapshotRef, VolumeRef};
use crate::kms::Encryption;
use crate::store::volume::image::{VolumeImage, capacity_of};

/// A snapshot as the orchestrator sees it.
pub struct Snapshot {
    pub id: SnapshotRef,
    pub source: VolumeRef,
    pub size: u64,
    pub time: SystemTime,
}

pub struct FoundSnapshot {
    pub holder: VolumeImage,
    pub record: SnapshotRecord,
    pub rbd: RbdSnapshot,
    /// The holder, as it was when the snapshot was found.
    pub opened: Image,
}

impl FoundSnapshot {
    pub fn of(holder: VolumeImage, record: SnapshotRecord) -> Result<Option<Self>> {
        if record.state != Phase::Live {
            return Ok(None);
        }
        let opened = holder.peek()?;
        let rbd = opened.snapshots()?.into_iter().find(|snapshot| record.describes(snapshot));
        Ok(rbd.map(|rbd| Self { holder, record, rbd, opened }))
    }

    pub fn encryption(&self) -> Option<Encryption> {
        self.record.encryption_on(&self.holder)
    }

    pub fn describe(&self) -> Result<Snapshot> {
        describe(&self.holder, &self.opened, &self.record, &self.rbd)
    }
}

fn describe(holder: &VolumeImage, opened: &Image, record: &SnapshotRecord, rbd: &RbdSnapshot) -> Result<Snapshot> {
    let source = record.source.as_ref().or(holder.own_record()?.handle.as_ref());
    Ok(Snapshot {
        id: Reference::as_issued(record.id.clone(), record.handle.as_ref()),
        source: Reference::as_issued(record.id.volume.clone(), source),
        size: capacity_of(rbd.size, record.encryption_on(holder).as_ref()),
        time: record.time(opened, rbd)?,
    })
}

pub fn all_of(holder: &VolumeImage) -> Result<Vec<(String, Snapshot)>> {
    let mut records = snapshot_records(holder, "")?;
    records.retain(|record| record.state == Phase::Live && record.purpose.is_known_to_orchestrator());
    if records.is_empty() {
        return Ok(Vec::new());
    }
    let opened = match holder.peek() {
        // It has been purged since its records were read.
        Err(_) if holder.pool.header(&holder.image_id, &[])?.is_none() => return Ok(Vec::new()),
        opened => opened?,
    };
    let snapshots = opened.snapshots()?;
    let pairs = records
        .iter()
        .filter_map(|record| Some((record, snapshots.iter().find(|snapshot| record.describes(snapshot))?)));
    pairs.map(|(record, rbd)| Ok((record.id.key.to_string(), describe(holder, &opened, record, rbd)?))).collect()
}
