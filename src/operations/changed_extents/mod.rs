//! Finds the extents in which two states of a volume may differ. Only this module chooses how they are found.
//!
//! An answer may include extents that have not changed, but it never misses a change. These are the methods:
//!
//! | Method | Cost | Used when |
//! |---|---|---|
//! | Exact diff | One request for each object in use | Changed-block tracking compares two snapshots of one image, or an image with fast-diff may have been rolled back. |
//! | Fast-diff with the rollback check | Grows with the changes | A move has taken the base snapshot itself, and so knows which snapshots the image could be rolled back to. |
//! | Object versions | One request for each possible object | A move or a revert has no object map, or no snapshot that can start a diff. |
//! | All data | Depends on the reader | The two states have no common history. |
//!
//! A revert calls [`since_snapshot`], a move uses a [`ChangeTracker`], and changed-block tracking uses a
//! [`SnapshotDiff`].

mod history;
mod snapshot_diff;
mod tracker;

pub use snapshot_diff::SnapshotDiff;
pub use tracker::{Baseline, ChangeTracker, is_move_snapshot};

use crate::ceph::{Extent, Image, ImageHeader, ObjectVersions, RbdSnapshot, RollbackTargets, merged};
use crate::error::Result;
use crate::store::{SnapshotReader, VolumeImage};

/// Returns where the opened image, or the snapshot that it is set to, may hold data. An ancestor's data counts too.
pub fn data_extents(header: &ImageHeader, opened: &Image) -> Result<Vec<Extent>> {
    if header.parent_pool.is_none() {
        return Ok(opened.own_objects()?);
    }
    let mut extents = Vec::new();
    for window in opened.data_windows(0, true)? {
        extents.extend(opened.allocated(window)?);
    }
    Ok(merged(extents))
}

/// Returns where an idle image may differ from `snapshot`. `holder` is the image that has the snapshot.
pub fn since_snapshot(image: &VolumeImage, holder: &VolumeImage, snapshot: &RbdSnapshot) -> Result<Vec<Extent>> {
    let header = &image.header;
    let opened = image.open_without_watch()?;
    let is_own_snapshot = holder.image_id == image.image_id && holder.pool.number() == image.pool.number();
    if !is_own_snapshot {
        let mut extents = data_extents(header, &opened)?;
        extents.extend(data_extents(&holder.header, &SnapshotReader::open(holder, snapshot)?.opened)?);
        return Ok(extents);
    }
    if header.has_fast_diff && snapshot.can_start_a_diff() {
        return by_diff(&opened, header, snapshot, None);
    }
    let then = image.pool.object_versions(header, Some(snapshot.number), snapshot.size)?;
    let now = image.pool.object_versions(header, None, header.size)?;
    Ok(by_versions(header, &then, &now))
}

/// Returns the objects that have changed since `base`. The object maps alone can hide a rollback, so the diff is exact
/// unless `rollback_targets` holds every snapshot that the image could have been rolled back to.
fn by_diff(
    opened: &Image,
    header: &ImageHeader,
    base: &RbdSnapshot,
    rollback_targets: Option<&RollbackTargets>,
) -> Result<Vec<Extent>> {
    match rollback_targets {
        Some(targets) => Ok(targets.changed_objects(opened, header, base)?),
        None => Ok(opened.changed_objects(base)?),
    }
}

/// Returns the objects that were written, created or removed between two readings of their versions.
fn by_versions(header: &ImageHeader, then: &ObjectVersions, now: &ObjectVersions) -> Vec<Extent> {
    header.extents_of(then.differing_from(now).chain(now.differing_from(then)))
}
