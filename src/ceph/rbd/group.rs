//! RBD groups. librbd snapshots all images of a group at one instant, by holding the exclusive lock of each image.

use rustix::io::Errno;

use super::header::{ImageId, damaged};
use super::snapshot::{RbdSnapshot, SnapshotKind};
use crate::ceph::error::{Absent, CephResult, c_string};
use crate::ceph::ffi;
use crate::ceph::pool::Pool;
use crate::ceph::rados::encoding::{Encoder, decode_string};
use crate::ceph::rados::object::WriteOp;
use crate::error::Result;
use crate::id::{ImageName, PoolNumber};

pub struct Group {
    pool: Pool,
    name: ImageName,
    id: String,
}

impl Group {
    pub fn create(pool: &Pool, name: &ImageName) -> CephResult<Self> {
        let c_name = c_string(name.as_str())?;
        // SAFETY: the context and the name outlive the call.
        let call = || unsafe { ffi::rbd_group_create(pool.raw(), c_name.as_ptr()) };
        pool.change(call, format_args!("create group {name}"))?;
        Self::find(pool, name)?.ok_or_else(|| damaged("the directory of groups"))
    }

    pub fn find(pool: &Pool, name: &ImageName) -> CephResult<Option<Self>> {
        let action = format!("look up group {name}");
        let entry = pool.read_omap_keys("rbd_group_directory", &[&format!("name_{name}")], action).if_present()?;
        let Some(value) = entry.unwrap_or_default().into_values().next() else { return Ok(None) };
        let id = decode_string(&value).ok_or_else(|| damaged(name))?;
        Ok(Some(Self { pool: pool.clone(), name: name.clone(), id }))
    }

    fn header_object(&self) -> String {
        format!("rbd_group_header.{}", self.id)
    }

    fn change(&self, call: impl FnOnce() -> std::ffi::c_int, action: &str) -> CephResult<()> {
        self.pool.change(call, format_args!("{action} group {}", self.name))
    }

    /// Reads a key that the driver keeps in the group's header, and that is removed with the group. The value is empty
    /// if the key is missing.
    pub fn read_value(&self, key: &str) -> CephResult<Vec<u8>> {
        self.pool.read_value(&self.header_object(), key)
    }

    /// Sets a key in the group's header. Fails with ECANCELED unless the key's value is still `old`.
    pub fn swap_value(&self, key: &str, old: &[u8], new: &[u8]) -> CephResult<()> {
        let op = WriteOp::new().assert_exists().assert_omap(key, old)?.set_omap(key, new)?;
        op.apply(&self.pool, &self.header_object(), format_args!("write the record of group {}", self.name))
    }

    /// Returns the pool and the ID of each image in the group.
    pub fn members(&self) -> CephResult<Vec<(PoolNumber, ImageId)>> {
        let keys =
            self.pool.read_omap_prefix(&self.header_object(), "image_", format_args!("list group {}", self.name))?;
        let parse = |key: &str| {
            let (pool, id) = key.split_once('_')?;
            Some((PoolNumber(u32::from_str_radix(pool, 16).ok()?), ImageId::new(id)))
        };
        keys.keys().map(|key| parse(key).ok_or_else(|| damaged(&self.name))).collect()
    }

    pub fn add(&self, pool: &Pool, image: &ImageName) -> CephResult<()> {
        let group = c_string(self.name.as_str())?;
        let image = c_string(image.as_str())?;
        // SAFETY: both contexts and both names outlive the call.
        self.change(
            || unsafe { ffi::rbd_group_image_add(self.pool.raw(), group.as_ptr(), pool.raw(), image.as_ptr()) },
            "add an image to",
        )
    }

    /// Takes an image out of the group. The image keeps its snapshots.
    pub fn release(&self, pool: &Pool, image: &ImageId) -> CephResult<()> {
        let group = c_string(self.name.as_str())?;
        let image = c_string(image.as_str())?;
        // SAFETY: both contexts and both strings outlive the call.
        let call = || unsafe {
            ffi::rbd_group_image_remove_by_id(self.pool.raw(), group.as_ptr(), pool.raw(), image.as_ptr())
        };
        match self.change(call, "take an image from") {
            // The image is in another group by now.
            Err(cause) if cause.errno == Errno::BADF => Ok(()),
            released => released,
        }
    }

    pub fn snapshot(&self, name: &str) -> CephResult<()> {
        let group = c_string(self.name.as_str())?;
        let name = c_string(name)?;
        // SAFETY: the context and both names outlive the call.
        self.change(
            || unsafe { ffi::rbd_group_snap_create(self.pool.raw(), group.as_ptr(), name.as_ptr()) },
            "snapshot",
        )
    }

    /// Returns true if the snapshot is part of a snapshot of this group. librbd names such a snapshot
    /// `.group.<pool>_<group>_<snapshot>`.
    pub fn owns_snapshot(&self, snapshot: &RbdSnapshot) -> bool {
        snapshot.kind == SnapshotKind::Group && snapshot.name.split('_').nth(1) == Some(&self.id)
    }

    /// Removes a group whose members' snapshots are already gone.
    ///
    /// librbd would open each former member to remove its snapshots, and would fail on a member that has been purged.
    /// So this first removes the group snapshots from the group's header.
    pub fn remove(self) -> CephResult<()> {
        let header = self.header_object();
        let action = format!("empty group {}", self.name);
        let snapshots = self.pool.read_omap_prefix(&header, "snapshot_", &action).if_present()?.unwrap_or_default();
        for id in snapshots.keys() {
            let op = WriteOp::new().call(c"rbd", c"group_snap_remove", &Encoder::default().string(id));
            op.apply(&self.pool, &header, &action)?;
        }
        self.remove_through_librbd()
    }

    /// Removes the group and its snapshots, but not its images. librbd takes each image's exclusive lock to remove the
    /// snapshots.
    pub fn remove_with_snapshots(self) -> Result<()> {
        for (number, image) in self.members().if_present()?.unwrap_or_default() {
            if let Some(pool) = Pool::by_number(self.pool.cluster(), number, self.pool.namespace())? {
                pool.ensure_lock_can_be_taken(&image)?;
            }
        }
        Ok(self.remove_through_librbd()?)
    }

    fn remove_through_librbd(self) -> CephResult<()> {
        let name = c_string(self.name.as_str())?;
        // SAFETY: the context and the name outlive the call.
        self.change(|| unsafe { ffi::rbd_group_remove(self.pool.raw(), name.as_ptr()) }, "remove")
    }
}
