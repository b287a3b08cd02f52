//! The operations on a volume that exists already.

pub mod capacity;
pub mod delete;
pub mod describe;
pub mod expand;
pub mod flatten;
pub mod list;
pub mod modify;
pub mod probe;
pub mod publish;
pub mod purge;
pub mod reclaim;
pub mod release;
pub mod repair;
pub mod undelete;
pub mod validate;
