//! The calls for snapshots. A snapshot is a native RBD snapshot of its volume's image, with a record in that image's
//! metadata. The code calls that image the snapshot's `holder`. It is either the volume or the volume's tombstone.
//!
//! The lock on the volume's name covers the volume's snapshots too.

mod blocks;
mod create;
mod delete;
mod group;
mod list;

pub use blocks::{BlockScan, scan_blocks};
pub use create::{create_snapshot, ensure_room_for_snapshot, take_undo_snapshot};
pub use delete::delete_snapshot;
pub use group::{
    GroupRequest, GroupSnapshot, abandon_unfinished_groups, check_members, create_group_snapshot,
    delete_group_snapshot, get_group_snapshot,
};
pub use list::{get_snapshot, list_snapshots};
