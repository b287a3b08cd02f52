//! Takes a deleted image's name away: to its tombstone's, or to the trash.
//!
//! A rename comes first, and the record that names the tombstone second. In between, the record counts under either name.

use rustix::io::Errno;

use super::image::VolumeImage;
use crate::error::{Error, Result, bail};
use crate::fail_point;
use crate::id::ImageName;
use crate::progress::step;
use crate::store::lifecycle;
use crate::store::locks::LockedName;

pub fn entomb(lock: &LockedName, image: &mut VolumeImage) -> Result<()> {
    let tombstone = tombstone_name(image)?;
    if image.name == tombstone {
        return Ok(());
    }
    fail_point::named("delete.rename");
    step(format_args!("renaming {image} to its tombstone"));
    lock.clear_stale_name(&tombstone)?;
    // librbd takes the exclusive lock to rename an image that has a journal.
    image.pool.ensure_lock_can_be_taken(&image.image_id)?;
    match lock.rename_image(&image.name, &tombstone) {
        // Its record says enough. The rename is due again when the name is next needed.
        Err(cause) if matches!(cause.errno, Errno::DQUOT | Errno::NOSPC) => tracing::warn!("{cause}"),
        renamed => {
            renamed?;
            image.name = tombstone;
        }
    }
    finish_rename(lock, image)
}

pub fn tombstone_name(image: &VolumeImage) -> Result<ImageName> {
    Ok(image.name.original().tombstone(image.own_record()?.id.token.generation))
}

/// Does what is left once an image has the name of its tombstone.
pub fn finish_rename(lock: &LockedName, image: &mut VolumeImage) -> Result<()> {
    let record = image.own_record()?.clone();
    if record.image == image.name.as_str() {
        return Ok(());
    }
    lock.clear_stale_name(&image.name.original())?;
    lifecycle::note_name(image, &image.name.clone())
}

pub fn move_to_trash(lock: &LockedName, image: &VolumeImage, is_bare: bool) -> Result<()> {
    fail_point::named("delete.trash");
    step(format_args!("moving {image} to the trash"));
    if image.state().is_retired() {
        lock.clear_stale_name(&tombstone_name(image)?)?;
    }
    if !is_bare {
        image.pool.ensure_lock_can_be_taken(&image.image_id)?;
    }
    let (VolumeImage { name, image_id, .. }, keep) = (image, image.own_record()?.retention_left());
    let moved = if is_bare { lock.move_bare_to_trash(name, image_id, keep) } else { lock.move_to_trash(name, keep) };
    moved.map_err(|cause| match cause.errno {
        Errno::NOENT => {
            Error::from(cause).about("the pool may be full and have no trash yet; give it room for one object")
        }
        _ => cause.into(),
    })
}

/// Frees a name that cannot be opened.
pub fn clear_headless(lock: &LockedName, name: &ImageName) -> Result<()> {
    let pool = lock.pool();
    step(format_args!("removing image {pool}/{name}"));
    let removed = lock.remove_image(name);
    // Its result does not tell whether the name is free. The directory does.
    if pool.image_id(name)?.is_some() {
        removed?;
        bail!(Unavailable, "image {pool}/{name} is still there after its removal");
    }
    Ok(())
}
