//! Marks an image that has no record while its first mkfs runs.

use super::image::VolumeImage;
use crate::ceph::MetadataChanges;
use crate::error::Result;

/// The value is RBD's ID of the image, so the marker says nothing on a copy of the image.
pub const KEY: &str = "rbd-csi/formatting";

pub fn has_marker(image: &VolumeImage) -> bool {
    image.header.metadata.get(KEY).is_some_and(|value| value == image.image_id.as_str().as_bytes())
}

pub fn set_marker(image: &mut VolumeImage, is_formatting: bool) -> Result<()> {
    if has_marker(image) == is_formatting {
        return Ok(());
    }
    let value = if is_formatting { Some(image.image_id.as_str().into()) } else { None };
    let outcome = image.try_swap_key(KEY, value, MetadataChanges::new())?;
    image.ensure_applied(outcome)
}
