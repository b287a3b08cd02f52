//! The marker that an ext4 carries while it is grown without being mounted.
//!
//! The marker is in the device's second sector, which ext4 leaves unused, so a snapshot or a mirror of a half-grown
//! filesystem has the marker too. It names the time of the last mount, so any later mount makes it void.

use crate::error::Result;
use crate::host::Device;

const OFFSET: u64 = 512;
const LENGTH: usize = 512;
const PREFIX: &str = "rbd-csi: growing the filesystem that was last mounted at ";

fn marker_of(mounted_at: u64) -> Vec<u8> {
    let mut marker = format!("{PREFIX}{mounted_at}").into_bytes();
    marker.resize(LENGTH, 0);
    marker
}

/// Returns false, and writes nothing, if somebody else's bytes are in the sector.
pub fn set(device: &Device, mounted_at: u64) -> Result<bool> {
    let present = device.read(OFFSET, LENGTH)?;
    if present != [0; LENGTH] && !present.starts_with(PREFIX.as_bytes()) {
        return Ok(false);
    }
    device.write(OFFSET, &marker_of(mounted_at))?;
    Ok(true)
}

/// `start` holds the first sectors of the device.
pub fn is_in(start: &[u8], mounted_at: u64) -> bool {
    start.get(OFFSET as usize..).is_some_and(|rest| rest.starts_with(&marker_of(mounted_at)))
}

pub fn clear(device: &Device) -> Result<()> {
    device.write(OFFSET, &[0; LENGTH])
}
