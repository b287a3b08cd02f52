//! ControllerExpandVolume. One step, by image ID, that can only grow: it needs no lock.

use rustix::io::Errno;

use super::Volumes;
use super::capacity::CapacityRange;
use crate::ceph::Image;
use crate::config::Secrets;
use crate::error::{Result, bail, ensure};
use crate::id::VolumeId;
use crate::progress::step;

impl Volumes {
    /// Returns the size that the volume has afterwards.
    pub fn expand(&self, id: &VolumeId, range: CapacityRange, secrets: &Secrets) -> Result<u64> {
        let stored = self.backend.connect(&id.cluster, secrets)?.live_volume(id)?;
        let present = stored.header.size;
        if present >= range.required() {
            ensure!(
                range.admits(present),
                OutOfRange,
                "the volume has {present} bytes, more than limit_bytes, and cannot shrink"
            );
            return Ok(present);
        }
        let size = range.choose(present, Some(stored.header.object_size))?;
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
}
