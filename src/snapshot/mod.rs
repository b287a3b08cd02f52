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
pub use record::{Phase, SnapshotRecord};

use crate::error::{Result, bail};
use crate::id::GroupSnapshotId;
use crate::legacy::{Reference, SnapshotRef, VolumeRef};

/// A snapshot as the orchestrator sees it.
pub struct Snapshot {
    pub id: SnapshotRef,
    pub source: VolumeRef,
    pub size: u64,
    pub time: SystemTime,
    pub group: Option<GroupSnapshotId>,
}

/// `None` for a string that names no group snapshot of any driver that this one replaces.
pub fn parse_group_handle(text: &str) -> Result<Option<GroupSnapshotId>> {
    match Reference::parse(text)? {
        Some(Reference::Own(id)) => Ok(Some(id)),
        Some(Reference::Legacy(_)) => {
            bail!(Precondition, "{text} is ceph-csi's, whose group snapshots this driver does not serve")
        }
        None => Ok(None),
    }
}
