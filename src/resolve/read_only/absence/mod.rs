//! Confirms that a volume is gone, for the calls that answer OK when their lookup has found nothing.
//!
//! The lookup has asked every place that the config leads to. What is left to show is that the config leads to every
//! place where the volume can be, and that nobody has migrated or renamed the volume's image by hand.

pub mod ceph_csi;
pub mod cluster;
pub mod own_id;
mod strays;
