//! Follows the changes to the source of a move from one pass to the next, while the source may be in use.
//!
//! With fast-diff, the changes come from the object maps, between snapshots that the move takes. A resumed move does
//! not know which snapshots the source could have been rolled back to in the meantime, so its first pass uses an exact
//! diff.
//!
//! Without fast-diff, the changes come from the versions of the objects. A diff from a snapshot would not be safe:
//! without exclusive-lock, a write that was in flight can reach the snapshot after the snapshot has been read.

use std::collections::BTreeMap;

use super::{by_diff, by_versions, data_extents};
use crate::ceph::{Extent, Image, ImageHeader, ObjectVersions, RbdSnapshot, RollbackTargets, SnapshotKind};
use crate::error::Result;
use crate::store::{MOVE_SNAPSHOT_PREFIX, VolumeImage};

/// For an image with no more objects than this, reading their versions is quicker than taking a snapshot.
const FEW_OBJECTS: u64 = 512;

/// What the target is known to be equal to.
pub enum Baseline {
    /// The target holds no data.
    Empty,
    Unknown,
    Snapshot(RbdSnapshot),
    /// The target equals the source in each object that still has this version.
    Versions(ObjectVersions),
}

pub struct Changes {
    /// Where the target may differ from the source.
    pub extents: Vec<Extent>,
    /// The baseline that holds once those extents have been copied.
    pub next_baseline: Baseline,
}

#[derive(Default)]
pub struct ChangeTracker {
    /// The rollback targets for each snapshot that this run has taken and still needs, by the snapshot's number.
    rollback_targets: BTreeMap<u64, RollbackTargets>,
    /// All extents that the current pass has reported.
    extents_of_pass: Vec<Extent>,
    /// The version of the source's object map when the last pass began.
    object_map_version: Option<u64>,
    is_last_pass: bool,
}

impl ChangeTracker {
    /// Returns whether a snapshot for each pass makes the changes cheaper to find.
    pub fn benefits_from_snapshots(header: &ImageHeader) -> bool {
        header.has_fast_diff && header.size / header.object_size > FEW_OBJECTS
    }

    /// Calls `create` to create the snapshot `name`, and records what the source could be rolled back to from then on.
    /// `create` returns false if the source cannot have a snapshot now.
    pub fn track_new_snapshot(
        &mut self,
        source: &VolumeImage,
        name: &str,
        create: impl FnOnce() -> Result<bool>,
    ) -> Result<Option<RbdSnapshot>> {
        let mut targets = RollbackTargets::default();
        targets.add_snapshots_of(&source.open_without_watch()?, &source.header)?;
        if !create()? {
            return Ok(None);
        }
        let opened = source.open_without_watch()?;
        targets.add_snapshots_of(&opened, &source.header)?;
        let created = opened.snapshots()?.into_iter().find(|snapshot| snapshot.name == name);
        if let Some(created) = &created {
            self.rollback_targets.insert(created.number, targets);
        }
        Ok(created)
    }

    pub fn begin_pass(&mut self) {
        self.extents_of_pass.clear();
        self.is_last_pass = false;
    }

    /// Begins the pass during which no node and no call can change the source.
    pub fn begin_last_pass(&mut self, source: &VolumeImage) -> Result<()> {
        self.object_map_version = source.pool.object_map_version(&source.image_id)?;
        self.extents_of_pass.clear();
        self.is_last_pass = true;
        Ok(())
    }

    /// Ends a pass that has brought the target from the snapshot numbered `start` to the snapshot `end`.
    pub fn end_pass(&mut self, start: Option<u64>, end: Option<&RbdSnapshot>) {
        let Some(end) = end else {
            self.rollback_targets.clear();
            return;
        };
        self.rollback_targets.retain(|number, _| *number == end.number);
        if let Some(start) = start
            && let Some(targets) = self.rollback_targets.get_mut(&end.number)
        {
            targets.set_differences(start, std::mem::take(&mut self.extents_of_pass));
        }
    }

    /// Returns whether the source may have been rolled back since the last pass began. `rbd snap rollback` ignores the
    /// driver's locks.
    pub fn may_have_missed_a_rollback(&self, source: &VolumeImage, baseline: &Baseline) -> Result<bool> {
        let VolumeImage { pool, header, image_id, .. } = source;
        if self.object_map_version.is_some() {
            return Ok(pool.object_map_version(image_id)? != self.object_map_version);
        }
        if !pool.has_snapshots(image_id)? {
            return Ok(false);
        }
        let Baseline::Versions(copied) = baseline else { return Ok(true) };
        Ok(pool.object_versions(header, None, header.size)? != *copied)
    }

    /// Finds where `target` may differ from `opened`. `opened` is the source, set to `snapshot` if there is one.
    pub fn changes(
        &mut self,
        baseline: &Baseline,
        source: &VolumeImage,
        opened: &Image,
        snapshot: Option<&RbdSnapshot>,
        target: &Image,
    ) -> Result<Changes> {
        let changes = match snapshot {
            Some(snapshot) => self.changes_up_to_snapshot(baseline, source, opened, snapshot, target)?,
            None => self.changes_up_to_now(baseline, source, opened, target)?,
        };
        self.extents_of_pass.extend_from_slice(&changes.extents);
        Ok(changes)
    }

    fn changes_up_to_snapshot(
        &self,
        baseline: &Baseline,
        source: &VolumeImage,
        opened: &Image,
        snapshot: &RbdSnapshot,
        target: &Image,
    ) -> Result<Changes> {
        let header = &source.header;
        let mut next_baseline = Baseline::Snapshot(snapshot.clone());
        let extents = match baseline {
            Baseline::Snapshot(base) if base.number < snapshot.number && base.can_start_a_diff() => {
                self.changed_since(opened, header, base)?
            }
            Baseline::Versions(then) if snapshot.can_start_a_diff() => {
                let mut now = current_versions(source, opened)?;
                let mut extents = by_versions(header, then, &now);
                extents.extend(self.changed_since(&source.open_without_watch()?, header, snapshot)?);
                if !is_move_snapshot(snapshot) {
                    // These objects get the snapshot's data, so the next step must copy them again.
                    now.invalidate(extents.iter().flat_map(|extent| header.objects_of(extent)));
                    next_baseline = Baseline::Versions(now);
                }
                extents
            }
            _ => all_data(baseline, header, opened, target)?,
        };
        Ok(Changes { extents, next_baseline })
    }

    /// The versions are always read before the data, so that the next pass sees a write that comes in between.
    fn changes_up_to_now(
        &self,
        baseline: &Baseline,
        source: &VolumeImage,
        opened: &Image,
        target: &Image,
    ) -> Result<Changes> {
        let header = &source.header;
        if let Baseline::Snapshot(base) = baseline
            && header.has_fast_diff
            && base.can_start_a_diff()
        {
            // Reading every version would make the volume's pause grow with its size.
            let next_baseline = if self.is_last_pass {
                Baseline::Unknown
            } else {
                Baseline::Versions(current_versions(source, opened)?)
            };
            let extents = self.changed_since(&source.open_without_watch()?, header, base)?;
            return Ok(Changes { extents, next_baseline });
        }
        let now = current_versions(source, opened)?;
        let extents = match baseline {
            Baseline::Versions(then) => by_versions(header, then, &now),
            _ => [header.extents_of(now.objects()), all_data(baseline, header, opened, target)?].concat(),
        };
        Ok(Changes { extents, next_baseline: Baseline::Versions(now) })
    }

    fn changed_since(&self, opened: &Image, header: &ImageHeader, base: &RbdSnapshot) -> Result<Vec<Extent>> {
        by_diff(opened, header, base, self.rollback_targets.get(&base.number))
    }
}

fn current_versions(source: &VolumeImage, opened: &Image) -> Result<ObjectVersions> {
    let size = source.header.size.max(opened.size()?);
    Ok(source.pool.object_versions(&source.header, None, size)?)
}

/// Returns where either image may hold data.
fn all_data(baseline: &Baseline, header: &ImageHeader, source: &Image, target: &Image) -> Result<Vec<Extent>> {
    let mut extents = Vec::new();
    if !matches!(baseline, Baseline::Empty) {
        extents = target.own_objects()?;
    }
    extents.extend(data_extents(header, source)?);
    Ok(extents)
}

/// Returns whether a move has taken the snapshot for one of its passes.
pub fn is_move_snapshot(snapshot: &RbdSnapshot) -> bool {
    snapshot.kind == SnapshotKind::User && snapshot.name.starts_with(MOVE_SNAPSHOT_PREFIX)
}
