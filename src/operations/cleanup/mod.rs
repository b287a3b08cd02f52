//! The steps that free space and keys after a delete or a move has replied: purging, flattening and removing orphans.
//!
//! What remains to be done is recorded in Ceph: in the trash, in each pool's flatten queue, and in the names of images.
//! So any controller can continue the work. Every step must assume that another controller runs the same step at the
//! same time, and takes a lock for each image.
//!
//! The jobs in `background/` run these steps in a controller. A command runs them on its own thread.

pub mod emptied_pool;
pub mod flatten;
pub mod keys;
pub mod move_orphans;
mod outcome;
pub mod purge;
mod purge_proof;
mod queue;
mod retire;
pub mod tombstones;
mod trim;

pub use outcome::{CleanupOutcome, SCAN_INTERVAL, SizeClass};
pub use queue::{CleanupQueue, CleanupRequest, CleanupServer};
pub use retire::retire_image;
