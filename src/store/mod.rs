//! Everything that the driver stores in Ceph beside the data: records, attachments, markers and locks.
//!
//! This module owns those formats, and no other module writes them. A record is changed by one compare-and-set against
//! the value that was read. If another process has written first, the change fails and is not retried here, because the
//! caller's checks were about the old value. The attachments and the list of deleted snapshots are exceptions: they are
//! read again, and the change is applied to the new value.
//!
//! A function that needs a lock takes the lock's guard as an argument.
//!
//! | Module | Contains |
//! |---|---|
//! | `volume/` | [`VolumeImage`], the volume's record, other metadata keys of the image, scans of a pool, and the space in use |
//! | `lifecycle/` | The states of an image, the legal transitions, and every write of the volume's record |
//! | `locks/` | The locks in Ceph, their guards and their order |
//! | `nodes/` | Attachment records, the users of an image, unpublishing and fencing |
//! | `snapshot/` | Snapshots and their records, group snapshots, and chains of clones |
//! | `migration/` | The record fields that describe a move, and the cutover |
//! | `encryption/` | The removal of keys from a KMS |
//! | `markers/` | What a pool records about volumes that have been deleted, moved away or failed over |
//! | `volume_group` | The record of a group of volumes that are mirrored together |
//! | `flatten_queue` | The images that wait to be flattened |
//! | `stored_value` | Compare-and-set of one key in an image, an RBD group or a RADOS object |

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
pub use migration::location::PoolLocation;
pub use nodes::attachments::{
    Attachments, FencingMode, NodeClient, Publication, Sharing, is_watching, push_to_history,
};
pub use nodes::local_node::LocalNode;
pub use nodes::orchestrator::Orchestrator;
pub use nodes::unpublish::{UnpublishTarget, release_from, unpublish_all, unpublish_from, unpublish_if_blocklisted};
pub use nodes::users::{
    ImageUser, WATCH_EXPIRY_TIMEOUT, describe_lasting_users, describe_users, ensure_no_transient_users, ensure_unused,
    may_be_flattened_or_reclaimed, record_flattener, users_of, wait_for_dead_watches,
};
pub use snapshot::chain::{MAX_ANCESTORS, ancestors};
pub use snapshot::group_snapshot::{GroupSnapshotEntry, GroupSnapshotRecord};
pub use snapshot::inventory::{MOVE_SNAPSHOT_PREFIX, SnapshotInventory, TEMPORARY_SNAPSHOT_PREFIX, remove_snapshots};
pub use snapshot::mirror_guard::{ensure_clone_can_be_detached, take_mirror_snapshot_unless_lagging};
pub use snapshot::purpose::SnapshotPurpose;
pub use snapshot::reader::SnapshotReader;
pub use snapshot::record::{
    SnapshotRecord, SnapshotState, find_snapshot_record, inherited_snapshot_records, snapshot_records,
};
pub use snapshot::snapshots::{FoundSnapshot, SnapshotDescription, describe_snapshots};
pub use snapshot::writers::{ensure_writers_answer, take_snapshot};
pub use volume::cache::{cache_overrides, forbid_caching};
pub use volume::image::{CasResult, NameLookup, VolumeImage, capacity_of};
pub use volume::luks_header::{has_integrity, luks_header, read_start, whole_luks_header};
pub use volume::record::{
    CLUSTER_NAME_KEY, ContentSource, Contents, HandBack, RECORD_KEY, Record, ReplicationOwner, Revert,
};
pub use volume::removal::remove_name_without_header;
pub use volume::scan::{find_in_pool, scan_pool};
pub use volume::templates::TemplateCache;
pub use volume::usage::{Reclaimed, SpaceUsage, measure_all, used_bytes};
pub use volume_group::{GroupRecord, GroupReplication, MirrorRole, VolumeGroupEntry};
