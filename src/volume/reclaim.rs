//! ControllerReclaimSpace: frees the objects of an idle volume that hold only zeros.

use super::{Stored, Volumes};
use crate::ceph::{Image, Mirroring, windows};
use crate::config::Secrets;
use crate::error::Result;
use crate::legacy::VolumeRef;
use crate::progress::step;

/// The bytes in use, as `rbd du --exact` counts them.
pub struct Reclaimed {
    pub before: u64,
    pub after: u64,
}

impl Volumes {
    pub fn reclaim(&self, id: &VolumeRef, secrets: &Secrets) -> Result<Reclaimed> {
        let (_, stored) = self.backend.live_volume(id, None, secrets)?;
        let (before, image) = (stored.used_bytes()?, stored.peek()?);
        if image.mirroring()? == Mirroring::Secondary || !stored.users(&image)?.is_empty() {
            tracing::info!("{stored} is in use or is a secondary copy, so it is left as it is");
            return Ok(Reclaimed { before, after: before });
        }
        step(format_args!("freeing the zeros of {stored}"));
        Image::open(&stored.pool, &stored.image_id)?.sparsify(stored.header.object_size)?;
        Ok(Reclaimed { before, after: stored.used_bytes()? })
    }
}

impl Stored {
    pub fn used_bytes(&self) -> Result<u64> {
        let image = self.peek()?;
        step(format_args!("measuring {self}"));
        Ok(windows(0..self.header.size).map(|window| image.used_bytes(window, true)).sum::<Result<u64, _>>()?)
    }
}
