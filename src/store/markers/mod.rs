//! Markers: small entries in a pool that record what has happened to a volume, and that outlive the volume's image.

pub mod deleted_snapshots;
pub mod deletion;
pub mod key;
pub mod kind;
pub mod pool_history;
pub mod pool_marks;
pub mod presence;
