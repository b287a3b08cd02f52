//! The operations on a volume that exists already.

pub mod capacity;
pub mod delete;
pub mod describe;
pub mod expand;
pub mod list;
pub mod modify;
pub mod publish;
pub mod reclaim;
pub mod validate;
