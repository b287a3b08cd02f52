//! Finds volumes, snapshots and groups by an ID of this driver.

pub mod groups;
pub mod pools;
pub mod snapshot;
pub mod volume;
