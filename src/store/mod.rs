//! An image and all that the driver keeps with it: the volume's record, snapshots, attachments and groups.
//!
//! This module owns those formats, and is the only one that writes them. Each write is one compare-and-set against what
//! was read. A lost race is reported and never retried here with the old value, since the caller's proof is out of date.
//! The attachments alone are read again and recomputed.
//!
//! It assumes that its caller holds the lock that a function names. It starts no thread, and knows no handle of ceph-csi's
//! beyond storing one.
//!
//! | Files | Hold |
//! |---|---|
//! | `image`, `record`, `journaled`, `templates` | [`VolumeImage`], its record, and how that is written |
//! | `lookup/`, `scan` | Finding images: by one of our IDs, or all in a pool. `lookup/` also tells originals from copies, and confirms that a volume is gone. |
//! | `attachments`, `users`, `fencing`, `unpublish`, `cache` | Who has a volume, and how a writer is shut out |
//! | `orchestrator`, `local_node` | Telling apart the nodes of different clusters that have equal names |
//! | `snapshots`, `snapshot_guard`, `snapshot_record`, `snapshot_reader`, `claim`, `inventory`, `group_snapshot`, `chain` | Snapshots and clones |
//! | `removal`, `keys`, `pending_keys` | The steps of a delete |
//! | `home`, `moved`, `landing` | Volumes that have been moved: their records, the search for them, and the end of a move |
//! | `volume_group`, `mirror_guard` | Mirroring |
//! | `repair`, `usage` | Requests for a repair, and the space in use |

pub mod attachments;
mod cache;
pub mod chain;
pub mod claim;
pub mod fencing;
mod group_snapshot;
mod home;
mod image;
pub mod inventory;
pub mod journaled;
pub mod keys;
pub mod landing;
mod local_node;
pub mod lookup;
mod luks_header;
mod mirror_guard;
pub mod moved;
mod orchestrator;
mod pending_keys;
pub mod record;
pub mod removal;
pub mod repair;
mod scan;
mod snapshot_guard;
mod snapshot_reader;
mod snapshot_record;
pub mod snapshots;
mod templates;
pub mod torn_copy;
mod unpublish;
mod usage;
mod users;
mod volume_group;

pub use attachments::{Attachments, Fencing, NodeClient, Publication, Sharing, is_among, remember};
pub use cache::{cache_overrides, forbid_caching};
pub use chain::{MAX_ANCESTORS, ancestors};
pub use group_snapshot::{GroupSnapshotEntry, GroupSnapshotRecord, find_group_snapshot};
pub use home::{Arrival, Home, Place};
pub use image::{Entry, Swap, VolumeImage, capacity_of};
pub use inventory::{Inventory, MOVE_SNAPSHOT_PREFIX, TEMPORARY_SNAPSHOT_PREFIX, remove_snapshots};
pub use local_node::LocalNode;
pub use lookup::id_for_existing;
pub use luks_header::{has_integrity, luks_header, read_start, whole_luks_header};
pub use mirror_guard::{ensure_parent_may_be_left, offer_mirror_snapshot};
pub use orchestrator::Orchestrator;
pub use pending_keys::{PendingRemoval, pending_key_removals};
pub use record::{
    CLUSTER_NAME_KEY, ContentSource, Contents, HandBack, RECORD_KEY, Record, ReplicationOwner, Revert, State,
};
pub use removal::clear_headless;
pub use scan::{find_in_pool, scan_pool};
pub use snapshot_guard::{ensure_writers_answer, take_snapshot};
pub use snapshot_reader::SnapshotReader;
pub use snapshot_record::{Phase, SnapshotRecord, find_snapshot_record, inherited_snapshot_records, snapshot_records};
pub use snapshots::{FoundSnapshot, Snapshot, all_of};
pub use templates::Templates;
pub use unpublish::{Unpublished, displace_if_blocklisted, release_from, unpublish_all, unpublish_from};
pub use usage::{Reclaimed, Space, measure_all, used_bytes};
pub use users::{
    DEAD_WATCH, User, await_upkeep, ensure_unused, ensure_users_will_stay, is_being_mapped, lasting_occupants,
    lock_upkeep, may_be_under_upkeep, note_flattener, occupants, outwait_silent_users, users_of, with_mapping_lock,
};
pub use volume_group::{GroupRecord, Protection, Role, VolumeGroupEntry};
