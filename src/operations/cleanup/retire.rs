//! The last steps of a delete, which DeleteVolume and the background jobs share. Each step can be repeated.
//!
//! 1. Write the deletion marker, and forget the nodes that the volume was published to.
//! 2. If the image has snapshots, mark it as discarded and rename it to its tombstone.
//! 3. If the image has no snapshots, remove its keys and move it to the trash.

use super::CleanupRequest;
use super::keys::remove_keys;
use crate::ceph::Features;
use crate::error::Result;
use crate::operations::Controller;
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::markers::deletion;
use crate::store::markers::key::MarkerKey;
use crate::store::volume::removal;
use crate::store::{PoolLocation, SnapshotInventory, VolumeImage, lifecycle, unpublish_all};

/// Moves a deleted image to the trash or to its tombstone, and asks for its space to be freed after the reply.
pub fn retire_image(
    controller: &Controller,
    session: &Session,
    lock: &LockedName,
    image: &mut VolumeImage,
    inventory: &SnapshotInventory,
    is_bare: bool,
) -> Result<()> {
    deletion::mark(image)?;
    unpublish_all(image)?;
    if !inventory.is_empty() {
        lifecycle::keep_for_snapshots(lock, image)?;
    }
    removal::finish_rename(lock, image)?;
    if inventory.remove_unneeded(lock, image)? {
        removal::rename_to_tombstone(lock, image)?;
        controller.cleanup.request(session, &image.pool, CleanupRequest::CleanTombstone(image.name.clone()));
        return request_cleanup_of_unfinished_move(controller, session, image);
    }
    remove_keys(controller, session, image)?;
    // The purge may come before the cleanup of the move's target, which then needs proof that this image was not lost.
    if image.state().is_retired() && PoolLocation::of_pending_move(image).is_some() {
        deletion::mark_as(image, &MarkerKey::of_move_source(&image.image_id))?;
    }
    // An image with a lock owner is moved by librbd, which breaks the lock of a dead client and so fences that client.
    let has_owner =
        image.header.features.contains(Features::EXCLUSIVE_LOCK) && image.pool.lock_owner(&image.image_id)?.is_some();
    removal::move_to_trash(lock, image, is_bare && !has_owner)?;
    controller.cleanup.request(session, &image.pool, CleanupRequest::Purge(image.image_id.clone()));
    request_cleanup_of_unfinished_move(controller, session, image)
}

fn request_cleanup_of_unfinished_move(controller: &Controller, session: &Session, image: &VolumeImage) -> Result<()> {
    if let Some(location) = PoolLocation::of_pending_move(image) {
        let target = image.name.migration_target(image.own_record()?.id.token.generation);
        controller.cleanup.request(session, &image.pool, CleanupRequest::CleanMoveTarget(location, target));
    }
    Ok(())
}
