//! ControllerReclaimSpace: frees the objects of an idle volume that hold only zeros.

use super::Controller;
use crate::ceph::{Image, Mirroring};
use crate::config::Secrets;
use crate::error::{Result, error};
use crate::id::VolumeRef;
use crate::progress::step;
use crate::resolve;
use crate::store::{Reclaimed, VolumeImage, lock_upkeep, note_flattener, used_bytes, users_of};

pub fn sparsify_volume(controller: &Controller, id: &VolumeRef, secrets: &Secrets) -> Result<Reclaimed> {
    let (_, image) = resolve::require_or_adopt(&controller.backend, id, None, secrets)?;
    let (before, opened) = (used_bytes(&image)?, image.peek()?);
    if opened.mirroring()? == Mirroring::Secondary || !users_of(&image, &opened)?.is_empty() {
        tracing::info!("{image} is in use or is a secondary copy, so it is left as it is");
        return Ok(Reclaimed { before, after: before });
    }
    let _turn = lock_upkeep(&image.pool, &image.image_id)?;
    // So that no node takes this for a writer, and a purge knows whom to fence.
    note_flattener(&image, Some(image.pool.cluster().client_id()))?;
    let freed = sparsify(&image);
    freed.and(note_flattener(&image, None))?;
    Ok(Reclaimed { before, after: used_bytes(&image)? })
}

fn sparsify(image: &VolumeImage) -> Result<()> {
    image.reread()?.ok_or_else(|| error!(Busy, "{image} has just been removed"))?.ensure_not_deleted()?;
    step(format_args!("freeing the zeros of {image}"));
    Ok(Image::open(&image.pool, &image.image_id)?.sparsify(image.header.object_size)?)
}
