//! An image's LUKS header, read through librbd.

use crate::ceph::Image;
use crate::error::Result;
use crate::host::luks::{Detached, Header};
use crate::kms::EncryptionType;
use crate::kms::{Encryption, HEADER_BYTES};

/// Less, if the image is shorter.
pub fn read_start(image: &Image, bytes: u64) -> Result<Vec<u8>> {
    let mut start = vec![0; bytes.min(image.size()?) as usize];
    if !start.is_empty() {
        image.read(0, &mut start)?;
    }
    Ok(start)
}

pub fn luks_header(image: &Image) -> Result<Option<Header>> {
    Header::parse(&read_start(image, Header::PROBE_BYTES as u64)?)
}

/// With its key slots. `None` if it has no key.
pub fn whole_luks_header(image: &Image) -> Result<Option<Detached>> {
    Detached::read(|bytes| read_start(image, bytes))
}

/// Until there is a header, the room that is kept for the tags tells.
pub fn has_integrity(image: &Image, encryption: &Encryption) -> Result<bool> {
    let header = if encryption.kind == EncryptionType::Fscrypt { None } else { luks_header(image)? };
    Ok(header.map_or(encryption.header_bytes > HEADER_BYTES, |header| header.has_integrity))
}
