//! The guard type of each kind of lock, except for the lock on an image's name.
//!
//! `take` waits for the lock until a timeout, and `try_take` does not wait. Both fail with a `Busy` error if another
//! process holds the lock. `is_held` only reads, and says whether any process holds the lock or held it a moment ago.

use super::held::HeldLock;
use super::kind::LockKind;
use crate::ceph::{ImageId, Pool};
use crate::error::Result;
use crate::id::{CephCsiHandle, ImageName};

/// Serializes changes to a volume group and to its replication.
#[must_use]
pub struct VolumeGroupLock {
    held: HeldLock,
}

impl VolumeGroupLock {
    pub fn take(pool: &Pool, group: &ImageName) -> Result<Self> {
        Ok(Self { held: HeldLock::take(LockKind::VolumeGroup, pool, group.as_str())? })
    }

    /// Locks a group that ceph-csi has created.
    pub fn take_for_handle(pool: &Pool, group: &CephCsiHandle) -> Result<Self> {
        Ok(Self { held: HeldLock::take(LockKind::VolumeGroup, pool, &group.to_string())? })
    }

    /// Fails if another process has taken over the lock.
    pub fn confirm(&self) -> Result<()> {
        self.held.in_ceph().confirm()
    }
}

/// Serializes the creation and deletion of a group snapshot and of its members.
#[must_use]
pub struct GroupSnapshotLock {
    _held: HeldLock,
}

impl GroupSnapshotLock {
    pub fn take(pool: &Pool, group: &ImageName) -> Result<Self> {
        Ok(Self { _held: HeldLock::take(LockKind::GroupSnapshot, pool, group.as_str())? })
    }
}

/// Keeps other processes from moving the same volume. The lock is named after the image that the move copies to.
/// A move takes the lock in both pools, because each cluster must be able to fence the moving process.
#[must_use]
pub struct MoveLock {
    _held: HeldLock,
}

impl MoveLock {
    pub fn take(pool: &Pool, copy: &ImageName) -> Result<Self> {
        Ok(Self { _held: HeldLock::take(LockKind::Move, pool, copy.as_str())? })
    }

    pub fn try_take(pool: &Pool, copy: &ImageName) -> Result<Self> {
        Ok(Self { _held: HeldLock::try_take(LockKind::Move, pool, copy.as_str())? })
    }

    pub fn is_held(pool: &Pool, copy: &ImageName) -> Result<bool> {
        HeldLock::is_held(LockKind::Move, pool, copy.as_str())
    }
}

/// Held during a flatten or a space reclaim, which can run beside a workload. A move of a clone and a purge take the
/// lock to keep those two jobs away from the image.
#[must_use]
pub struct FlattenLock {
    _held: HeldLock,
}

impl FlattenLock {
    pub fn take(pool: &Pool, image: &ImageId) -> Result<Self> {
        Ok(Self { _held: HeldLock::take(LockKind::Flatten, pool, image.as_str())? })
    }

    pub fn try_take(pool: &Pool, image: &ImageId) -> Result<Self> {
        Ok(Self { _held: HeldLock::try_take(LockKind::Flatten, pool, image.as_str())? })
    }
}

/// Announces that a move waits for the volume to become idle. Nodes let the cutover go first before they stage the
/// volume again.
#[must_use]
pub struct CutoverLock {
    _held: HeldLock,
}

impl CutoverLock {
    pub fn take(pool: &Pool, source: &ImageId) -> Result<Self> {
        Ok(Self { _held: HeldLock::take(LockKind::Cutover, pool, source.as_str())? })
    }

    pub fn is_held(pool: &Pool, source: &ImageId) -> Result<bool> {
        HeldLock::is_held(LockKind::Cutover, pool, source.as_str())
    }
}

/// Held while the data of a deleted image is removed, and by the commands that end or undo its retention.
///
/// If an image is removed while librbd waits for that image's exclusive lock, librbd may wait forever, or create an
/// empty header again.
#[must_use]
pub struct PurgeLock {
    _held: HeldLock,
}

impl PurgeLock {
    pub fn take(pool: &Pool, image: &ImageId) -> Result<Self> {
        Ok(Self { _held: HeldLock::take(LockKind::Purge, pool, image.as_str())? })
    }

    pub fn try_take(pool: &Pool, image: &ImageId) -> Result<Self> {
        Ok(Self { _held: HeldLock::try_take(LockKind::Purge, pool, image.as_str())? })
    }
}

/// Lets only one of several read-only nodes replay the journal of a volume's filesystem.
#[must_use]
pub struct JournalReplayLock {
    _held: HeldLock,
}

impl JournalReplayLock {
    pub fn take(pool: &Pool, image: &ImageId) -> Result<Self> {
        Ok(Self { _held: HeldLock::take(LockKind::JournalReplay, pool, image.as_str())? })
    }
}

/// Lets only one of the nodes that share a new volume write its LUKS header.
#[must_use]
pub struct LuksFormatLock {
    _held: HeldLock,
}

impl LuksFormatLock {
    pub fn take(pool: &Pool, image: &ImageId) -> Result<Self> {
        Ok(Self { _held: HeldLock::take(LockKind::LuksFormat, pool, image.as_str())? })
    }
}

/// A node holds this lock from its check of an image's users until it has recorded its own Ceph client. No node can map
/// the image for writing while another process holds the lock.
#[must_use]
pub struct MappingLock {
    _held: HeldLock,
}

impl MappingLock {
    pub fn take(pool: &Pool, image: &ImageId) -> Result<Self> {
        Ok(Self { _held: HeldLock::take(LockKind::Mapping, pool, image.as_str())? })
    }

    pub fn is_held(pool: &Pool, image: &ImageId) -> Result<bool> {
        HeldLock::is_held(LockKind::Mapping, pool, image.as_str())
    }
}

/// Serializes the writers of an image's metadata if the image has a journal, because librbd has no compare-and-set.
#[must_use]
pub struct RecordsLock {
    _held: HeldLock,
}

impl RecordsLock {
    pub fn take(pool: &Pool, image: &ImageId) -> Result<Self> {
        Ok(Self { _held: HeldLock::take(LockKind::Records, pool, image.as_str())? })
    }
}
