//! The calls that create, rename, trash or remove an image by its name.
//!
//! A name may come to mean another image at any time, and librbd cannot be told which image is meant. Other modules can
//! therefore make these calls only through a lock, whose connection the next holder of the lock fences. The caller
//! decides which lock covers which names.

use std::time::Duration;

use crate::ceph::error::CephResult;
use crate::ceph::{ImageId, ImageTemplate, Layout, Pool, PoolLock, RbdSnapshot};
use crate::id::ImageName;

impl PoolLock {
    pub fn create_image(&self, name: &ImageName, size: u64, layout: &Layout) -> CephResult<()> {
        self.pool().create_image(name, size, layout)
    }

    pub fn begin_image(&self, name: &ImageName, size: u64, template: ImageTemplate) -> CephResult<ImageId> {
        self.pool().begin_image(name, size, template)
    }

    pub fn clone_image(
        &self,
        name: &ImageName,
        parent: (&Pool, &ImageName),
        snapshot: &RbdSnapshot,
        layout: &Layout,
    ) -> CephResult<()> {
        self.pool().clone_image(name, parent, snapshot, layout)
    }

    pub fn rename_image(&self, old: &ImageName, new: &ImageName) -> CephResult<()> {
        self.pool().rename_image(old, new)
    }

    pub fn move_to_trash(&self, name: &ImageName, keep: Duration) -> CephResult<()> {
        self.pool().move_to_trash(name, keep)
    }

    pub fn move_bare_to_trash(&self, name: &ImageName, id: &ImageId, keep: Duration) -> CephResult<()> {
        self.pool().move_bare_to_trash(name, id, keep)
    }

    pub fn restore_from_trash(&self, id: &ImageId, name: &ImageName) -> CephResult<()> {
        self.pool().restore_from_trash(id, name)
    }

    pub fn remove_image(&self, name: &ImageName) -> CephResult<()> {
        self.pool().remove_image(name)
    }

    pub fn clear_stale_name(&self, name: &ImageName) -> CephResult<bool> {
        self.pool().clear_stale_name(name)
    }
}
