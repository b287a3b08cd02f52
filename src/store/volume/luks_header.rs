//! An image's LUKS header, read through librbd.

use crate::ceph::Image;
use crate::error::Result;
use crate::host::luks::{DetachedHeader, LuksHeaderInfo};
use crate::kms::{Encryption, EncryptionType, HEADER_BYTES};

/// Reads the first `bytes` bytes of the image, or the whole image if it is shorter.
pub fn read_start(image: &Image, bytes: u64) -> Result<Vec<u8>> {
    let mut start = vec![0; bytes.min(image.size()?) as usize];
    if !start.is_empty() {
        image.read(0, &mut start)?;
    }
    Ok(start)
}

pub fn luks_header(image: &Image) -> Result<Option<LuksHeaderInfo>> {
    LuksHeaderInfo::parse(&read_start(image, LuksHeaderInfo::PROBE_BYTES as u64)?)
}

/// Reads the LUKS header with its key slots. Returns `None` if the image has no header with a key.
pub fn whole_luks_header(image: &Image) -> Result<Option<DetachedHeader>> {
    DetachedHeader::read(|bytes| read_start(image, bytes))
}

/// Whether the volume uses dm-integrity. Until the LUKS header has been written, the answer comes from the room that is
/// reserved for integrity tags.
pub fn has_integrity(image: &Image, encryption: &Encryption) -> Result<bool> {
    if encryption.kind != EncryptionType::Fscrypt
        && let Some(header) = luks_header(image)?
    {
        return Ok(header.has_integrity);
    }
    Ok(encryption.header_bytes > HEADER_BYTES)
}
