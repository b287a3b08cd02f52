//! Keeps librbd from answering a write that Ceph does not have yet.
//!
//! A pool's or an image's settings win over a daemon's command line, and the image's over the pool's.

use super::image::VolumeImage;
use crate::ceph::MetadataChanges;
use crate::error::Result;

const CACHE_KEY: &str = "conf_rbd_cache";
const SETTINGS: [(&str, &str); 2] = [(CACHE_KEY, "false"), ("conf_rbd_persistent_cache_mode", "disabled")];

/// For an image that rbd-nbd or rbd-fuse is about to open.
pub fn forbid_caching(image: &VolumeImage) -> Result<()> {
    let overrides = cache_overrides(image)?;
    if overrides.is_empty() {
        return Ok(());
    }
    tracing::warn!("turning off librbd's cache for {image}, since its daemon's death would lose what is in it");
    image.swap_metadata((CACHE_KEY, &image.metadata(CACHE_KEY)?), &overrides)
}

/// What the image's settings must become, so that neither they nor the pool's turn a cache on.
pub fn cache_overrides(image: &VolumeImage) -> Result<MetadataChanges> {
    let mut settings = image.pool.settings()?;
    settings.extend(image.pool.metadata_under(&image.image_id, "conf_")?);
    let is_on = |(key, off): &(&str, &str)| {
        key.strip_prefix("conf_").and_then(|name| settings.get(name)).is_some_and(|value| value != off.as_bytes())
    };
    Ok(SETTINGS.into_iter().filter(is_on).map(|(key, off)| (key.to_owned(), Some(off.into()))).collect())
}
