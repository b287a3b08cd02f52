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
//! | `markers/` | What a pool remembers of volumes that have been deleted, moved away or failed over |
//! | `attachments`, `users`, `fencing`, `unpublish`, `cache` | Who has a volume, and how a writer is shut out |
//! | `orchestrator`, `local_node` | Telling apart the nodes of different clusters that have equal names |
//! | `snapshots`, `snapshot_guard`, `snapshot_record`, `snapshot_reader`, `claim`, `inventory`, `group_snapshot`, `chain` | Snapshots and clones |
//! | `removal`, `keys`, `pending_keys` | The steps of a delete |
//! | `home`, `landing` | Volumes that have been moved: their records and the end of a move |
//! | `volume_group`, `mirror_guard` | Mirroring |
//! | `repair`, `usage` | Requests for a repair, and the space in use |

pub mod encryption;
pub mod flatten_queue;
pub mod lifecycle;
pub mod locks;
pub mod markers;
pub mod migration;
pub mod nodes;
pub mod snapshot;
mod stored_value;
pub mod volume;
mod volume_group;

pub use encryption::pending_keys::{PendingRemoval, pending_key_removals};
pub use lifecycle::State;
pub use migration::location::Home;
pub use nodes::attachments::{Attachments, Fencing, NodeClient, Publication, Sharing, is_among, remember};
pub use nodes::local_node::LocalNode;
pub use nodes::orchestrator::Orchestrator;
pub use nodes::unpublish::{Unpublished, displace_if_blocklisted, release_from, unpublish_all, unpublish_from};
pub use nodes::users::{
    DEAD_WATCH, User, ensure_unused, ensure_users_will_stay, lasting_occupants, may_be_under_upkeep, note_flattener,
    occupants, outwait_silent_users, users_of,
};
pub use snapshot::chain::{MAX_ANCESTORS, ancestors};
pub use snapshot::group_snapshot::{GroupSnapshotEntry, GroupSnapshotRecord};
pub use snapshot::inventory::{Inventory, MOVE_SNAPSHOT_PREFIX, TEMPORARY_SNAPSHOT_PREFIX, remove_snapshots};
pub use snapshot::mirror_guard::{ensure_parent_may_be_left, offer_mirror_snapshot};
pub use snapshot::purpose::SnapshotPurpose;
pub use snapshot::reader::SnapshotReader;
pub use snapshot::record::{Phase, SnapshotRecord, find_snapshot_record, inherited_snapshot_records, snapshot_records};
pub use snapshot::snapshots::{FoundSnapshot, Snapshot, all_of};
pub use snapshot::writers::{ensure_writers_answer, take_snapshot};
pub use volume::cache::{cache_overrides, forbid_caching};
pub use volume::image::{Entry, Swap, VolumeImage, capacity_of};
pub use volume::luks_header::{has_integrity, luks_header, read_start, whole_luks_header};
pub use volume::record::{
    CLUSTER_NAME_KEY, ContentSource, Contents, HandBack, RECORD_KEY, Record, ReplicationOwner, Revert,
};
pub use volume::removal::clear_headless;
pub use volume::scan::{find_in_pool, scan_pool};
pub use volume::templates::Templates;
pub use volume::usage::{Reclaimed, Space, measure_all, used_bytes};
pub use volume_group::{GroupRecord, Protection, Role, VolumeGroupEntry};
