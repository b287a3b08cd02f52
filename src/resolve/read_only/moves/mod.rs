//! The search for a volume that may have been moved out of the pools that its ID or handle leads to.
//!
//! A move leaves a forwarding marker in the pool that the ID was issued in. The marker names the target pool, and is
//! shared by all volumes that have gone there.

pub mod reach;
pub mod search;
pub mod wanted;
