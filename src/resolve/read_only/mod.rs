//! Every lookup. Nothing in this folder takes a lock, fences a client or writes, which a test in `structure.rs` checks.
//!
//! | Files | Find |
//! |---|---|
//! | `order.rs` | Nothing. It has the order of the places and the choice among copies, without I/O. |
//! | `reference.rs` | A volume or snapshot by what the orchestrator calls it, whichever driver has made it |
//! | `own_id/` | Volumes, snapshots and groups by an ID of this driver |
//! | `ceph_csi/` | Images and groups by a handle of ceph-csi |
//! | `static_volume/` | Images by the names of their cluster, pool and image |
//! | `moves/` | A volume that is no longer in the pool that its ID names |
//! | `copies.rs` | Which of several images with one record is the volume |
//! | `absence/` | Proof that a volume which was not found is really gone |
//!
//! A lookup that can meet an unfinished move returns a [`Lookup`], and takes the moves that its caller has already
//! dealt with as its last argument.

pub(super) mod absence;
pub(super) mod ceph_csi;
pub(super) mod copies;
mod moves;
mod order;
mod outcome;
pub(super) mod own_id;
pub(super) mod reference;
pub(super) mod static_volume;

pub use copies::is_copy;
pub use outcome::{AttemptedMoves, Lookup, UnfinishedMove, Unresolved};
pub use reference::{find_managed_volume, find_volume};
