//! The calls that need more than a lookup when ceph-csi has made their volume or snapshot: deletes, group calls, and
//! retries of creates that ceph-csi started.
//!
//! An admin can give an image any name that ceph-csi uses. So this module removes an image only if ceph-csi's journal
//! or the image itself proves that ceph-csi made the image.

mod absence;
mod delete;
pub mod group_snapshot;
mod orphans;
mod retry;
mod trash_index;
pub mod volume_group;

pub use delete::{delete_ceph_csi_snapshot, delete_ceph_csi_volume, prepare_for_move};
pub use retry::{resume_ceph_csi_snapshot, resume_ceph_csi_volume};
pub use trash_index::TrashIndex;
