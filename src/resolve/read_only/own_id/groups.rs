//! Finds group snapshots and volume groups. A group is never moved, so only the pools that its ID leads to are read.

use super::pools::pools_for;
use crate::error::Result;
use crate::id::{GroupId, GroupSnapshotId};
use crate::session::Session;
use crate::store::{GroupSnapshotEntry, VolumeGroupEntry};

/// Returns the RBD group of the group snapshot. The group has no record if its removal has been interrupted.
pub fn find_group_snapshot(session: &Session, id: &GroupSnapshotId) -> Result<Option<GroupSnapshotEntry>> {
    for pool in pools_for(session, &id.token)? {
        let Some(entry) = GroupSnapshotEntry::read(&pool, &id.group)? else { continue };
        if entry.record.as_ref().is_none_or(|record| record.id == *id) {
            return Ok(Some(entry));
        }
    }
    Ok(None)
}

/// Returns the volume group that has the ID's name. The caller must compare the ID in the group's record.
pub fn find_volume_group(session: &Session, id: &GroupId) -> Result<Option<VolumeGroupEntry>> {
    for pool in pools_for(session, &id.token)? {
        if let Some(entry) = VolumeGroupEntry::read(&pool, &id.name)? {
            return Ok(Some(entry));
        }
    }
    Ok(None)
}
