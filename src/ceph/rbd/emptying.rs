//! Purges a trashed image at a cost that follows its data, in steps that librbd can go on from.
//!
//! librbd goes through every object that the image could have. Without an object map it asks to remove each, and an OSD
//! logs and replicates even a removal that finds nothing. A clone is only shrunk to nothing, and librbd detaches it.

use crate::ceph::error::{Absent, CephResult};
use crate::ceph::rados::encoding::Encoder;
use crate::ceph::rados::object::WriteOp;
use crate::ceph::{Features, Header, ImageId, Pool, TrashEntry};

/// With these, an image is no more than its header, its object map and its data.
const PLAIN: Features = Features(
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
/// As librbd's default.
const REMOVALS_AT_ONCE: usize = 10;

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Emptied {
    No,
    /// The rest is librbd's to do.
    OfData,
    Wholly,
}

fn is_plain(header: &Header) -> bool {
    PLAIN.contains(header.features) && !header.in_group
}

impl Pool {
    /// It leaves alone what librbd would refuse to purge. `seen` is an earlier reading of the header.
    pub fn empty_if_plain(&self, entry: &TrashEntry, seen: &Header) -> CephResult<Emptied> {
        let id = &entry.id;
        if !is_plain(seen) || !self.begin_purge(entry)? {
            return Ok(Emptied::No);
        }
        // Read only now that nobody can restore it. After an error too it is librbd's turn, which
        // makes an image that it cannot purge restorable again.
        let Ok(Some((header, data_pool))) = self.unused(id) else { return Ok(Emptied::No) };
        let Some(prefix) = &header.object_prefix else { return Ok(Emptied::No) };
        let name = |number| format!("{prefix}.{number:016x}");
        match self.known_objects((id, &header), None, header.size)? {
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
            return Ok(Emptied::OfData);
        }
        // The map first: without it a retry asks for the data, and without the header it may not know the image.
        if header.features.contains(Features::OBJECT_MAP) {
            self.remove_objects(&[format!("rbd_object_map.{id}")])?;
        }
        self.remove_objects(&[id.header_object()])?;
        self.end_purge(id).map(|()| Emptied::Wholly)
    }

    /// Its header and the pool of its data. A lock's owner may be alive without a watch, and librbd fences it.
    fn unused(&self, id: &ImageId) -> CephResult<Option<(Header, Self)>> {
        let Some(header) = self.header(id, &[])?.filter(is_plain) else { return Ok(None) };
        let is_locked = header.features.contains(Features::EXCLUSIVE_LOCK) && self.lock_owner(id)?.is_some();
        if is_locked || self.has_snapshots(id)? || self.has_watchers(id)? || self.is_mirrored(id)? {
            return Ok(None);
        }
        self.data_pool_of(&header).map(|data_pool| Some((header, data_pool)))
    }

    fn remove_all(&self, mut names: impl Iterator<Item = String>) -> CephResult<()> {
        loop {
            match Vec::from_iter(names.by_ref().take(REMOVALS_AT_ONCE)) {
                batch if batch.is_empty() => return Ok(()),
                batch => self.remove_objects(&batch)?,
            }
        }
    }
}
