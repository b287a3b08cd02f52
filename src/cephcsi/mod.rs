//! The formats that ceph-csi stores: its journal, its file in a staging directory, and its keys in an image's metadata.
//!
//! Only this module knows those formats. The module reads them, removes them on request, and adds to them only for
//! `hand-back`. `resolve` and `operations::takeover` decide what is adopted or deleted.

mod encryption;
mod group_journal;
mod identity;
pub mod journal;
mod limits;
mod node_fence;
mod service_accounts;
mod stash;

pub use encryption::{
    complete_encryption, encryption_by_handle, encryption_of, is_encrypted, key_metadata,
    shares_key_with_group_snapshot,
};
pub use group_journal::GroupEntry;
pub use identity::{SnapshotIdentity, entry_of, identify, identify_snapshot, is_journaled};
pub use limits::{MOUNTER_KEY, growing_limits, limits_of};
pub use node_fence::lift_own_fence;
pub use service_accounts::AllowedAccounts;
pub use stash::Stash;
