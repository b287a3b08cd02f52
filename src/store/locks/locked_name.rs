//! The lock on an image's name, which is the only way to create, rename, trash or remove an image by its name.
//!
//! A name may come to mean another image at any time, and librbd cannot be told which image is meant. So these steps
//! are methods of the guard. They use the lock's connection, which the next holder of the lock fences.

use std::time::Duration;

use rustix::io::Errno;

use super::held::HeldLock;
use super::kind::LockKind;
use crate::ceph::{CephError, ImageId, ImageTemplate, Layout, Pool, RbdSnapshot};
use crate::error::Result;
use crate::id::ImageName;

/// Holds the lock on a volume's name in one pool. The lock also covers the names that are derived from that name: those
/// of the volume's tombstones, and those of the source and the copy of a move.
#[must_use]
pub struct LockedName {
    held: HeldLock,
    name: ImageName,
}

impl LockedName {
    /// Waits for the lock. `name` may be the volume's name or a derived name.
    pub fn take(pool: &Pool, name: &ImageName) -> Result<Self> {
        let name = name.original();
        Ok(Self { held: HeldLock::take(LockKind::Name, pool, name.as_str())?, name })
    }

    /// Fails at once with a `Busy` error if another process holds the lock.
    pub fn try_take(pool: &Pool, name: &ImageName) -> Result<Self> {
        let name = name.original();
        Ok(Self { held: HeldLock::try_take(LockKind::Name, pool, name.as_str())?, name })
    }

    /// Whether any process holds the lock, or held it a moment ago.
    pub fn is_held(pool: &Pool, name: &ImageName) -> Result<bool> {
        HeldLock::is_held(LockKind::Name, pool, name.original().as_str())
    }

    pub fn pool(&self) -> &Pool {
        self.held.in_ceph().pool()
    }

    /// Fails if another process has taken over the lock. Call it after a step that Ceph cannot refuse, such as a
    /// request to a KMS, to learn whether the step was done in time. It promises nothing for the next step.
    pub fn confirm(&self) -> Result<()> {
        self.held.in_ceph().confirm()
    }

    /// Panics in a debug build if this is not the lock on `name` in `pool`, so that tests find a caller that has passed
    /// the guard of another image.
    #[track_caller]
    pub fn assert_covers(&self, pool: &Pool, name: &ImageName) {
        let own_pool = self.pool();
        debug_assert!(
            name.original() == self.name && !matches!(own_pool.is_same_as(pool), Ok(false)),
            "{pool}/{name} is being changed under the lock on {own_pool}/{}",
            self.name
        );
    }

    /// Exempts the lock from the order check of the thread that took it. This is for a lock that several calls share,
    /// which stays held after that thread has gone on to unrelated work.
    pub fn detach_from_thread(&mut self) {
        self.held.detach_from_thread();
    }

    pub fn create_image(&self, size: u64, layout: &Layout) -> Result<(), CephError> {
        self.create_image_named(&self.name, size, layout)
    }

    /// Creates an image under a derived name.
    pub fn create_image_named(&self, name: &ImageName, size: u64, layout: &Layout) -> Result<(), CephError> {
        self.ensure_covers(name)?;
        self.held.in_ceph().create_image(name, size, layout)
    }

    /// Reserves the name for an image whose header the caller then writes by the returned ID.
    pub fn begin_image(&self, size: u64, template: ImageTemplate) -> Result<ImageId, CephError> {
        self.held.in_ceph().begin_image(&self.name, size, template)
    }

    pub fn clone_image(
        &self,
        parent: (&Pool, &ImageName),
        snapshot: &RbdSnapshot,
        layout: &Layout,
    ) -> Result<(), CephError> {
        self.held.in_ceph().clone_image(&self.name, parent, snapshot, layout)
    }

    pub fn rename_image(&self, old: &ImageName, new: &ImageName) -> Result<(), CephError> {
        self.ensure_covers(old)?;
        self.ensure_covers(new)?;
        self.held.in_ceph().rename_image(old, new)
    }

    /// Renames the image from this name to another locked name.
    pub fn rename_image_to(&self, other: &Self) -> Result<(), CephError> {
        self.held.in_ceph().rename_image(&self.name, &other.name)
    }

    pub fn move_to_trash(&self, name: &ImageName, keep: Duration) -> Result<(), CephError> {
        self.ensure_covers(name)?;
        self.held.in_ceph().move_to_trash(name, keep)
    }

    /// Moves an image to the trash without librbd. The image must have no snapshot, mirror, group, journal or lock
    /// owner.
    pub fn move_bare_to_trash(&self, name: &ImageName, id: &ImageId, keep: Duration) -> Result<(), CephError> {
        self.ensure_covers(name)?;
        self.held.in_ceph().move_bare_to_trash(name, id, keep)
    }

    pub fn restore_from_trash(&self, id: &ImageId, name: &ImageName) -> Result<(), CephError> {
        self.ensure_covers(name)?;
        self.held.in_ceph().restore_from_trash(id, name)
    }

    pub fn remove_image(&self, name: &ImageName) -> Result<(), CephError> {
        self.ensure_covers(name)?;
        self.held.in_ceph().remove_image(name)
    }

    /// Removes what an interrupted rename has left of the name. Returns true if there was something to remove.
    pub fn clear_stale_name(&self, name: &ImageName) -> Result<bool, CephError> {
        self.ensure_covers(name)?;
        self.held.in_ceph().clear_stale_name(name)
    }

    fn ensure_covers(&self, name: &ImageName) -> Result<(), CephError> {
        if name.original() != self.name {
            return Err(CephError::new(Errno::NOLCK, format_args!("change {name} under the lock on {}", self.name)));
        }
        Ok(())
    }
}
