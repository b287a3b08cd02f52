//! The last steps of a delete, which a call and the background share. Each can be repeated.
//!
//! 1. Write the deletion marker, and forget the nodes that the volume was published to.
//! 2. With snapshots, mark it as discarded and rename it to its tombstone.
//! 3. Without, remove its keys, and move it to the trash.

use super::Upkeep;
use crate::ceph::{Features, LockedName};
use crate::error::Result;
use crate::session::Session;
use crate::store::markers::deletion;
use crate::store::volume::removal;
use crate::store::{Inventory, State, VolumeImage, unpublish_all};

/// Takes a deleted image to the trash or to its tombstone, and has the rest done after the reply.
pub fn retire_image(
    upkeep: &Upkeep,
    session: &Session,
    lock: &LockedName,
    image: &mut VolumeImage,
    inventory: &Inventory,
    is_bare: bool,
) -> Result<()> {
    deletion::mark(image)?;
    unpublish_all(image)?;
    if !inventory.is_empty() {
        image.set_state(State::Discarded)?;
    }
    removal::finish_rename(lock, image)?;
    if inventory.tidy(image)? {
        removal::entomb(lock, image)?;
        upkeep.tend(session, image);
        return Ok(());
    }
    upkeep.remove_keys(session, image)?;
    // librbd's move breaks the lock of a dead client, and so shuts it out.
    let has_owner =
        image.header.features.contains(Features::EXCLUSIVE_LOCK) && image.pool.lock_owner(&image.image_id)?.is_some();
    removal::move_to_trash(lock, image, is_bare && !has_owner)?;
    upkeep.purge(session, &image.pool, &image.image_id);
    Ok(())
}
