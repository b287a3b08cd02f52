//! The calls that need more than a lookup for what ceph-csi has made: deletes, groups, and retries of its creates.
//!
//! An admin's image can have any of ceph-csi's names, so nothing goes here without proof from the journal or the image.

mod absence;
mod delete;
pub mod group_snapshot;
mod remains;
mod retry;
mod trash_index;
pub mod volume_group;

pub use delete::{delete_ceph_csi_snapshot, delete_ceph_csi_volume, prepare_for_move};
pub use retry::{begun_snapshot, begun_volume};
pub use trash_index::TrashIndex;
