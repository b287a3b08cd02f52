//! Finds what has changed since a snapshot with fast-diff, and is not misled by `rbd snap rollback`.
//!
//! A rollback replaces the image's object map with the map of the earlier snapshot. An object that is clean in that map
//! then looks unchanged to fast-diff, although the rollback may have rewritten it. An exact diff sees the change, but
//! asks the OSDs about every object.
//!
//! A rollback also leaves evidence. Every object that is dirty in the earlier map becomes dirty in the image's map,
//! before any data is changed. So if fast-diff does not report one of those objects, the image has not been rolled back
//! to that snapshot. If a rollback cannot be ruled out in this way, the objects that it could hide get an exact diff.

use std::collections::BTreeMap;
use std::ops::Range;

use super::data::{Extent, merged};
use super::data_objects::{EXISTS, NONEXISTENT, object_states};
use super::footprint::windows_in;
use crate::ceph::error::CephResult;
use crate::ceph::{Image, ImageHeader, RbdSnapshot, SnapshotKind};

/// The snapshots that an image could be rolled back to, by their numbers. Their object maps are kept here, because a
/// snapshot can be removed after the rollback.
#[derive(Default)]
pub struct RollbackTargets(BTreeMap<u64, RollbackTarget>);

struct RollbackTarget {
    /// Empty if the snapshot has no object map.
    object_map: Vec<u8>,
    /// Where the snapshot differs from the base of the diff, if that is known.
    differences: Option<Vec<Extent>>,
}

impl RollbackTargets {
    /// Adds the image's snapshots. Call it both before and after taking the base snapshot, so that it misses no
    /// snapshot that is taken or removed at that time.
    pub fn add_snapshots_of(&mut self, opened: &Image, header: &ImageHeader) -> CephResult<()> {
        for snapshot in opened.snapshots()? {
            let can_be_rolled_back_to = matches!(snapshot.kind, SnapshotKind::User | SnapshotKind::Group);
            if can_be_rolled_back_to && !self.0.contains_key(&snapshot.number) {
                let count = header.objects_of(&(0..snapshot.size)).end;
                let object_map = opened.pool.read_object_map(&opened.id, Some(snapshot.number), count)?;
                let target = RollbackTarget { object_map: object_map.unwrap_or_default(), differences: None };
                self.0.insert(snapshot.number, target);
            }
        }
        Ok(())
    }

    /// Records that a snapshot differs from the base only within `extents`, which limits the exact diff for it.
    pub fn set_differences(&mut self, snapshot: u64, extents: Vec<Extent>) {
        if let Some(target) = self.0.get_mut(&snapshot) {
            target.differences = Some(extents);
        }
    }

    /// Returns extents that cover everything that was written, discarded or rolled back after `base`, as
    /// [`Image::changed_objects`] does.
    pub fn changed_objects(&self, opened: &Image, header: &ImageHeader, base: &RbdSnapshot) -> CephResult<Vec<Extent>> {
        let Some(in_base) = opened.pool.known_objects(&opened.id, header, Some(base.number), base.size)? else {
            return opened.changed_objects(base);
        };
        let mut changed = opened.written_objects(base)?;
        // An object that the base lacks is no evidence: if it is discarded after a rollback, fast-diff may not report
        // it.
        let is_unchanged = |object: u64| {
            let objects = object..object + 1;
            overlaps(&in_base, &objects) && !overlaps(&changed, &header.extent_of(&objects))
        };
        let mut hidden = Vec::new();
        // A rollback to the base or to a later snapshot hides nothing, since those maps are part of the diff.
        for (_, target) in self.0.range(..base.number) {
            let Some((_, states)) = object_states(&target.object_map) else { return opened.changed_objects(base) };
            let Some(clean) = objects_hidden_by_rollback(states, is_unchanged) else { continue };
            match &target.differences {
                Some(differences) => hidden.extend_from_slice(differences),
                None => hidden.extend(header.extents_of(clean)),
            }
        }
        for window in windows_in(hidden, 0..opened.size()?) {
            changed.extend(opened.changed(base, window)?);
        }
        Ok(merged(changed))
    }
}

/// Returns the objects whose changes would be hidden by a rollback to the snapshot with these `states`. Returns `None`
/// if the image has certainly not been rolled back to that snapshot.
fn objects_hidden_by_rollback(
    states: impl Iterator<Item = (u64, u8)>,
    is_unchanged: impl Fn(u64) -> bool,
) -> Option<Vec<u64>> {
    let mut hidden = Vec::new();
    for (object, state) in states {
        match state {
            EXISTS if is_unchanged(object) => return None,
            EXISTS | NONEXISTENT => {}
            _ => hidden.push(object),
        }
    }
    Some(hidden)
}

/// Returns true if `other` overlaps any of the `ranges`, which must be in ascending order and must not overlap each
/// other.
fn overlaps(ranges: &[Range<u64>], other: &Range<u64>) -> bool {
    let first = ranges.partition_point(|range| range.end <= other.start);
    ranges.get(first).is_some_and(|range| range.start < other.end)
}

#[cfg(test)]
mod tests {
    use super::super::data_objects::EXISTS_CLEAN;
    use super::*;

    #[test]
    fn a_dirty_object_that_has_not_changed_rules_out_a_rollback() {
        let states = [(0, EXISTS_CLEAN), (1, EXISTS), (2, NONEXISTENT), (3, EXISTS)];
        assert_eq!(objects_hidden_by_rollback(states.into_iter(), |object| object == 3), None);
        assert_eq!(objects_hidden_by_rollback(states.into_iter(), |object| object % 2 == 0), Some(vec![0]));
    }

    #[test]
    fn ranges_that_only_touch_do_not_overlap() {
        let found = [0..2, 1..3, 3..4, 4..6, 7..9, 8..9].map(|other| overlaps(&[2..4, 6..8], &other));
        assert_eq!(found, [false, true, true, false, true, false]);
    }
}
