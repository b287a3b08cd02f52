//! Finds a snapshot by an ID of this driver. The snapshot is on its volume's image, or on the volume's tombstone.

use super::volume::find_image_by_id;
use crate::id::SnapshotId;
use crate::resolve::read_only::{AttemptedMoves, Lookup};
use crate::session::Session;
use crate::store::{FoundSnapshot, find_snapshot_record};

/// Finds a snapshot that has both a live record and an RBD snapshot.
pub fn find_snapshot(session: &Session, id: &SnapshotId, attempted: &AttemptedMoves) -> Lookup<Option<FoundSnapshot>> {
    let Some(image) = find_image_by_id(session, &id.volume, attempted)? else { return Ok(None) };
    let Some(record) = find_snapshot_record(&image, &id.key)? else { return Ok(None) };
    Ok(FoundSnapshot::of(image, record)?)
}

/// Returns true if the snapshot has a record, even if the snapshot is still pending.
pub fn has_snapshot_record(session: &Session, id: &SnapshotId, attempted: &AttemptedMoves) -> Lookup<bool> {
    let Some(image) = find_image_by_id(session, &id.volume, attempted)? else { return Ok(false) };
    Ok(find_snapshot_record(&image, &id.key)?.is_some())
}
