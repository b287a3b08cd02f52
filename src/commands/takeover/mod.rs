//! The commands that prepare the replacement of ceph-csi.

pub mod check;
pub mod classes;
pub mod plan;
pub mod survey;
