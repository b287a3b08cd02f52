//! Moves a volume with its snapshots to another pool, data pool or cluster.

pub mod cutover;
pub mod passes;
pub mod target;
