//! RBD mirroring, and the reports of the rbd-mirror daemons.

pub mod mirror;
pub mod mirror_report;
