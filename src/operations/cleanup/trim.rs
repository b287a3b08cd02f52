//! Frees the data that a deleted image holds beyond its snapshots. Under the purge lock, in this order:
//!
//! 1. End the retention in the record, so that the volume can no longer be undeleted.
//! 2. Discard the image's own objects. Snapshots keep their data, also those that RBD keeps only for clones.
//! 3. Mark the record as trimmed. Until then, any controller starts again at step 1.
//!
//! A process that takes the lock from a paused process fences the paused process, so no late discard reaches the image.

use crate::ceph::Image;
use crate::error::Result;
use crate::fail_point;
use crate::store::locks::PurgeLock;
use crate::store::{VolumeImage, lifecycle};

/// librbd discards no more than 2 GiB at once.
const DISCARD_BYTES: u64 = 1 << 30;

/// Trims a tombstone whose retention has ended. The caller must have checked that the image is not a backup.
pub fn trim_tombstone(found: &VolumeImage) -> Result<()> {
    let lock = PurgeLock::try_take(&found.pool, &found.image_id)?;
    let Some(tombstone) = found.reread()? else { return Ok(()) };
    if !tombstone.state().is_retired() {
        return Ok(());
    }
    trim(&lock, tombstone)
}

/// Trims an image in the trash. The caller must have checked that only the image's clones keep it from being purged.
pub fn trim_parent(found: &VolumeImage) -> Result<()> {
    let VolumeImage { pool, name, image_id, .. } = found;
    // The purge job returns to a parent for as long as the parent has clones, so this check must not take a lock.
    if found.own_record()?.trimmed {
        return Ok(());
    }
    let lock = PurgeLock::try_take(pool, image_id)?;
    let Some(parent) = VolumeImage::read(pool, name, image_id.clone())? else { return Ok(()) };
    if !parent.state().allows_purge() {
        return Ok(());
    }
    // An undelete may have taken the image out of the trash, or its move to the trash may be unfinished.
    if !pool.has_trash_entry(image_id)? || pool.image_name(image_id)?.is_some() {
        return Ok(());
    }
    // RBD refuses to purge an image that a client has open. A discard has no such guard.
    if pool.has_watchers(image_id)? {
        return Ok(());
    }
    // A mirror would repeat the discards at the other site.
    if pool.is_mirrored(image_id)? {
        return Ok(());
    }
    trim(&lock, parent)
}

fn trim(lock: &PurgeLock, mut image: VolumeImage) -> Result<()> {
    if !image.own_record()?.retention_left().is_zero() {
        return Ok(());
    }
    lifecycle::end_retention(&mut image)?;
    // Shrinking the image instead would copy up the parent of a clone.
    let extents = image.open_without_watch()?.own_objects()?;
    if !extents.is_empty() {
        fail_point::named("trim.discard");
        let opened = Image::open(&image.pool, &image.image_id)?;
        for extent in extents {
            for start in extent.clone().step_by(DISCARD_BYTES as usize) {
                opened.discard(start..extent.end.min(start + DISCARD_BYTES))?;
            }
        }
        opened.flush()?;
    }
    tracing::info!("freed the data of {image} that no snapshot or clone needs");
    lifecycle::mark_trimmed(lock, &mut image)
}
