//! Finds an image's footprint, which is the set of extents where the image may have objects. The answer comes from the
//! object map or from a listing of the pool, so that Ceph need not be asked about each object.
//!
//! An object map is trusted only about which objects exist, as librbd trusts it for reads. What an object map says
//! about changes misses a rollback.

use std::ops::Range;

use rustix::io::Errno;

use super::data::{Extent, merged, windows};
use super::data_objects::{NONEXISTENT, object_states};
use crate::ceph::error::{Absent, CephResult};
use crate::ceph::rados::encoding::{Encoder, decode_u64};
use crate::ceph::{Features, Image, ImageHeader, ImageId, Pool};

/// The snapshot number that stands for the image's current data.
const HEAD: u64 = u64::MAX - 1;
const OBJECT_MAP_INVALID: u64 = 1;
/// Looking up this many objects costs less than finding out whether a listing of the pool would be cheaper.
const FEW_OBJECTS: u64 = 4096;
/// A listing of a pool returns this many names for the cost of looking up one object.
pub const LISTED_NAMES_PER_LOOKUP: u64 = 16;
/// The fixed cost of listing one placement group, counted in lookups of objects.
const LOOKUPS_PER_PG: u64 = 10;
/// librbd looks up several objects at once, so scanning a gap of this size costs less than another call.
const SHORT_GAP_BYTES: u64 = 32 << 20;

/// Ranges of object numbers, in ascending order.
pub(in crate::ceph) type Objects = Vec<Range<u64>>;

/// Returns the windows that cover the part of `footprint` within `range`.
pub fn windows_in(footprint: Vec<Extent>, range: Extent) -> impl Iterator<Item = Extent> + Send {
    let mut parts =
        merged(footprint.into_iter().map(|extent| extent.start.max(range.start)..extent.end.min(range.end)).collect());
    parts.dedup_by(|next, last| {
        let is_near = next.start - last.end <= SHORT_GAP_BYTES;
        if is_near {
            last.end = next.end;
        }
        is_near
    });
    parts.into_iter().flat_map(windows)
}

impl Pool {
    /// Returns the objects that may exist in the image, or in `snapshot` if that is given. `size` is the size of the
    /// image or snapshot. Returns `None` if the caller must look up each object.
    pub(in crate::ceph) fn known_objects(
        &self,
        id: &ImageId,
        header: &ImageHeader,
        snapshot: Option<u64>,
        size: u64,
    ) -> CephResult<Option<Objects>> {
        // During a live migration, some data is still in the source image, and no parent link leads to that image.
        if header.features.contains(Features::MIGRATING) {
            return Ok(None);
        }
        let count = header.objects_of(&(0..size)).end;
        let mapped = self.mapped_objects(id, header, snapshot, count)?;
        if mapped.is_some() || snapshot.is_some() || count <= FEW_OBJECTS {
            return Ok(mapped);
        }
        match self.listed_objects(header, count) {
            Err(cause) if cause.is_denial() || cause.errno == Errno::NOENT => Ok(None),
            listed => listed,
        }
    }

    /// Returns the existing objects according to the object map, or `None` if there is no valid and complete object
    /// map.
    fn mapped_objects(
        &self,
        id: &ImageId,
        header: &ImageHeader,
        snapshot: Option<u64>,
        count: u64,
    ) -> CephResult<Option<Objects>> {
        if !header.features.contains(Features::OBJECT_MAP) {
            return Ok(None);
        }
        let input = Encoder::default().u64(snapshot.unwrap_or(HEAD));
        let flags = self.call_rbd_class(&id.header_object(), c"get_flags", &input).if_present()?;
        let Some(flags) = decode_u64(&flags.unwrap_or_default()) else { return Ok(None) };
        if flags & OBJECT_MAP_INVALID != 0 {
            return Ok(None);
        }
        let bytes = self.read_object_map(id, snapshot, count)?.unwrap_or_default();
        let Some((entries, states)) = object_states(&bytes) else { return Ok(None) };
        if entries < count {
            return Ok(None);
        }
        let existing = states.filter(|(_, state)| *state != NONEXISTENT).map(|(number, _)| number);
        Ok(Some(runs(existing.take_while(|number| *number < count))))
    }

    /// Finds the image's objects in a listing of its data pool. Returns `None` if the listing may be incomplete, or
    /// would cost more than looking up each of the `count` objects.
    fn listed_objects(&self, header: &ImageHeader, count: u64) -> CephResult<Option<Objects>> {
        let pool = self.data_pool_of(header)?;
        let Some(status) = pool.status_if_listing_is_complete() else { return Ok(None) };
        let Some(prefix) = &header.object_prefix else { return Ok(None) };

        let mut names_left =
            count.saturating_sub(status.pg_num * LOOKUPS_PER_PG).saturating_mul(LISTED_NAMES_PER_LOOKUP);
        // If the pool's statistics are missing, the listing is tried, and `names_left` limits its length.
        let objects_in_pool = match self.cluster().pool_stats().unwrap_or_default().get(&pool.number()) {
            Some(fill) => fill.objects,
            None => 0,
        };
        if objects_in_pool >= names_left {
            return Ok(None);
        }

        let prefix = format!("{prefix}.");
        let mut numbers = Vec::new();
        pool.visit_objects(|name| {
            if let Some(digits) = name.strip_prefix(prefix.as_bytes())
                && let Ok(digits) = str::from_utf8(digits)
                && let Ok(number) = u64::from_str_radix(digits, 16)
            {
                numbers.push(number);
            }
            names_left -= 1;
            names_left > 0
        })?;
        if names_left == 0 {
            return Ok(None);
        }

        numbers.sort_unstable();
        numbers.dedup();
        Ok(Some(runs(numbers.into_iter().take_while(|number| *number < count))))
    }

    /// Returns the extents of the image's own objects, and the image's header. Returns `None` if the image is gone, or
    /// if each object would have to be looked up.
    fn known_extents(
        &self,
        id: &ImageId,
        snapshot: Option<u64>,
        size: u64,
    ) -> CephResult<Option<(Vec<Extent>, ImageHeader)>> {
        let Some(header) = self.header(id, &[])? else { return Ok(None) };
        let Some(objects) = self.known_objects(id, &header, snapshot, size)? else { return Ok(None) };

        let mut extents = Vec::new();
        for run in objects {
            let extent = header.extent_of(&run);
            extents.push(extent.start..extent.end.min(size));
        }
        Ok(Some((merged(extents), header)))
    }

    /// Returns the extents where the image's ancestors may have data. Returns `None` if the objects of some ancestor
    /// are not known, or if that ancestor is being removed.
    fn inherited_extents(&self, id: &ImageId) -> CephResult<Option<Vec<Extent>>> {
        let mut all = Vec::new();
        let mut link = self.parent_snapshot(id)?;
        while let Some((pool, parent, snapshot)) = link {
            // The next link is read before the objects, because a flatten copies the objects and then removes the link.
            link = pool.parent_snapshot(&parent)?;
            let sizes = pool.snapshot_sizes(&parent)?;
            let Some((_, size)) = sizes.into_iter().find(|(number, _)| *number == snapshot) else { return Ok(None) };
            let Some((extents, _)) = pool.known_extents(&parent, Some(snapshot), size)? else { return Ok(None) };
            all.extend(extents);
        }
        Ok(Some(all))
    }
}

impl Image {
    /// Returns the extents where the image or the selected snapshot has objects of its own. Returns `None` if each
    /// object would have to be looked up, or if the image is striped over several objects.
    pub fn known_objects(&self) -> CephResult<Option<Vec<Extent>>> {
        let known = self.pool.known_extents(&self.id, self.selected, self.size()?)?;
        let Some((extents, header)) = known else { return Ok(None) };
        if header.striping.is_some_and(|striping| striping.count != 1) {
            return Ok(None);
        }
        Ok(Some(extents))
    }

    /// Returns extents that cover all data of the image or the selected snapshot. With `with_ancestors`, the extents
    /// also cover the data of the ancestors.
    pub fn footprint(&self, with_ancestors: bool) -> CephResult<Vec<Extent>> {
        let inherited = if with_ancestors { self.pool.inherited_extents(&self.id)? } else { Some(Vec::new()) };
        let Some(inherited) = inherited else { return self.whole_image() };
        match self.pool.known_extents(&self.id, self.selected, self.size()?)? {
            Some((own, _)) => Ok(merged([own, inherited].concat())),
            None => self.whole_image(),
        }
    }

    /// Returns extents that cover everything that may have changed after the snapshot `since`.
    pub fn footprint_since(&self, since: &crate::ceph::RbdSnapshot) -> CephResult<Vec<Extent>> {
        match self.pool.known_extents(&self.id, Some(since.number), since.size)? {
            Some((earlier, _)) => Ok(merged([earlier, self.footprint(false)?].concat())),
            None => self.whole_image(),
        }
    }

    /// Returns the windows that may hold data, from the offset `start` to the end of the image.
    pub fn data_windows(&self, start: u64, with_ancestors: bool) -> CephResult<impl Iterator<Item = Extent> + use<>> {
        Ok(windows_in(self.footprint(with_ancestors)?, start..self.size()?))
    }

    fn whole_image(&self) -> CephResult<Vec<Extent>> {
        Ok(Vec::from_iter(std::iter::once(0..self.size()?)))
    }
}

/// Joins consecutive numbers into ranges. `numbers` must be in ascending order.
fn runs(numbers: impl Iterator<Item = u64>) -> Objects {
    let mut runs = Objects::new();
    for number in numbers {
        match runs.last_mut() {
            Some(last) if last.end == number => last.end += 1,
            _ => runs.push(number..number + 1),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_cover_the_footprint_within_the_range_and_skip_long_gaps() {
        let mib = |extent: Extent| extent.start << 20..extent.end << 20;
        let footprint = [0..8, 12..16, 250..260, 1000..1004, 5000..5004].map(mib).to_vec();
        let expected = [4..16, 250..256, 256..260, 1000..1002].map(mib);
        assert_eq!(Vec::from_iter(windows_in(footprint, mib(4..1002))), expected);
    }

    #[test]
    fn consecutive_object_numbers_are_joined_into_one_range() {
        assert_eq!(runs([0, 1, 2, 4, 7, 8].into_iter()), [0..3, 4..5, 7..9]);
    }
}
