//! Shrinks a trashed image that has no object map to nothing, so that librbd's purge finds no work.
//!
//! librbd would ask to remove every object that the image could have, and an OSD logs and
//! replicates even a removal that finds nothing. Looking for an object is only a read.

use super::encoding::Encoder;
use super::error::{Absent, CephResult};
use super::object::WriteOp;
use super::{Features, Header, ImageId, Pool, TrashEntry};

/// With these, an image is no more than its header and one object for each stretch of its size.
const PLAIN: Features = Features(Features::LAYERING.0 | Features::DEEP_FLATTEN.0);
/// For fewer, the extra steps cost more than they save.
const MIN_OBJECTS: u64 = 32;
const LOOKUPS_AT_ONCE: u64 = 64;
/// As librbd's default.
const REMOVALS_AT_ONCE: usize = 10;

fn objects_worth_looking_for(header: &Header) -> Option<u64> {
    let stands_alone = header.parent_pool.is_none() && header.data_pool.is_none() && !header.in_group;
    let is_plain = stands_alone && PLAIN.contains(header.features);
    Some(header.size.div_ceil(header.object_size)).filter(|count| is_plain && *count >= MIN_OBJECTS)
}

impl Pool {
    /// Says whether it did. It leaves alone what librbd would refuse to purge. `seen` is an earlier
    /// reading of the header.
    pub fn empty_if_plain(&self, entry: &TrashEntry, seen: &Header) -> CephResult<bool> {
        let id = &entry.id;
        if objects_worth_looking_for(seen).is_none() || !self.begin_purge(entry)? {
            return Ok(false);
        }
        // Read only now that nobody can restore it.
        let Some(count) = self.header(id, &[])?.as_ref().and_then(objects_worth_looking_for) else { return Ok(false) };
        if self.has_snapshots(id)? || self.has_watchers(id)? {
            return Ok(false);
        }
        self.remove_data(id, count)?;
        let shrink = WriteOp::new().assert_exists().call(c"rbd", c"set_size", &Encoder::default().u64(0));
        Ok(shrink.apply(self, &id.header_object(), format_args!("empty image {id}")).if_present()?.is_some())
    }

    fn remove_data(&self, id: &ImageId, count: u64) -> CephResult<()> {
        for first in (0..count).step_by(LOOKUPS_AT_ONCE as usize) {
            let names = (first..count.min(first + LOOKUPS_AT_ONCE)).map(|index| format!("rbd_data.{id}.{index:016x}"));
            for objects in self.existing(names.collect())?.chunks(REMOVALS_AT_ONCE) {
                self.remove_objects(objects)?;
            }
        }
        Ok(())
    }
}
