//! Reads the images of a pool, many headers at a time.

use rustix::io::Errno;

use super::image::VolumeImage;
use crate::ceph::{CephError, Pool};
use crate::error::{Error, Kind, Result};
use crate::id::ImageName;
use crate::progress::step;

/// How many headers are asked for at once.
const BATCH: usize = 64;

/// What a scan could not read. With any, what it has given is not the whole pool.
#[derive(Default)]
#[must_use]
pub struct Skipped {
    /// Images that are damaged, or of a later release.
    pub images: Vec<(ImageName, Error)>,
    /// Names that no volume can have.
    pub foreign_names: Vec<String>,
    /// Why the pool cannot be listed: it is closed to this user, or is not for images.
    pub pool: Option<CephError>,
}

impl Skipped {
    /// For a caller that can do with a part. Most users are shut out of some pool, so that is no warning.
    pub fn log(self) {
        self.images.iter().for_each(|(_, error)| tracing::warn!("left out: {error}"));
        self.foreign_names.iter().for_each(|name| tracing::debug!("left out: image {name:?}"));
        self.pool.iter().for_each(|cause| tracing::debug!("left out: {cause}"));
    }
}

/// The first image that `is_wanted` accepts. The images that cannot be read are logged and left out.
pub fn find_in_pool(pool: &Pool, is_wanted: impl Fn(&VolumeImage) -> Result<bool>) -> Result<Option<VolumeImage>> {
    let (found, skipped) = search_pool(pool, is_wanted)?;
    skipped.log();
    Ok(found)
}

/// Does the same for a caller that must know which images could not be read.
pub fn search_pool(
    pool: &Pool,
    is_wanted: impl Fn(&VolumeImage) -> Result<bool>,
) -> Result<(Option<VolumeImage>, Skipped)> {
    let mut found = None;
    let skipped = scan_pool(pool, "", |image| {
        if is_wanted(image)? {
            found = Some(image.clone());
        }
        Ok(found.is_none())
    })?;
    Ok((found, skipped))
}

/// Gives `visit` the images by name, from about `start` on, for as long as it asks for more.
pub fn scan_pool(pool: &Pool, start: &str, mut visit: impl FnMut(&VolumeImage) -> Result<bool>) -> Result<Skipped> {
    let mut skipped = Skipped::default();
    step(format_args!("listing pool {pool} of cluster \"{}\"", pool.cluster().id()));
    // The directory is read after a name, and the image at `start` may have more to give.
    let mut after = start.char_indices().last().map_or("", |(index, _)| &start[..index]).to_owned();
    loop {
        let images = match pool.images_after(&after) {
            Err(cause) if matches!(cause.errno, Errno::PERM | Errno::ACCESS | Errno::OPNOTSUPP) => {
                return Ok(Skipped { pool: Some(cause), ..skipped });
            }
            images => images?,
        };
        let Some((last, _)) = images.last() else { return Ok(skipped) };
        after.clone_from(last);
        let mut named = Vec::new();
        for (name, id) in images {
            match ImageName::new(&name) {
                Ok(name) => named.push((name, id)),
                Err(_) => skipped.foreign_names.push(name),
            }
        }
        let images = named.chunks(BATCH).flat_map(|batch| VolumeImage::read_listed(pool, batch));
        for ((name, _), image) in named.iter().zip(images) {
            match image.and_then(|image| image.as_ref().map_or(Ok(true), &mut visit)) {
                Ok(true) => {}
                Ok(false) => return Ok(skipped),
                Err(error) if error.kind() == Kind::Precondition => skipped.images.push((name.clone(), error)),
                Err(error) => return Err(error),
            }
        }
    }
}
