//! Markers: small entries in a pool that record what has happened to a volume, and that outlive the volume's image.

pub mod deleted_snapshots;
pub mod deletion;
pub mod key;
pub mod pool_history;
pub mod presence;
