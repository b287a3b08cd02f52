//! The locks that the driver's processes take in Ceph to exclude each other.
//!
//! Each kind of lock has a guard type, which holds the lock until the guard is dropped. A function that needs a lock
//! takes the guard as an argument. No other module names a lock by a string. [`kind::LockKind`] lists the kinds, in the
//! order in which a thread must take them.
//!
//! A process that takes over a lock blocklists the Ceph client of the previous holder. Work under a lock must
//! therefore use the Ceph connection of the pool that the lock was taken in.

mod guards;
mod held;
mod kind;
mod locked_name;
mod order;

pub use guards::{
    CutoverLock, FlattenLock, GroupSnapshotLock, JournalReplayLock, LuksFormatLock, MappingLock, MoveLock, PurgeLock,
    RecordsLock, VolumeGroupLock,
};
pub use held::{LOCK_TIMEOUT, clear_expired_locks, lock_holders_among};
pub use locked_name::LockedName;
