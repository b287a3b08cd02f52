//! Marks an image that has no record while its first mkfs runs.

use super::image::VolumeImage;
use super::side_key::{SideKey, SideValue, decode_image_id};
use crate::ceph::ImageId;
use crate::error::Result;

pub const KEY: &str = "rbd-csi/formatting";

struct FormattingMarker;

impl SideValue for FormattingMarker {
    const KEY: &'static str = KEY;

    fn decode(bytes: &[u8]) -> serde_json::Result<(ImageId, Self)> {
        Ok((decode_image_id(bytes), Self))
    }

    fn encode(&self, image: &ImageId) -> Result<Vec<u8>> {
        Ok(image.as_str().into())
    }
}

pub fn has_marker(image: &VolumeImage) -> bool {
    matches!(SideKey::<FormattingMarker>::from_header(image).value(), Ok(Some(_)))
}

pub fn set_marker(image: &mut VolumeImage, is_formatting: bool) -> Result<()> {
    if has_marker(image) == is_formatting {
        return Ok(());
    }
    if is_formatting {
        SideKey::from_header(image).write(Some(&FormattingMarker))?;
        image.header.metadata.insert(KEY.to_owned(), FormattingMarker.encode(&image.image_id)?);
    } else {
        SideKey::<FormattingMarker>::from_header(image).write(None)?;
        image.header.metadata.remove(KEY);
    }
    Ok(())
}
