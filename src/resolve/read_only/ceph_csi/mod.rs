//! Finds images and groups by a handle of ceph-csi.

pub mod group;
pub mod handle;
pub mod located;
pub mod moved;
pub mod moved_snapshots;
mod unmoved;
