//! ceph-csi's formats, and the takeover of what it has made.
//!
//! An image is adopted when its handle is first used: it gets a record, and is an image like any
//! other from then on. ceph-csi's journal is read, and cleared on delete, but never added to.

mod adopt;
mod delete;
mod encryption;
mod handle;
mod identity;
mod journal;
mod locate;
mod obstacles;
mod retry;
mod stash;
mod survey;

pub use encryption::{complete_encryption, encryption_by_handle, is_encrypted};
pub use handle::{Handle, Reference, SnapshotRef, VolumeRef, is_image_name};
pub use identity::{Identity, identify};
pub use obstacles::ensure_unrestricted;
pub use stash::Stash;
pub use survey::{survey_image, survey_pool};
