//! Writes metadata so that an image's journal carries it to other sites.
//!
//! A journal has only what librbd has written, and librbd cannot compare. So writers take turns, and each in its turn:
//!
//! 1. Compares the guarding key.
//! 2. Writes the other keys.
//! 3. Writes the guarding key, so that a retry does again what was cut short.
//!
//! librbd writes the journal before the header, so no kill leaves a change on this site alone.

use rustix::io::Errno;

use super::image::{Swap, VolumeImage};
use crate::ceph::{Features, Image, MetadataChanges};
use crate::error::{Result, error};
use crate::progress::step;
use crate::store::locks::RecordsLock;

fn is_site_local(key: &str) -> bool {
    key.starts_with(".rbd")
}

pub fn is_needed(image: &VolumeImage, changes: &MetadataChanges) -> bool {
    image.header.features.contains(Features::JOURNALING) && !changes.keys().all(|key| is_site_local(key))
}

/// Keeps out other writers of the image's metadata. An image without a journal needs no lock.
pub fn lock_records(image: &VolumeImage) -> Result<Option<RecordsLock>> {
    if !image.header.features.contains(Features::JOURNALING) {
        return Ok(None);
    }
    Ok(Some(RecordsLock::take(&image.pool, &image.image_id)?))
}

pub fn swap(image: &VolumeImage, guard: (&str, &[u8]), changes: &MetadataChanges) -> Result<Swap> {
    let _records_lock = lock_records(image)?;
    if !image.pool.is_mirrored(&image.image_id)? {
        return image.swap_in_header(guard, changes);
    }
    if image.metadata(guard.0)? != guard.1 {
        return Ok(Swap::Outdated);
    }
    let (last, others): (Vec<_>, Vec<_>) = changes.iter().partition(|(key, _)| *key == guard.0);
    let (local, others): (Vec<_>, Vec<_>) = others.into_iter().partition(|(key, _)| is_site_local(key));
    let local: MetadataChanges = local.into_iter().map(|(key, value)| (key.clone(), value.clone())).collect();
    if !local.is_empty() && image.swap_in_header(guard, &local)? == Swap::Outdated {
        return Ok(Swap::Outdated);
    }
    write(image, others.into_iter().chain(last).map(|(key, value)| (key, value.as_deref()))).map(|()| Swap::Applied)
}

pub fn write<'a>(image: &VolumeImage, mut changes: impl Iterator<Item = (&'a String, Option<&'a [u8]>)>) -> Result<()> {
    step(format_args!("writing the records of {image} to its journal"));
    let opened = Image::open(&image.pool, &image.image_id)?;
    image.ensure_not_secondary(&opened)?;
    changes.try_for_each(|(key, value)| opened.write_metadata(key, value)).map_err(|cause| match cause.errno {
        Errno::ROFS => error!(Busy, "{cause}; it is being demoted, or its user keeps the exclusive lock"),
        _ => cause.into(),
    })
}
