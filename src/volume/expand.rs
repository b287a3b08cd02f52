//! ControllerExpandVolume. It works by image ID and can only grow, so it needs no lock.

use rustix::io::Errno;

use super::Stored;
use super::Volumes;
use super::capacity::CapacityRange;
use crate::ceph::Image;
use crate::config::Secrets;
use crate::crypt::{Encryption, HEADER_BYTES};
use crate::error::{Error, Result, bail, ensure};
use crate::legacy::VolumeRef;
use crate::progress::step;

impl Volumes {
    /// Returns the size that the volume has afterwards.
    pub fn expand(&self, id: &VolumeRef, range: CapacityRange, secrets: &Secrets) -> Result<u64> {
        let (_, mut stored) = self.backend.live_volume(id, None, secrets)?;
        // ceph-csi took the header out of the volume's size, and growth makes up for that.
        if let Some(encryption) = stored.encryption().filter(|_| stored.capacity() < range.required()) {
            stored.set_encryption(Encryption {
                header_bytes: encryption.header_bytes.max(HEADER_BYTES),
                ..encryption.clone()
            })?;
        }
        stored.header.size = grow(&stored, range)?;
        // Also when the size was right already: an earlier try may have ended in between.
        if let Some(limits) =
            stored.record.as_ref().map(|record| record.limits.clone()).filter(|limits| !limits.is_empty())
        {
            stored.set_limits(limits).map_err(Error::unsettled)?;
        }
        Ok(stored.capacity())
    }
}

/// Returns the image's size.
fn grow(stored: &Stored, range: CapacityRange) -> Result<u64> {
    let present = stored.capacity();
    if present >= range.required() {
        ensure!(
            range.admits(present),
            OutOfRange,
            "the volume has {present} bytes, more than limit_bytes, and cannot shrink"
        );
        return Ok(stored.header.size);
    }

    let size = range.choose(present, Some(stored.header.object_size))? + (stored.header.size - present);
    step(format_args!("growing {stored}"));
    let image = Image::open(&stored.pool, &stored.image_id)?;
    match image.grow(size) {
        Ok(()) => Ok(size),
        // Somebody else has grown it further.
        Err(cause) if cause.errno == Errno::INVAL && image.size()? >= size => Ok(image.size()?),
        Err(cause) if cause.errno == Errno::ROFS => bail!(
            Precondition,
            "{stored} cannot be changed: it is mapped with the option `exclusive`, or is a mirror's secondary copy"
        ),
        Err(cause) => Err(cause.into()),
    }
}
