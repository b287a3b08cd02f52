//! The commands that list volumes, snapshots and their use of space.

pub mod catalogue;
pub mod listing;
pub mod snapshots;
pub mod usage;
