//! Locks the name of a volume that a lookup has found, and reads the volume's image again under that lock.
//!
//! The lookup itself runs before the lock is taken, because finishing a move needs the same lock.

use super::finishing;
use super::read_only::own_id::volume::reread;
use crate::error::Result;
use crate::id::VolumeId;
use crate::session::Session;
use crate::store::VolumeImage;
use crate::store::locks::LockedName;

/// Finds the volume's image or its tombstone, and locks the volume's name. That one lock covers both names.
pub fn find_and_lock(session: &Session, id: &VolumeId) -> Result<Option<(LockedName, VolumeImage)>> {
    match finishing::find_image_by_id(session, id)? {
        Some(found) => lock_and_reread(&found, id),
        None => Ok(None),
    }
}

/// Locks the name of the image that `id` has led to. Returns `None` if the image has been deleted since the lookup.
pub fn lock_and_reread(found: &VolumeImage, id: &VolumeId) -> Result<Option<(LockedName, VolumeImage)>> {
    let lock = LockedName::take(&found.pool, &found.name)?;
    match reread(found, id)? {
        Some(image) => Ok(Some((lock, image))),
        None => Ok(None),
    }
}
