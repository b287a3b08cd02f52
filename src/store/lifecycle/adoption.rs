//! The changes of the record when an image comes from ceph-csi or from an administrator, or goes back to them.

use super::commit::{commit, commit_as_original, commit_with, remove_record, try_commit_with};
use super::states::Event;
use crate::ceph::MetadataChanges;
use crate::error::Result;
use crate::id::VolumeId;
use crate::store::locks::LockedName;
use crate::store::volume::record::{Record, StoredState};
use crate::store::{CasResult, VolumeImage};

/// Gives a volume of ceph-csi's its first record, unless another process has been faster.
pub fn adopt_volume(image: &mut VolumeImage, record: Record) -> Result<CasResult> {
    try_commit_with(image, Event::Adopt, record, MetadataChanges::new())
}

/// Gives an image of ceph-csi's that is no volume its first record, unless another process has been faster. `snapshot`
/// has the record of the snapshot that the image holds. Without a snapshot record, the image is to be removed.
pub fn adopt_snapshot_image(
    image: &mut VolumeImage,
    mut record: Record,
    snapshot: MetadataChanges,
) -> Result<CasResult> {
    record.state = StoredState::Discarded;
    try_commit_with(image, Event::Adopt, record, snapshot)
}

/// Gives an adopted volume an ID that leads to this site, after a failover.
pub fn reissue_id(image: &mut VolumeImage, id: VolumeId) -> Result<()> {
    let mut record = image.own_record()?.clone();
    record.id = id;
    commit(image, Event::ReissueId, record)
}

/// Makes an administrator's image a volume, or completes the record of an image that was imported before.
pub fn import(lock: &LockedName, image: &mut VolumeImage, record: Record, others: MetadataChanges) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    commit_with(image, Event::Import, record, others)
}

/// Makes a migrated, renamed or restored image the original of the volume that its record names.
/// The caller must know that no other image is the original.
pub fn import_as_original(
    lock: &LockedName,
    image: &mut VolumeImage,
    record: Record,
    others: MetadataChanges,
) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    commit_as_original(image, Event::Import, record, others)
}

/// Makes an imported volume a plain image again.
pub fn undo_import(lock: &LockedName, image: &mut VolumeImage) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    remove_record(image, Event::UndoImport)
}

/// Writes the record of a volume that is being handed back to ceph-csi.
pub fn hand_back_volume(
    lock: &LockedName,
    image: &mut VolumeImage,
    record: Record,
    others: MetadataChanges,
) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    commit_with(image, Event::HandBack, record, others)
}

/// Writes the first record of an image that holds one snapshot for ceph-csi.
pub fn hand_back_snapshot(
    lock: &LockedName,
    image: &mut VolumeImage,
    mut record: Record,
    others: MetadataChanges,
) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    record.state = StoredState::Discarded;
    commit_with(image, Event::HandBack, record, others)
}
