//! Purges a trashed image at a cost that depends on its data and not on its size. librbd can continue the purge after
//! any step.
//!
//! librbd goes through every object that the image could have. Without an object map it sends a removal for each
//! object, and an OSD logs and replicates even a removal that finds nothing. For a clone, this module removes the data
//! and sets the size to zero, and leaves it to librbd to detach the clone from its parent.

use crate::ceph::error::{Absent, CephResult};
use crate::ceph::rados::encoding::Encoder;
use crate::ceph::rados::object::WriteOp;
use crate::ceph::{Features, ImageHeader, ImageId, Pool, TrashEntry};

/// An image that has only these features consists of nothing but its header, its object map and its data objects.
const PLAIN_FEATURES: Features = Features(
    Features::LAYERING.0
        | Features::STRIPING.0
        | Features::EXCLUSIVE_LOCK.0
        | Features::OBJECT_MAP.0
        | Features::FAST_DIFF.0
        | Features::DEEP_FLATTEN.0
        | Features::DATA_POOL.0
        | Features::OPERATIONS.0,
);
const LOOKUPS_AT_ONCE: usize = 64;
/// The number of concurrent removals, which equals librbd's default.
const REMOVALS_AT_ONCE: usize = 10;

/// How much of a trashed image [`Pool::empty_if_plain`] has removed.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum PurgeProgress {
    /// Nothing was removed, so librbd must do the whole purge.
    NotStarted,
    /// The data was removed, and librbd must do the rest of the purge.
    DataRemoved,
    /// The image and its trash entry are gone.
    Finished,
}

fn is_plain(header: &ImageHeader) -> bool {
    PLAIN_FEATURES.contains(header.features) && !header.in_group
}

impl Pool {
    /// Purges as much of a trashed image as is possible without librbd. An image that librbd would refuse to purge
    /// keeps its data. `seen` is a header that the caller has read earlier.
    pub fn empty_if_plain(&self, entry: &TrashEntry, seen: &ImageHeader) -> CephResult<PurgeProgress> {
        let id = &entry.id;
        if !is_plain(seen) || !self.begin_purge(entry)? {
            return Ok(PurgeProgress::NotStarted);
        }
        // The image is checked only now, when nobody can restore it any more. After an error, too, the purge is left to
        // librbd, which makes the image restorable again if it cannot purge the image.
        let Ok(Some((header, data_pool))) = self.header_and_data_pool_if_unused(id) else {
            return Ok(PurgeProgress::NotStarted);
        };
        let Some(prefix) = &header.object_prefix else { return Ok(PurgeProgress::NotStarted) };

        let name = |number| format!("{prefix}.{number:016x}");
        match self.known_objects(id, &header, None, header.size)? {
            Some(objects) => data_pool.remove_all(objects.into_iter().flatten().map(name))?,
            None => {
                let all = header.objects_of(&(0..header.size));
                for first in all.clone().step_by(LOOKUPS_AT_ONCE) {
                    let names = (first..all.end).take(LOOKUPS_AT_ONCE).map(name).collect();
                    data_pool.remove_all(data_pool.existing(names)?.into_iter())?;
                }
            }
        }

        if header.parent_pool.is_some() {
            let shrink = WriteOp::new().assert_exists().call(c"rbd", c"set_size", &Encoder::default().u64(0));
            shrink.apply(self, &id.header_object(), format_args!("empty image {id}")).if_present()?;
            return Ok(PurgeProgress::DataRemoved);
        }

        // The object map is removed before the header. A retry can find the data without the object map, but may not
        // recognize the image without the header.
        if header.features.contains(Features::OBJECT_MAP) {
            self.remove_objects(&[format!("rbd_object_map.{id}")])?;
        }
        self.remove_objects(&[id.header_object()])?;
        self.end_purge(id)?;
        Ok(PurgeProgress::Finished)
    }

    /// Returns the image's header and data pool, if the image is plain and has no lock owner, snapshot, watcher or
    /// mirroring. The owner of an exclusive lock may be alive without a watch, so a locked image is left to librbd.
    fn header_and_data_pool_if_unused(&self, id: &ImageId) -> CephResult<Option<(ImageHeader, Self)>> {
        let Some(header) = self.header(id, &[])? else { return Ok(None) };
        if !is_plain(&header) {
            return Ok(None);
        }
        let is_locked = header.features.contains(Features::EXCLUSIVE_LOCK) && self.lock_owner(id)?.is_some();
        if is_locked || self.has_snapshots(id)? || self.has_watchers(id)? || self.is_mirrored(id)? {
            return Ok(None);
        }

        let data_pool = self.data_pool_of(&header)?;
        Ok(Some((header, data_pool)))
    }

    fn remove_all(&self, mut names: impl Iterator<Item = String>) -> CephResult<()> {
        loop {
            let batch: Vec<String> = names.by_ref().take(REMOVALS_AT_ONCE).collect();
            if batch.is_empty() {
                return Ok(());
            }
            self.remove_objects(&batch)?;
        }
    }
}
