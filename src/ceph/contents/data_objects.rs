//! An image's data objects, seen without opening it: which of them exist, and when each has last changed.

use std::collections::BTreeMap;

use rustix::io::Errno;

use super::data::{Extent, merged};
use crate::ceph::error::{Absent, CephError, CephResult};
use crate::ceph::pool::Pool;
use crate::ceph::rados::encoding::{decode_string, decode_u64};
use crate::ceph::rbd::header::{Header, ImageId, damaged};

const LOOKUPS_AT_ONCE: u64 = 128;
/// An object map starts with a length, the head of a struct, and the number of its entries.
const MAP_COUNT_AT: usize = 10;
const MAP_ENTRIES_AT: usize = 18;
pub(in crate::ceph) const NONEXISTENT: u8 = 0;
pub(in crate::ceph) const EXISTS: u8 = 1;
pub(in crate::ceph) const EXISTS_CLEAN: u8 = 3;

/// For each object that exists, by its number, a value that changes when it is written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Versions(BTreeMap<u64, u64>);

impl Versions {
    /// The objects that `other` lacks, or has in another version.
    pub fn unlike<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = u64> {
        self.0.iter().filter(|(number, version)| other.0.get(number) != Some(version)).map(|(number, _)| *number)
    }

    pub fn objects(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }

    pub fn agrees_on(&self, other: &Self, object: u64) -> bool {
        self.0.get(&object) == other.0.get(&object)
    }

    /// Makes these differ from any that are read later.
    pub fn forget(&mut self, objects: impl IntoIterator<Item = u64>) {
        self.0.extend(objects.into_iter().map(|number| (number, u64::MAX)));
    }
}

impl Header {
    /// How many objects share one stretch of the image.
    fn objects_in_set(&self) -> u64 {
        self.striping.map_or(1, |striping| striping.count)
    }

    fn set_bytes(&self) -> u64 {
        self.object_size.saturating_mul(self.objects_in_set())
    }

    /// The objects that may hold a part of `extent`.
    pub fn objects_of(&self, extent: &Extent) -> std::ops::Range<u64> {
        let sets = extent.start / self.set_bytes()..extent.end.div_ceil(self.set_bytes());
        sets.start * self.objects_in_set()..sets.end * self.objects_in_set()
    }

    /// The stretches of the image that these objects hold a part of.
    pub fn extents_of(&self, objects: impl IntoIterator<Item = u64>) -> Vec<Extent> {
        merged(objects.into_iter().map(|number| self.extent_of(&(number..number + 1))).collect())
    }

    pub(in crate::ceph) fn extent_of(&self, objects: &std::ops::Range<u64>) -> Extent {
        let sets = objects.start / self.objects_in_set()..objects.end.div_ceil(self.objects_in_set());
        sets.start * self.set_bytes()..sets.end * self.set_bytes()
    }

    /// As `rbd du` counts an object: whole, up to the end of an image of `size`.
    pub fn bytes_of(&self, object: u64, size: u64) -> u64 {
        let start = (object / self.objects_in_set()).saturating_mul(self.set_bytes());
        size.saturating_sub(start).min(self.set_bytes()).div_ceil(self.objects_in_set())
    }
}

impl Pool {
    /// Where an image of this pool has its data.
    pub fn data_pool_of(&self, header: &Header) -> CephResult<Self> {
        let Some(number) = header.data_pool else { return Ok(self.clone()) };
        Self::by_number(self.cluster(), number, self.namespace())?.ok_or_else(data_pool_is_gone)
    }

    /// Asks for each object that an image of `size` could have: in a snapshot, or else as it is now.
    pub fn object_versions(&self, header: &Header, snapshot: Option<u64>, size: u64) -> CephResult<Versions> {
        let prefix = header.object_prefix.as_ref().ok_or_else(|| damaged("the prefix of an image's objects"))?;
        let mut pool = self.data_pool_of(header)?;
        if let Some(number) = snapshot {
            pool = pool.at_snapshot(number)?.ok_or_else(data_pool_is_gone)?;
        }
        let (count, mut versions) = (header.objects_of(&(0..size)).end, Versions::default());
        for first in (0..count).step_by(LOOKUPS_AT_ONCE as usize) {
            let numbers = first..count.min(first + LOOKUPS_AT_ONCE);
            let names: Vec<_> = numbers.clone().map(|number| format!("{prefix}.{number:016x}")).collect();
            versions.0.extend(numbers.zip(pool.versions(&names)?).filter_map(|(number, found)| Some((number, found?))));
        }
        Ok(versions)
    }

    /// The same from one read of the object map, for an image with fast-diff. `earlier` is what this has given for the
    /// snapshot before. `None` if there is no such map.
    pub fn mapped_versions(
        &self,
        (id, header): (&ImageId, &Header),
        snapshot: Option<u64>,
        size: u64,
        earlier: &Versions,
    ) -> CephResult<Option<Versions>> {
        let bytes = self.read_object_map(id, snapshot, header.objects_of(&(0..size)).end)?;
        Ok(bytes.and_then(|bytes| decode_object_map(&bytes, earlier, snapshot.unwrap_or(u64::MAX))))
    }

    /// A value that changes whenever the image's object map is written. `None` if the image has no object map.
    pub fn object_map_version(&self, id: &ImageId) -> CephResult<Option<u64>> {
        Ok(self.versions(&[object_map_name(id, None)])?.pop().flatten())
    }

    /// As far as its first `count` entries.
    pub(in crate::ceph) fn read_object_map(
        &self,
        id: &ImageId,
        snapshot: Option<u64>,
        count: u64,
    ) -> CephResult<Option<Vec<u8>>> {
        let object = object_map_name(id, snapshot);
        let length = MAP_ENTRIES_AT + count.div_ceil(4) as usize;
        self.read_object(&object, length, format_args!("read {object}")).if_present()
    }

    /// The number and the size of each snapshot, oldest first. Hidden ones count too.
    pub fn snapshot_sizes(&self, id: &ImageId) -> CephResult<Vec<(u64, u64)>> {
        let action = format!("read the snapshots of image {id}");
        let entries = self.read_omap_prefix(&id.header_object(), "snapshot_", action).if_present()?.unwrap_or_default();
        entries.values().map(|entry| decode_snapshot(entry).ok_or_else(|| damaged(id.header_object()))).collect()
    }
}

fn object_map_name(id: &ImageId, snapshot: Option<u64>) -> String {
    match snapshot {
        Some(number) => format!("rbd_object_map.{id}.{number:016x}"),
        None => format!("rbd_object_map.{id}"),
    }
}

fn data_pool_is_gone() -> CephError {
    CephError::new(Errno::NOENT, "open an image's data pool")
}

/// How many entries an object map has, and the number and state of each that may be in use.
pub(in crate::ceph) fn object_states(bytes: &[u8]) -> Option<(u64, impl Iterator<Item = (u64, u8)>)> {
    let count = decode_u64(bytes.get(MAP_COUNT_AT..)?)?;
    let used = (0..).zip(bytes.get(MAP_ENTRIES_AT..)?).filter(|(_, byte)| **byte != 0);
    // Each entry has two bits, from the high end of a byte.
    let states = used.flat_map(|(at, byte): (u64, _)| (0..4).map(move |nth| (4 * at + nth, byte >> (6 - 2 * nth) & 3)));
    Some((count, states.take_while(move |(number, _)| *number < count)))
}

/// What has been written since `earlier` gets `version`.
pub(in crate::ceph) fn decode_object_map(bytes: &[u8], earlier: &Versions, version: u64) -> Option<Versions> {
    let entry = |(number, state): (u64, u8)| {
        let kept = earlier.0.get(&number).filter(|_| state == EXISTS_CLEAN);
        (state != NONEXISTENT).then(|| (number, kept.copied().unwrap_or(version)))
    };
    Some(Versions(object_states(bytes)?.1.filter_map(entry).collect()))
}

/// After the head of the struct come the number, the name and the size, in every version.
pub(in crate::ceph) fn decode_snapshot(entry: &[u8]) -> Option<(u64, u64)> {
    let (number, named) = (decode_u64(entry.get(6..)?)?, entry.get(14..)?);
    Some((number, decode_u64(named.get(4 + decode_string(named)?.len()..)?)?))
}
