//! The changes of the record from a volume's delete until its purge, and those of an undelete.

use std::time::Duration;

use super::commit::{check, commit};
use super::states::Event;
use crate::error::Result;
use crate::fail_point;
use crate::id::ImageName;
use crate::store::VolumeImage;
use crate::store::locks::{LockedName, PurgeLock};
use crate::store::markers::deletion;
use crate::store::volume::record::{StoredState, end_of_retention};

/// Marks a volume as deleted. A node that reads the mark does not stage the volume.
pub fn mark_deleted(lock: &LockedName, image: &mut VolumeImage, retention: Duration) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    write_deleted_mark(image, retention)
}

/// Marks a volume as deleted after ceph-csi has moved its image to the trash. This needs no lock, because no node can
/// stage an image that is in the trash.
pub fn mark_deleted_by_ceph_csi(image: &mut VolumeImage) -> Result<()> {
    write_deleted_mark(image, Duration::ZERO)
}

fn write_deleted_mark(image: &mut VolumeImage, retention: Duration) -> Result<()> {
    let mut record = image.own_record()?.clone();
    record.state = StoredState::Deleted;
    record.retained_until = end_of_retention(retention);
    commit(image, Event::Delete, record)?;
    fail_point::named("delete.marked");
    Ok(())
}

/// Makes a deleted volume live again, because its delete has found a user or because it is being undeleted.
pub fn undelete(lock: &LockedName, image: &mut VolumeImage) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    let mut record = image.own_record()?.clone();
    record.state = StoredState::Live;
    record.retained_until = None;
    // The deletion marker must stay if the volume cannot come back.
    check(image, Event::Undelete, &record)?;
    deletion::erase(&record, &image.pool)?;
    deletion::erase_as_move_source(image)?;
    commit(image, Event::Undelete, record)
}

/// Records that the delete of a volume with snapshots can no longer be refused. It can be repeated.
pub fn keep_for_snapshots(lock: &LockedName, image: &mut VolumeImage) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    if image.state().is_retired() {
        return Ok(());
    }
    let mut record = image.own_record()?.clone();
    record.state = StoredState::Discarded;
    commit(image, Event::KeepForSnapshots, record)
}

/// Records the name that a deleted volume's image has just been given, or that an undelete is about to give it.
pub fn record_name(lock: &LockedName, image: &mut VolumeImage, name: &ImageName) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    let mut record = image.own_record()?.clone();
    record.image = name.to_string();
    commit(image, Event::Rename, record)
}

/// Makes a delete final. Call it before the volume loses a key or any data, because no undelete is possible afterwards.
pub fn end_retention(image: &mut VolumeImage) -> Result<()> {
    let mut record = image.own_record()?.clone();
    record.state = StoredState::Discarded;
    record.retained_until = None;
    commit(image, Event::EndRetention, record)
}

/// Records that the image has given up all data that no snapshot needs.
pub fn mark_trimmed(_lock: &PurgeLock, image: &mut VolumeImage) -> Result<()> {
    let mut record = image.own_record()?.clone();
    record.trimmed = true;
    commit(image, Event::Trim, record)
}
