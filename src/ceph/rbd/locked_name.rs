//! The only way to change an image by its name.
//!
//! A name may come to mean another image at any time, and librbd cannot be told which one is meant. So these steps
//! exist only on the holder of the name's lock, and go through that lock's connection, which a successor fences.

use std::time::Duration;

use rustix::io::Errno;

use crate::ceph::error::{CephError, CephResult};
use crate::ceph::{ImageId, Layout, NameLock, Pool, RbdSnapshot, Template};
use crate::error::Result;
use crate::id::ImageName;

/// A volume's name in one pool, with the names of its tombstones.
pub struct LockedName {
    lock: NameLock,
    name: ImageName,
}

impl LockedName {
    /// `name` may be a tombstone's.
    pub fn take(pool: &Pool, name: &ImageName) -> Result<Self> {
        Self::take_within(NameLock::PATIENCE, pool, name)
    }

    pub fn take_within(patience: Duration, pool: &Pool, name: &ImageName) -> Result<Self> {
        let name = name.original();
        Ok(Self { lock: NameLock::take_within(patience, pool, name.as_str())?, name })
    }

    pub fn pool(&self) -> &Pool {
        self.lock.pool()
    }

    /// See [`NameLock::confirm`].
    pub fn confirm(&self) -> Result<()> {
        self.lock.confirm()
    }

    pub fn create_image(&self, size: u64, layout: &Layout) -> CephResult<()> {
        self.pool().create_image(&self.name, size, layout)
    }

    /// Under a name that is derived from this one.
    pub fn create_image_named(&self, name: &ImageName, size: u64, layout: &Layout) -> CephResult<()> {
        self.pool().create_image(self.covered(name)?, size, layout)
    }

    /// Claims the name for an image whose header is then written by its ID.
    pub fn begin_image(&self, size: u64, template: Template) -> CephResult<ImageId> {
        self.pool().begin_image(&self.name, size, template)
    }

    pub fn clone_image(&self, parent: (&Pool, &ImageName), snapshot: &RbdSnapshot, layout: &Layout) -> CephResult<()> {
        self.pool().clone_image(&self.name, parent, snapshot, layout)
    }

    pub fn rename_image(&self, old: &ImageName, new: &ImageName) -> CephResult<()> {
        self.pool().rename_image(self.covered(old)?, self.covered(new)?)
    }

    /// From this name to another that is locked too.
    pub fn rename_image_to(&self, other: &Self) -> CephResult<()> {
        self.pool().rename_image(&self.name, &other.name)
    }

    pub fn move_to_trash(&self, name: &ImageName, keep: Duration) -> CephResult<()> {
        self.pool().move_to_trash(self.covered(name)?, keep)
    }

    /// Without librbd, for an image that has no snapshot, mirror, group, journal or lock owner.
    pub fn move_bare_to_trash(&self, name: &ImageName, id: &ImageId, keep: Duration) -> CephResult<()> {
        self.pool().move_bare_to_trash(self.covered(name)?, id, keep)
    }

    pub fn restore_from_trash(&self, id: &ImageId, name: &ImageName) -> CephResult<()> {
        self.pool().restore_from_trash(id, self.covered(name)?)
    }

    pub fn remove_image(&self, name: &ImageName) -> CephResult<()> {
        self.pool().remove_image(self.covered(name)?)
    }

    /// Removes what a rename that was cut short has left of the name. Says whether there was anything.
    pub fn clear_stale_name(&self, name: &ImageName) -> CephResult<bool> {
        self.pool().clear_stale_name(self.covered(name)?)
    }

    fn covered<'a>(&self, name: &'a ImageName) -> CephResult<&'a ImageName> {
        let refusal = || CephError::new(Errno::NOLCK, format_args!("change {name} under the lock on {}", self.name));
        if name.original() == self.name { Ok(name) } else { Err(refusal()) }
    }
}
