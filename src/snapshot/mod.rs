//! The rules for snapshots. Each is a native RBD snapshot of its volume's image, with a record
//! in that image's metadata.

mod blocks;
mod claim;
mod create;
mod delete;
mod find;
mod group;
mod group_record;
mod inventory;
mod record;

use std::time::SystemTime;

pub use blocks::BlockScan;
pub use find::Found;
pub use group::{GroupRequest, GroupSnapshot};
pub use inventory::{Inventory, remove_snapshots};

use crate::error::Result;
use crate::id::{GroupSnapshotId, SnapshotId};
use crate::legacy;

/// A snapshot as the orchestrator sees it.
pub struct Snapshot {
    pub id: SnapshotId,
    pub size: u64,
    pub time: SystemTime,
    pub group: Option<GroupSnapshotId>,
}

/// `None` for a string that names no snapshot of any driver that this one replaces.
pub fn parse_snapshot_handle(text: &str) -> Result<Option<SnapshotId>> {
    legacy::refuse_handle(text)?;
    SnapshotId::parse(text)
}

pub fn parse_group_handle(text: &str) -> Result<Option<GroupSnapshotId>> {
    legacy::refuse_handle(text)?;
    GroupSnapshotId::parse(text)
}
