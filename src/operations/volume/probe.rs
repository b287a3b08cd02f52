//! What an image's own bytes say about how it is used.

use crate::error::Result;
use crate::host::filesystem::{Filesystem, Superblock};
use crate::host::luks;
use crate::store::{VolumeImage, read_start};

const LUKS_MAGIC: &[u8] = b"LUKS\xba\xbe";

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Holds {
    Nothing,
    Filesystem(Filesystem),
    /// A damaged header counts too.
    Luks,
    /// Data that only a raw block volume can serve.
    Other,
}

pub fn probe(image: &VolumeImage) -> Result<Holds> {
    let start = read_start(&image.peek()?, Superblock::PROBE_BYTES.max(luks::Header::PROBE_BYTES) as u64)?;
    Ok(match Superblock::parse(&start) {
        _ if start.starts_with(LUKS_MAGIC) => Holds::Luks,
        Some(superblock) => Holds::Filesystem(superblock.filesystem),
        None if start.iter().any(|&byte| byte != 0) || image.peek()?.has_data(true)? => Holds::Other,
        None => Holds::Nothing,
    })
}

/// Without the search for data, which takes long on a large and empty image.
pub fn is_luks(image: &VolumeImage) -> Result<bool> {
    Ok(read_start(&image.peek()?, LUKS_MAGIC.len() as u64)? == LUKS_MAGIC)
}
