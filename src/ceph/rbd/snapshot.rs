//! The snapshots of an open image.

use std::ffi::c_int;
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use serde_json::json;

use super::image::Image;
use crate::ceph::error::{Absent, CephResult, c_string, owned_string};
use crate::ceph::ffi::{self, with_growing_buffer};
use crate::ceph::rados::encoding::decode_u64;
use crate::ceph::{ImageId, Pool};
use crate::error::Result;
use crate::id::PoolNumber;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SnapshotKind {
    User,
    Group,
    /// Removed, but kept by RBD for its clones.
    Trashed,
    Mirror,
    Unknown,
}

#[derive(Clone, Debug)]
pub struct RbdSnapshot {
    /// Later snapshots have higher ones.
    pub number: u64,
    pub name: String,
    pub size: u64,
    pub kind: SnapshotKind,
}

impl Image {
    /// Oldest first.
    pub fn snapshots(&self) -> CephResult<Vec<RbdSnapshot>> {
        let (status, mut raw) = with_growing_buffer(|buffer, count| {
            let mut room = c_int::try_from(*count).unwrap_or(c_int::MAX);
            // SAFETY: the buffer has at least `room` entries. The count stays as it is, which
            // keeps the entry that ends the list.
            unsafe { ffi::rbd_snap_list(self.raw, buffer, &raw mut room) }
        });
        let count = self.check(status, "list the snapshots of")?;
        // SAFETY: librbd filled `count` entries and an empty one. The names are copied, then freed once.
        let listed: Vec<(u64, String, u64)> = unsafe {
            let listed = raw.iter().take(count).map(|entry| (entry.id, owned_string(entry.name), entry.size)).collect();
            ffi::rbd_snap_list_end(raw.as_mut_ptr());
            listed
        };
        let describe = |(number, name, size)| {
            self.kind_of(number).map(|kind| Some(RbdSnapshot { number, name, size, kind: kind? }))
        };
        listed.into_iter().filter_map(|entry| describe(entry).transpose()).collect()
    }

    /// `None` for one that has just been removed.
    fn kind_of(&self, number: u64) -> CephResult<Option<SnapshotKind>> {
        let mut kind = 0;
        // SAFETY: the image is open and the out-pointer valid.
        let status = unsafe { ffi::rbd_snap_get_namespace_type(self.raw, number, &raw mut kind) };
        Ok(self.check(status, "read a snapshot of").if_present()?.map(|_| match kind {
            ffi::RBD_SNAP_NAMESPACE_TYPE_USER => SnapshotKind::User,
            ffi::RBD_SNAP_NAMESPACE_TYPE_GROUP => SnapshotKind::Group,
            ffi::RBD_SNAP_NAMESPACE_TYPE_TRASH => SnapshotKind::Trashed,
            ffi::RBD_SNAP_NAMESPACE_TYPE_MIRROR => SnapshotKind::Mirror,
            _ => SnapshotKind::Unknown,
        }))
    }

    pub fn snapshot_time(&self, snapshot: &RbdSnapshot) -> CephResult<SystemTime> {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the image is open and the out-pointer valid. librbd aborts on an unknown
        // number; the list that this one is from does not change on an image from `peek`.
        let status = unsafe { ffi::rbd_snap_get_timestamp(self.raw, snapshot.number, &raw mut time) };
        self.check(status, "date a snapshot of")?;
        let since_epoch = Duration::new(time.tv_sec.try_into().unwrap_or(0), time.tv_nsec.try_into().unwrap_or(0));
        Ok(SystemTime::UNIX_EPOCH + since_epoch)
    }

    pub fn create_snapshot(&self, name: &str) -> CephResult<()> {
        let name = c_string(name)?;
        // SAFETY: the image is open, and the name outlives the call.
        self.change(|| unsafe { ffi::rbd_snap_create(self.raw, name.as_ptr()) }, "snapshot")
    }

    /// RBD keeps a snapshot that has clones out of sight, until the last of them goes.
    pub fn remove_snapshot(&self, snapshot: &RbdSnapshot) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_snap_remove_by_id(self.raw, snapshot.number) }, "remove a snapshot of")
    }

    /// From now on, reads, diffs and children are this snapshot's.
    pub fn select(&mut self, snapshot: &RbdSnapshot) -> CephResult<()> {
        // SAFETY: the image is open.
        self.check(unsafe { ffi::rbd_snap_set_by_id(self.raw, snapshot.number) }, "open a snapshot of")?;
        self.selected = Some(snapshot.number);
        Ok(())
    }
}

#[derive(Deserialize)]
struct OsdMap {
    removed_snaps_queue: Vec<TrimQueue>,
}

#[derive(Deserialize)]
struct TrimQueue {
    pool: u32,
    snaps: Vec<Numbers>,
}

#[derive(Deserialize)]
struct Numbers {
    begin: u64,
    length: u64,
}

impl Pool {
    /// Whether the OSDs may still be trimming a snapshot that the image had later than `snapshot`.
    /// Numbers are the pool's, so it may as well have been another image's.
    pub fn is_trimming_after(
        &self,
        id: &ImageId,
        data_pool: Option<PoolNumber>,
        snapshot: &RbdSnapshot,
    ) -> Result<bool> {
        let header =
            self.read_omap_keys(&id.header_object(), &["snap_seq"], format_args!("read the header of image {id}"))?;
        let last = header.values().find_map(|bytes| decode_u64(bytes)).unwrap_or(u64::MAX);
        if last <= snapshot.number {
            return Ok(false);
        }
        let map: OsdMap = self.cluster().monitor_command(&json!({"prefix": "osd dump", "format": "json"}))?;
        let queues =
            map.removed_snaps_queue.iter().filter(|queue| PoolNumber(queue.pool) == data_pool.unwrap_or(self.number()));
        Ok(queues
            .flat_map(|queue| &queue.snaps)
            .any(|run| run.begin <= last && run.begin.saturating_add(run.length) > snapshot.number))
    }
}
