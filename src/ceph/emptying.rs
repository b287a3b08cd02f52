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

/// The objects that an image could have.
struct DataObjects {
    prefix: String,
    count: u64,
}

impl DataObjects {
    fn if_worth_looking_for(header: &Header) -> Option<Self> {
        let stands_alone = header.parent_pool.is_none() && header.data_pool.is_none() && !header.in_group;
        let (prefix, count) = (header.object_prefix.clone()?, header.size.div_ceil(header.object_size));
        (stands_alone && PLAIN.contains(header.features) && count >= MIN_OBJECTS).then_some(Self { prefix, count })
    }
}

impl Pool {
    /// Says whether it did. It leaves alone what librbd would refuse to purge. `seen` is an earlier
    /// reading of the header.
    pub fn empty_if_plain(&self, entry: &TrashEntry, seen: &Header) -> CephResult<bool> {
        let id = &entry.id;
        if DataObjects::if_worth_looking_for(seen).is_none() || !self.begin_purge(entry)? {
            return Ok(false);
        }
        // Read only now that nobody can restore it. After an error too it is librbd's turn, which
        // makes an image that it cannot purge restorable again.
        let Ok(Some(objects)) = self.unused_data(id) else { return Ok(false) };
        self.remove_data(&objects)?;
        let shrink = WriteOp::new().assert_exists().call(c"rbd", c"set_size", &Encoder::default().u64(0));
        Ok(shrink.apply(self, &id.header_object(), format_args!("empty image {id}")).if_present()?.is_some())
    }

    fn unused_data(&self, id: &ImageId) -> CephResult<Option<DataObjects>> {
        let Some(objects) = self.header(id, &[])?.as_ref().and_then(DataObjects::if_worth_looking_for) else {
            return Ok(None);
        };
        Ok((!self.has_snapshots(id)? && !self.has_watchers(id)?).then_some(objects))
    }

    fn remove_data(&self, DataObjects { prefix, count }: &DataObjects) -> CephResult<()> {
        for first in (0..*count).step_by(LOOKUPS_AT_ONCE as usize) {
            let names = (first..(first + LOOKUPS_AT_ONCE).min(*count)).map(|index| format!("{prefix}.{index:016x}"));
            for objects in self.existing(names.collect())?.chunks(REMOVALS_AT_ONCE) {
                self.remove_objects(objects)?;
            }
        }
        Ok(())
    }
}
