//! Reads the start of an image to find out whether it holds a filesystem, a LUKS header, other data or nothing.

use crate::error::Result;
use crate::host::filesystem::{Filesystem, Superblock};
use crate::host::luks;
use crate::store::{VolumeImage, read_start};

const LUKS_MAGIC: &[u8] = b"LUKS\xba\xbe";

/// The kind of data that an image holds.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum ImageContent {
    Nothing,
    Filesystem(Filesystem),
    /// The image starts with a LUKS header, which may be damaged.
    Luks,
    /// Data that only a raw block volume can serve.
    Other,
}

pub fn probe(image: &VolumeImage) -> Result<ImageContent> {
    let start = read_start(
        &image.open_without_watch()?,
        Superblock::PROBE_BYTES.max(luks::LuksHeaderInfo::PROBE_BYTES) as u64,
    )?;
    if start.starts_with(LUKS_MAGIC) {
        return Ok(ImageContent::Luks);
    }
    if let Some(superblock) = Superblock::parse(&start) {
        return Ok(ImageContent::Filesystem(superblock.filesystem));
    }
    if start.iter().any(|&byte| byte != 0) || image.open_without_watch()?.has_data(true)? {
        return Ok(ImageContent::Other);
    }
    Ok(ImageContent::Nothing)
}

/// Returns true if the image starts with a LUKS header. Unlike [`probe`], this does not search the image for data,
/// which takes long if the image is large and empty.
pub fn is_luks(image: &VolumeImage) -> Result<bool> {
    Ok(read_start(&image.open_without_watch()?, LUKS_MAGIC.len() as u64)? == LUKS_MAGIC)
}
