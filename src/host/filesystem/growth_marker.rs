//! The marker that shows that an unmounted ext4 filesystem is being grown.
//!
//! The marker is in the device's second sector, which ext4 leaves unused. A snapshot or a mirror of a half-grown
//! filesystem therefore has the marker too. The marker contains the time of the last mount, so any later mount
//! invalidates the marker.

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

/// Writes the marker. Returns false, and writes nothing, if the sector contains other data.
pub fn set(device: &Device, mounted_at: u64) -> Result<bool> {
    let present = device.read(OFFSET, LENGTH)?;
    if present != [0; LENGTH] && !present.starts_with(PREFIX.as_bytes()) {
        return Ok(false);
    }
    device.write(OFFSET, &marker_of(mounted_at))?;
    Ok(true)
}

/// Returns whether `start`, the first sectors of a device, contains the marker for this mount time.
pub fn is_in(start: &[u8], mounted_at: u64) -> bool {
    start.get(OFFSET as usize..).is_some_and(|rest| rest.starts_with(&marker_of(mounted_at)))
}

pub fn clear(device: &Device) -> Result<()> {
    device.write(OFFSET, &[0; LENGTH])
}
