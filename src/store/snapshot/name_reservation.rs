//! CSI forbids one snapshot name on two volumes, and no volume knows another's snapshots. So a
//! tiny object for each name says which snapshot in the pool has it. Losing one loses nothing.

use rustix::io::Errno;

use super::record::SnapshotRecord;
use crate::error::{Result, ensure, error};
use crate::id::{SnapshotId, digest};
use crate::store::volume::image::VolumeImage;

const KEY: &str = "snapshot";

fn object_name(holder: &VolumeImage, record: &SnapshotRecord) -> Result<String> {
    let name = digest::<16>(&[holder.own_record()?.instance.as_bytes(), record.request_name.as_bytes()]);
    Ok(format!("rbd_csi_snapshot.{}", hex::encode(name)))
}

/// The record must have been saved, since a claim without one counts as left behind.
/// `has_record` says whether the snapshot that has reserved the name still has its record.
pub fn take(
    holder: &VolumeImage,
    record: &SnapshotRecord,
    has_record: impl FnOnce(&SnapshotId) -> Result<bool>,
) -> Result<()> {
    let object = object_name(holder, record)?;
    let present = holder.pool.read_note(&object, KEY)?;
    if let Some(rival) = SnapshotId::parse(&String::from_utf8_lossy(&present))?.filter(|rival| *rival != record.id) {
        ensure!(
            !has_record(&rival)?,
            Conflict,
            "a snapshot named {:?} exists, of volume {}; use another name",
            record.request_name,
            rival.volume
        );
    }
    holder.pool.swap_note(&object, KEY, &present, Some(record.id.to_string().as_bytes())).map_err(|cause| {
        match cause.errno {
            Errno::CANCELED => error!(Busy, "another call has just taken the snapshot name {:?}", record.request_name),
            _ => cause.into(),
        }
    })
}

pub fn release(holder: &VolumeImage, record: &SnapshotRecord) -> Result<()> {
    match holder.pool.swap_note(&object_name(holder, record)?, KEY, record.id.to_string().as_bytes(), None) {
        // There is none, or it is another snapshot's.
        Err(cause) if matches!(cause.errno, Errno::NOENT | Errno::CANCELED) => Ok(()),
        released => Ok(released?),
    }
}
