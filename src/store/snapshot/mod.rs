//! Snapshots and their records, group snapshots, and chains of clones.

pub mod chain;
pub mod group_snapshot;
pub mod inventory;
pub mod mirror_guard;
pub mod name_reservation;
pub mod purpose;
pub mod reader;
pub mod record;
pub mod snapshots;
pub mod writers;
