//! GetSnapshot and ListSnapshots. A snapshot exists while it has both a live record and an RBD snapshot.

use super::Snapshot;
use super::record::{Phase, SnapshotRecord};
use crate::ceph::{Image, RbdSnapshot};
use crate::config::Secrets;
use crate::crypt::Encryption;
use crate::error::{Result, ensure, error};
use crate::id::SnapshotId;
use crate::legacy::{Reference, SnapshotRef, VolumeRef};
use crate::volume::{Page, PageRequest, Session, Stored, Volumes, capacity_of};

pub struct Found {
    pub holder: Stored,
    pub record: SnapshotRecord,
    pub rbd: RbdSnapshot,
    /// The holder, as it was when the snapshot was found.
    pub image: Image,
}

impl Found {
    pub(super) fn of(holder: Stored, record: SnapshotRecord) -> Result<Option<Self>> {
        if record.state != Phase::Live {
            return Ok(None);
        }
        let image = holder.peek()?;
        let rbd = image.snapshots()?.into_iter().find(|snapshot| record.describes(snapshot));
        Ok(rbd.map(|rbd| Self { holder, record, rbd, image }))
    }

    /// `image` would go on looking for data in a parent that may be gone.
    pub fn ensure_not_flattened(&self) -> Result<()> {
        let Stored { pool, image_id, header, .. } = &self.holder;
        if header.parent_pool.is_some() {
            // The queue first: a flatten lets go of the parent before it clears the link, and leaves the queue last.
            let is_queued = self.holder.is_queued_for_flatten()?;
            let has_parent = pool.header(image_id, &[])?.is_some_and(|now| now.parent_pool.is_some());
            ensure!(has_parent && !is_queued, Busy, "{} is being flattened; retry", self.holder);
        }
        Ok(())
    }

    pub fn encryption(&self) -> Option<Encryption> {
        self.record.encryption_on(&self.holder)
    }

    pub fn describe(&self) -> Result<Snapshot> {
        describe(&self.holder, &self.image, &self.record, &self.rbd)
    }
}

fn describe(holder: &Stored, image: &Image, record: &SnapshotRecord, rbd: &RbdSnapshot) -> Result<Snapshot> {
    let source = record.source.as_ref().or(holder.own_record()?.handle.as_ref());
    Ok(Snapshot {
        id: Reference::as_issued(record.id.clone(), record.handle.as_ref()),
        source: Reference::as_issued(record.id.volume.clone(), source),
        size: capacity_of(rbd.size, record.encryption_on(holder).as_ref()),
        time: image.snapshot_time(rbd)?,
        group: record.group.clone(),
    })
}

impl Session {
    pub fn snapshot(&self, id: &SnapshotId) -> Result<Option<Found>> {
        let Some(holder) = self.holder(&id.volume)? else { return Ok(None) };
        holder.snapshot_record(&id.key)?.map_or(Ok(None), |record| Found::of(holder, record))
    }

    pub fn existing_snapshot(&self, id: &SnapshotId) -> Result<Found> {
        self.snapshot(id)?.ok_or_else(|| error!(NotFound, "snapshot {id} does not exist"))
    }
}

impl Volumes {
    pub fn snapshot(&self, id: &SnapshotRef, secrets: &Secrets) -> Result<Option<Snapshot>> {
        let Some(id) = &self.backend.snapshot_id(id, secrets)? else { return Ok(None) };
        self.backend.connect(&id.volume.cluster, secrets)?.snapshot(id)?.as_ref().map(Found::describe).transpose()
    }

    pub fn list_snapshots(
        &self,
        of: Option<&VolumeRef>,
        request: &PageRequest,
        secrets: &Secrets,
    ) -> Result<Page<Snapshot>> {
        let Some(volume) = of else { return self.page(request, secrets, |_, holder| all_of(holder)) };
        let mut pager = request.pager();
        if let Some(volume) = &self.backend.volume_id(volume, secrets)?
            && let Some(holder) = self.backend.connect(&volume.cluster, secrets)?.holder(volume)?
        {
            pager.add(&holder, all_of(&holder)?);
        }
        pager.finish()
    }
}

fn all_of(holder: &Stored) -> Result<Vec<(String, Snapshot)>> {
    let mut records = holder.snapshot_records("")?;
    records.retain(|record| record.state == Phase::Live);
    if records.is_empty() {
        return Ok(Vec::new());
    }
    let image = match holder.peek() {
        // It has been purged since its records were read.
        Err(_) if holder.pool.header(&holder.image_id, &[])?.is_none() => return Ok(Vec::new()),
        opened => opened?,
    };
    let snapshots = image.snapshots()?;
    let pairs = records
        .iter()
        .filter_map(|record| Some((record, snapshots.iter().find(|snapshot| record.describes(snapshot))?)));
    pairs.map(|(record, rbd)| Ok((record.id.key.to_string(), describe(holder, &image, record, rbd)?))).collect()
}
