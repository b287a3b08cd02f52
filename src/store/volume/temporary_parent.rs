//! Marks an image as the temporary parent that ceph-csi made for a clone.
//!
//! The other evidence that the image is such a parent may disappear when the clone is deleted, and a retry of the
//! delete still needs to know.

use super::image::VolumeImage;
use super::side_key::{SideKey, SideValue, decode_image_id};
use crate::ceph::{ImageId, Mirroring};
use crate::error::Result;

struct TemporaryParentMarker;

impl SideValue for TemporaryParentMarker {
    const KEY: &'static str = "rbd-csi/temporary-parent";

    fn decode(bytes: &[u8]) -> serde_json::Result<(ImageId, Self)> {
        Ok((decode_image_id(bytes), Self))
    }

    fn encode(&self, image: &ImageId) -> Result<Vec<u8>> {
        Ok(image.as_str().into())
    }
}

pub fn has_marker(image: &VolumeImage) -> Result<bool> {
    Ok(SideKey::<TemporaryParentMarker>::read(image)?.value()?.is_some())
}

/// Writes the marker. An image with a record needs no marker, and a mirror's secondary copy cannot be given a marker.
pub fn mark(image: &VolumeImage) -> Result<()> {
    let mut key = SideKey::<TemporaryParentMarker>::read(image)?;
    if image.record.is_some()
        || key.value()?.is_some()
        || image.open_without_watch()?.mirroring()? == Mirroring::Secondary
    {
        return Ok(());
    }
    key.write(Some(&TemporaryParentMarker))
}
