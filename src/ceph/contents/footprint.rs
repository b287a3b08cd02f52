//! Which of an image's objects may exist, where Ceph can tell without being asked about each one.
//!
//! Object maps are believed only about that, as librbd's reads do. What they say about changes misses a rollback.

use std::ops::Range;

use rustix::io::Errno;

use super::data::{Extent, merged, windows};
use super::data_objects::{NONEXISTENT, object_states};
use crate::ceph::error::{Absent, CephResult};
use crate::ceph::rados::encoding::{Encoder, decode_u64};
use crate::ceph::{Features, Header, Image, ImageId, Pool};

const HEAD: u64 = u64::MAX - 1;
const OBJECT_MAP_INVALID: u64 = 1;
/// Asking for these costs less than finding out whether a listing would pay.
const FEW_OBJECTS: u64 = 4096;
/// A listing gives many names for the cost of asking after one.
pub const NAMES_PER_QUESTION: u64 = 16;
const QUESTIONS_PER_PG: u64 = 10;
/// librbd asks about several objects at once, so a short gap costs less than another call.
const SHORT_GAP_BYTES: u64 = 32 << 20;

/// Runs of object numbers, in order.
pub(in crate::ceph) type Objects = Vec<Range<u64>>;

/// The windows that cover the part of `footprint` within `range`.
pub fn windows_in(footprint: Vec<Extent>, range: Extent) -> impl Iterator<Item = Extent> + Send {
    let mut parts = merged(footprint.into_iter().map(|it| it.start.max(range.start)..it.end.min(range.end)).collect());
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
    /// In a snapshot of that `size`, or else as the image is now. `None` if only asking would tell.
    pub(in crate::ceph) fn known_objects(
        &self,
        (id, header): (&ImageId, &Header),
        snapshot: Option<u64>,
        size: u64,
    ) -> CephResult<Option<Objects>> {
        // The rest of its data is in the image that it comes from, which no parent link names.
        if header.features.contains(Features::MIGRATING) {
            return Ok(None);
        }
        let count = header.objects_of(&(0..size)).end;
        let mapped = self.mapped_objects((id, header), snapshot, count)?;
        if mapped.is_some() || snapshot.is_some() || count <= FEW_OBJECTS {
            return Ok(mapped);
        }
        match self.listed_objects(header, count) {
            Err(cause) if cause.is_denial() || cause.errno == Errno::NOENT => Ok(None),
            listed => listed,
        }
    }

    fn mapped_objects(
        &self,
        (id, header): (&ImageId, &Header),
        snapshot: Option<u64>,
        count: u64,
    ) -> CephResult<Option<Objects>> {
        if !header.features.contains(Features::OBJECT_MAP) {
            return Ok(None);
        }
        let input = Encoder::default().u64(snapshot.unwrap_or(HEAD));
        let flags = self.ask_class(&id.header_object(), c"get_flags", &input).if_present()?;
        if flags.and_then(|flags| decode_u64(&flags)).is_none_or(|flags| flags & OBJECT_MAP_INVALID != 0) {
            return Ok(None);
        }
        let bytes = self.read_object_map(id, snapshot, count)?.unwrap_or_default();
        let Some((entries, states)) = object_states(&bytes) else { return Ok(None) };
        let existing = states.filter(|(_, state)| *state != NONEXISTENT).map(|(number, _)| number);
        Ok((entries >= count).then(|| runs(existing.take_while(|number| *number < count))))
    }

    /// A pool's listing costs what the pool holds, and not what the image could.
    fn listed_objects(&self, header: &Header, count: u64) -> CephResult<Option<Objects>> {
        let (pool, cluster) = (self.data_pool_of(header)?, self.cluster());
        let (Some(status), Some(prefix)) = (pool.status_if_listing_is_complete(), &header.object_prefix) else {
            return Ok(None);
        };
        let mut names_left = count.saturating_sub(status.pg_num * QUESTIONS_PER_PG).saturating_mul(NAMES_PER_QUESTION);
        // With no figures, the limit ends the listing.
        if cluster.pool_fills().unwrap_or_default().get(&pool.number()).map_or(0, |fill| fill.objects) >= names_left {
            return Ok(None);
        }
        let (prefix, mut numbers) = (format!("{prefix}."), Vec::new());
        pool.visit_objects(|name| {
            let digits = name.strip_prefix(prefix.as_bytes()).and_then(|digits| str::from_utf8(digits).ok());
            numbers.extend(digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()));
            names_left -= 1;
            names_left > 0
        })?;
        numbers.sort_unstable();
        numbers.dedup();
        Ok((names_left > 0).then(|| runs(numbers.into_iter().take_while(|number| *number < count))))
    }

    /// Of the image's own objects alone. Also gives its header.
    fn known_extents(
        &self,
        id: &ImageId,
        snapshot: Option<u64>,
        size: u64,
    ) -> CephResult<Option<(Vec<Extent>, Header)>> {
        let Some(header) = self.header(id, &[])? else { return Ok(None) };
        let Some(objects) = self.known_objects((id, &header), snapshot, size)? else { return Ok(None) };
        let extents = objects.into_iter().map(|run| header.extent_of(&run)).map(|it| it.start..it.end.min(size));
        Ok(Some((merged(extents.collect()), header)))
    }

    /// `None` if one of the images cannot tell, or is going.
    fn inherited_extents(&self, id: &ImageId) -> CephResult<Option<Vec<Extent>>> {
        let (mut all, mut link) = (Vec::new(), self.parent_snapshot(id)?);
        while let Some((pool, parent, snapshot)) = link {
            // Before its objects, since a flatten copies them and then cuts the link.
            link = pool.parent_snapshot(&parent)?;
            let size = pool.snapshot_sizes(&parent)?.into_iter().find(|(number, _)| *number == snapshot);
            let known = size.map(|(_, size)| pool.known_extents(&parent, Some(snapshot), size)).transpose()?;
            let Some((extents, _)) = known.flatten() else { return Ok(None) };
            all.extend(extents);
        }
        Ok(Some(all))
    }
}

impl Image {
    /// Where the image or the selected snapshot has objects of its own, if Ceph can tell at once.
    pub fn known_objects(&self) -> CephResult<Option<Vec<Extent>>> {
        let known = self.pool.known_extents(&self.id, self.selected, self.size()?)?;
        let is_plain = |header: &Header| header.striping.is_none_or(|striping| striping.count == 1);
        Ok(known.filter(|(_, header)| is_plain(header)).map(|(extents, _)| extents))
    }

    /// Outside of these extents, the image or the selected snapshot has no data: of its own or, if asked, an ancestor's.
    pub fn footprint(&self, with_ancestors: bool) -> CephResult<Vec<Extent>> {
        let inherited = if with_ancestors { self.pool.inherited_extents(&self.id)? } else { Some(Vec::new()) };
        let Some(inherited) = inherited else { return self.everywhere() };
        match self.pool.known_extents(&self.id, self.selected, self.size()?)? {
            Some((own, _)) => Ok(merged([own, inherited].concat())),
            None => self.everywhere(),
        }
    }

    /// Outside of these extents, nothing has changed since that snapshot.
    pub fn footprint_since(&self, since: &crate::ceph::RbdSnapshot) -> CephResult<Vec<Extent>> {
        match self.pool.known_extents(&self.id, Some(since.number), since.size)? {
            Some((earlier, _)) => Ok(merged([earlier, self.footprint(false)?].concat())),
            None => self.everywhere(),
        }
    }

    /// The windows from `start` on that may hold data.
    pub fn data_windows(&self, start: u64, with_ancestors: bool) -> CephResult<impl Iterator<Item = Extent> + use<>> {
        Ok(windows_in(self.footprint(with_ancestors)?, start..self.size()?))
    }

    fn everywhere(&self) -> CephResult<Vec<Extent>> {
        Ok(Vec::from_iter(std::iter::once(0..self.size()?)))
    }
}

/// `numbers` ascend.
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
    fn neighbours_make_one_run() {
        assert_eq!(runs([0, 1, 2, 4, 7, 8].into_iter()), [0..3, 4..5, 7..9]);
    }
}
