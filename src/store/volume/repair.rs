//! An operator's request that the next staging repairs the filesystem by force, after a snapshot.

use std::time::SystemTime;

use super::image::VolumeImage;
use crate::ceph::Image;
use crate::error::{Result, bail};
use crate::progress::step;
use crate::store::locks::MappingLock;

/// Holds the image's ID, so that an export does not take the request along, and the snapshot's name.
pub const REPAIR_KEY: &str = ".rbd-csi/repair";

/// Returns the name that the snapshot will have.
pub fn request(image: &VolumeImage) -> Result<String> {
    if let Some(record) = &image.record
        && record.access.as_ref().is_some_and(|access| access.block)
    {
        bail!(
            Precondition,
            "{image} is a raw block volume, so no staging would repair it; repair it from its workload"
        );
    }
    if let Some(name) = requested(image) {
        return Ok(name);
    }
    let name = format!("before-repair-{}", humantime::format_rfc3339_seconds(SystemTime::now())).replace(':', "");
    write_request(image, Some(format!("{}@{name}", image.image_id))).map(|()| name)
}

pub fn requested(image: &VolumeImage) -> Option<String> {
    let value = String::from_utf8_lossy(image.header.metadata.get(REPAIR_KEY)?);
    value.strip_prefix(&format!("{}@", image.image_id)).map(str::to_owned)
}

/// Says whether a repair is due, and makes sure of its snapshot. One from a try that was cut short is kept.
pub fn begin(image: &VolumeImage) -> Result<bool> {
    let Some(name) = requested(image) else { return Ok(false) };
    step(format_args!("snapshotting {image} before its repair"));
    let _mapping_lock = MappingLock::take(&image.pool, &image.image_id)?;
    let opened = Image::open(&image.pool, &image.image_id)?;
    if opened.snapshots()?.iter().all(|snapshot| snapshot.name != name) {
        opened.create_snapshot(&name)?;
    }
    Ok(true)
}

pub fn end(image: &VolumeImage) -> Result<()> {
    write_request(image, None)
}

fn write_request(image: &VolumeImage, value: Option<String>) -> Result<()> {
    image.swap_metadata(
        (REPAIR_KEY, image.header.metadata.get(REPAIR_KEY).map_or(&[], Vec::as_slice)),
        &[(REPAIR_KEY.to_owned(), value.map(String::into_bytes))].into(),
    )
}
