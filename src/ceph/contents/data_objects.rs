//! Finds out which data objects of an image exist and which have changed, without opening the image.

use std::collections::BTreeMap;

use rustix::io::Errno;

use super::data::{Extent, merged};
use crate::ceph::error::{Absent, CephError, CephResult};
use crate::ceph::pool::Pool;
use crate::ceph::rados::encoding::{decode_string, decode_u64};
use crate::ceph::rbd::header::{ImageHeader, ImageId, damaged};

const LOOKUPS_AT_ONCE: u64 = 128;
/// The offset of the number of entries in an object map. A length and a struct header come before that number.
const MAP_COUNT_AT: usize = 10;
const MAP_ENTRIES_AT: usize = 18;
/// The state in an object map of an object that does not exist.
pub(in crate::ceph) const NONEXISTENT: u8 = 0;
/// The state of an object that exists and may have been written since the last snapshot.
pub(in crate::ceph) const EXISTS: u8 = 1;
/// The state of an object that exists and has not been written since the last snapshot.
pub(in crate::ceph) const EXISTS_CLEAN: u8 = 3;

/// Maps the number of each existing object to a version, which changes when the object is written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObjectVersions(BTreeMap<u64, u64>);

impl ObjectVersions {
    /// Returns the numbers of the objects that `other` lacks, or has in another version.
    pub fn differing_from<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = u64> {
        self.0.iter().filter(|(number, version)| other.0.get(number) != Some(version)).map(|(number, _)| *number)
    }

    pub fn objects(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }

    /// Returns true if both maps have the object in the same version, or if both lack the object.
    pub fn agrees_on(&self, other: &Self, object: u64) -> bool {
        self.0.get(&object) == other.0.get(&object)
    }

    /// Gives these objects an invalid version, so that they count as changed in any later comparison.
    pub fn invalidate(&mut self, objects: impl IntoIterator<Item = u64>) {
        self.0.extend(objects.into_iter().map(|number| (number, u64::MAX)));
    }
}

impl ImageHeader {
    /// Returns the number of objects in an object set. Striping spreads one range of the image over the objects of a
    /// set.
    fn objects_in_set(&self) -> u64 {
        self.striping.map_or(1, |striping| striping.count)
    }

    fn set_bytes(&self) -> u64 {
        self.object_size.saturating_mul(self.objects_in_set())
    }

    /// Returns the numbers of the objects that may hold a part of `extent`.
    pub fn objects_of(&self, extent: &Extent) -> std::ops::Range<u64> {
        let sets = extent.start / self.set_bytes()..extent.end.div_ceil(self.set_bytes());
        sets.start * self.objects_in_set()..sets.end * self.objects_in_set()
    }

    /// Returns the extents of the image that these objects hold a part of.
    pub fn extents_of(&self, objects: impl IntoIterator<Item = u64>) -> Vec<Extent> {
        merged(objects.into_iter().map(|number| self.extent_of(&(number..number + 1))).collect())
    }

    pub(in crate::ceph) fn extent_of(&self, objects: &std::ops::Range<u64>) -> Extent {
        let sets = objects.start / self.objects_in_set()..objects.end.div_ceil(self.objects_in_set());
        sets.start * self.set_bytes()..sets.end * self.set_bytes()
    }

    /// Returns the size of an object as `rbd du` counts it. The object counts as full, up to the end of an image of
    /// `size` bytes.
    pub fn bytes_of(&self, object: u64, size: u64) -> u64 {
        let start = (object / self.objects_in_set()).saturating_mul(self.set_bytes());
        size.saturating_sub(start).min(self.set_bytes()).div_ceil(self.objects_in_set())
    }
}

impl Pool {
    /// Returns the pool that holds the data objects of an image in this pool.
    pub fn data_pool_of(&self, header: &ImageHeader) -> CephResult<Self> {
        let Some(number) = header.data_pool else { return Ok(self.clone()) };
        Self::by_number(self.cluster(), number, self.namespace())?.ok_or_else(data_pool_is_gone)
    }

    /// Asks the OSDs for the version of each object that an image of `size` bytes could have. With `snapshot`, the
    /// objects are read as they were in that snapshot.
    pub fn object_versions(
        &self,
        header: &ImageHeader,
        snapshot: Option<u64>,
        size: u64,
    ) -> CephResult<ObjectVersions> {
        let prefix = header.object_prefix.as_ref().ok_or_else(|| damaged("the prefix of an image's objects"))?;
        let mut pool = self.data_pool_of(header)?;
        if let Some(number) = snapshot {
            pool = pool.at_snapshot(number)?.ok_or_else(data_pool_is_gone)?;
        }

        let count = header.objects_of(&(0..size)).end;
        let mut versions = ObjectVersions::default();
        for first in (0..count).step_by(LOOKUPS_AT_ONCE as usize) {
            let numbers = first..count.min(first + LOOKUPS_AT_ONCE);
            let names: Vec<_> = numbers.clone().map(|number| format!("{prefix}.{number:016x}")).collect();
            for (number, found) in numbers.zip(pool.versions(&names)?) {
                if let Some(version) = found {
                    versions.0.insert(number, version);
                }
            }
        }
        Ok(versions)
    }

    /// Derives the objects' versions from one read of the object map, for an image with fast-diff. `earlier` is the
    /// result of this function for the previous snapshot. Returns `None` if the object map is missing or too short to
    /// decode.
    pub fn mapped_versions(
        &self,
        id: &ImageId,
        header: &ImageHeader,
        snapshot: Option<u64>,
        size: u64,
        earlier: &ObjectVersions,
    ) -> CephResult<Option<ObjectVersions>> {
        let count = header.objects_of(&(0..size)).end;
        let Some(bytes) = self.read_object_map(id, snapshot, count)? else { return Ok(None) };
        Ok(decode_object_map(&bytes, earlier, snapshot.unwrap_or(u64::MAX)))
    }

    /// Returns a value that changes whenever the image's object map is written, or `None` if the image has no object
    /// map.
    pub fn object_map_version(&self, id: &ImageId) -> CephResult<Option<u64>> {
        Ok(self.versions(&[object_map_name(id, None)])?.pop().flatten())
    }

    /// Reads the object map of the image or of a snapshot, up to the first `count` entries.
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

    /// Returns the number and the size of each snapshot, oldest first. Group, mirror and trashed snapshots are
    /// included.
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

/// Decodes an object map into its number of entries, and the number and state of each object. Objects are skipped in
/// groups of four if none of the four exists.
pub(in crate::ceph) fn object_states(bytes: &[u8]) -> Option<(u64, impl Iterator<Item = (u64, u8)>)> {
    let count = decode_u64(bytes.get(MAP_COUNT_AT..)?)?;
    let used = (0..).zip(bytes.get(MAP_ENTRIES_AT..)?).filter(|(_, byte)| **byte != 0);
    // Each entry has two bits, from the high end of a byte.
    let states = used.flat_map(|(at, byte): (u64, _)| (0..4).map(move |nth| (4 * at + nth, byte >> (6 - 2 * nth) & 3)));
    Some((count, states.take_while(move |(number, _)| *number < count)))
}

/// Derives versions from an object map. A clean object keeps its version from `earlier`, and every other existing
/// object gets `version`.
pub(in crate::ceph) fn decode_object_map(
    bytes: &[u8],
    earlier: &ObjectVersions,
    version: u64,
) -> Option<ObjectVersions> {
    let (_, states) = object_states(bytes)?;
    let mut versions = ObjectVersions::default();
    for (number, state) in states {
        if state == NONEXISTENT {
            continue;
        }
        let object_version = match earlier.0.get(&number) {
            Some(earlier_version) if state == EXISTS_CLEAN => *earlier_version,
            _ => version,
        };
        versions.0.insert(number, object_version);
    }
    Some(versions)
}

/// Decodes the number and the size from a snapshot's entry in the image header. In every version of the entry, the
/// struct header is followed by the number, the name and the size.
pub(in crate::ceph) fn decode_snapshot(entry: &[u8]) -> Option<(u64, u64)> {
    let number = decode_u64(entry.get(6..)?)?;
    let from_name = entry.get(14..)?;
    let name = decode_string(from_name)?;
    let size = decode_u64(from_name.get(4 + name.len()..)?)?;
    Some((number, size))
}
