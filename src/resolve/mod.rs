//! From any handle, through the config, to an image: an ID of ours, a handle of ceph-csi's, or a static volume's name.
//!
//! A function named `find` only reads. One with `adopt` in its name may give an image of ceph-csi's its record, after
//! which that is a volume like any other. A place that has not answered is an error, so `None` means that the volume
//! is gone. Only from [`find`] may it also mean that an image of ceph-csi's has not been adopted yet.
//! No lock is taken here, so whoever changes the image locks it and reads it again.

pub mod absence;
mod adopt;
mod by_name;
mod group;
mod locate;
pub mod lookup;
mod moved;
mod moved_snapshots;
pub mod original;
pub mod search;
mod snapshot;
mod static_volume;
pub mod strays;
mod volume;

pub use adopt::{adopt_snapshot, adopt_volume, record_for, usable_id};
pub use group::find_ceph_csi_group;
pub use locate::{Located, locate_handle};
pub use lookup::id_for_existing;
pub use original::is_backup_of_deleted_volume;
pub use snapshot::{
    adopt_snapshots_of, find_group_snapshot, find_snapshot, has_snapshot_record, require_snapshot,
    require_snapshot_id_or_adopt, snapshot_id_or_adopt,
};
pub use static_volume::find_static;
pub use volume::{
    find, find_ceph_csi_image, find_or_adopt, require_or_adopt, require_volume_id_or_adopt, volume_id_or_adopt,
};
