//! The copy of a volume that is being moved, and the passes that bring it up to date.
//!
//! A pass first copies the snapshots that are new, oldest first, and then the volume itself. What has changed since the
//! last step is found in one of two ways:
//!
//! - With fast-diff, from the object maps, between snapshots that the mover takes. That costs what has changed.
//!   The maps can hide a rollback, which [`RollbackTargets`] detects. A resumed move does not know which snapshots the
//!   volume could have been rolled back to in the meantime, so its first pass uses an exact diff.
//! - Otherwise from the versions of the objects, which costs one question for each. A diff from a snapshot would not do:
//!   without exclusive-lock, a write that was under way can land in the snapshot after that has been read.
//!
//! Whenever neither can tell, both images are compared in full.

use std::collections::BTreeMap;

use rustix::io::Errno;
use serde_json::Map;

use super::target::Destination;
use crate::ceph::{Extent, Image, RbdSnapshot, RollbackTargets, SnapshotKind, Versions};
use crate::error::{Result, ensure, error};
use crate::fail_point;
use crate::id::{Generation, ImageName};
use crate::operations::cleanup::move_orphans;
use crate::operations::copier::{Overwrite, data_extents};
use crate::store::locks::LockedName;
use crate::store::snapshot::chain::AncestorSnapshots;
use crate::store::snapshot::inventory;
use crate::store::{Arrival, Entry, MOVE_SNAPSHOT_PREFIX, Place, Record, State, VolumeImage, remove_snapshots};

/// For fewer, asking for their versions is quicker than a snapshot.
const FEW_OBJECTS: u64 = 512;
/// Leaves krbd room.
const MAX_SNAPSHOTS: usize = 500;

/// What the copy is known to be equal to.
enum Synced {
    /// It holds nothing.
    Empty,
    Unknown,
    Snapshot(RbdSnapshot),
    /// The source, in each object that still has this version.
    Versions(Versions),
}

pub struct Copy<'a> {
    /// As the last pass has read it.
    pub source: VolumeImage,
    pub target: VolumeImage,
    pub destination: &'a Destination,
    /// In this run.
    pub written: u64,
    synced: Synced,
    /// For each snapshot that this run has taken and still needs, by its number.
    rollback_targets: BTreeMap<u64, RollbackTargets>,
    /// Where the present pass has found that the copy may differ.
    extents_of_pass: Vec<Extent>,
    /// The version of the source's object map when the last pass began.
    object_map_version: Option<u64>,
}

impl<'a> Copy<'a> {
    /// Goes on with an earlier run's, if that is of this source and in the right pools.
    pub fn begin(source: VolumeImage, destination: &'a Destination, name: &ImageName) -> Result<Self> {
        let pool = &destination.pool;
        let is_usable = |copy: &VolumeImage| {
            copy.state() == Some(State::Copying)
                && copy.arrival().is_some_and(|arrival| {
                    arrival.from.image_id() == source.image_id && arrival.from.home.is(&source.pool)
                })
                && copy.header.data_pool.unwrap_or(pool.number()) == destination.data_pool.number()
        };
        if let Some(target) = Entry::read(pool, name)?.into_image().filter(is_usable) {
            let number = target.arrival().and_then(|arrival| arrival.synced);
            let snapshot = source.peek()?.snapshots()?.into_iter().find(|snapshot| Some(snapshot.number) == number);
            let synced = snapshot.map_or(Synced::Unknown, Synced::Snapshot);
            return Ok(Self::new(source, target, destination, synced));
        }
        move_orphans::discard_target(pool, name)?;

        let lock = LockedName::take(pool, name)?;
        lock.clear_stale_name(name)?;
        lock.create_image_named(name, 0, &destination.layout(&source.header)?)?;
        let mut target = Entry::read(pool, name)?
            .into_image()
            .ok_or_else(|| error!(Busy, "image {name} vanished as it was made"))?;
        let Record { id, request_name, instance, .. } = source.own_record()?;
        let arrival = Arrival {
            from: Place::of(&source),
            snapshots: BTreeMap::new(),
            synced: None,
            state: None,
            unknown: Map::new(),
        };
        let record = Record::new(&source.name, id.clone(), request_name, instance, BTreeMap::new());
        target.commit(Record { state: State::Copying, arrival: Some(arrival), ..record })?;
        Ok(Self::new(source, target, destination, Synced::Empty))
    }

    fn new(source: VolumeImage, target: VolumeImage, destination: &'a Destination, synced: Synced) -> Self {
        Self {
            source,
            target,
            destination,
            written: 0,
            synced,
            rollback_targets: BTreeMap::new(),
            extents_of_pass: Vec::new(),
            object_map_version: None,
        }
    }

    /// While the volume may be in use.
    pub fn pass(&mut self) -> Result<()> {
        self.reread_source()?;
        let own = self.take_snapshot()?;
        let previous = if let Synced::Snapshot(previous) = &self.synced { Some(previous.number) } else { None };
        self.copy_up_to(own.as_ref(), false)?;
        self.rollback_targets.retain(|number, _| own.as_ref().is_some_and(|own| own.number == *number));
        if let (Some(previous), Some(targets)) = (previous, self.rollback_targets.values_mut().next()) {
            targets.set_differences(previous, std::mem::take(&mut self.extents_of_pass));
        }
        self.note(|arrival| arrival.synced = own.as_ref().map(|own| own.number))?;
        let is_earlier = |snapshot: &RbdSnapshot| {
            is_movers(snapshot) && own.as_ref().is_none_or(|own| own.number != snapshot.number)
        };
        if self.source.peek()?.snapshots()?.iter().any(is_earlier) {
            let _lock = LockedName::take(&self.source.pool, &self.source.name)?;
            self.reread_source()?;
            remove_snapshots(&self.source, is_earlier)?;
        }
        Ok(())
    }

    /// While no node and no call can change the source. Afterwards the two are equal.
    pub fn last_pass(&mut self) -> Result<()> {
        self.object_map_version = self.source.pool.object_map_version(&self.source.image_id)?;
        self.copy_up_to(None, true)
    }

    /// Whether the source may have been rolled back since the last pass began. `rbd` ignores the driver's locks.
    pub fn may_have_missed_a_rollback(&self) -> Result<bool> {
        let VolumeImage { pool, header, image_id, .. } = &self.source;
        if self.object_map_version.is_some() {
            return Ok(pool.object_map_version(image_id)? != self.object_map_version);
        }
        if !pool.has_snapshots(image_id)? {
            return Ok(false);
        }
        let Synced::Versions(copied) = &self.synced else { return Ok(true) };
        Ok(pool.object_versions(header, None, header.size)? != *copied)
    }

    pub fn knows_what_has_changed(&self) -> bool {
        !matches!(self.synced, Synced::Unknown)
    }

    pub fn reread_source(&mut self) -> Result<()> {
        let gone = || error!(NotFound, "{} has been deleted", self.source);
        let now = self.source.reread()?.ok_or_else(gone)?;
        ensure!(now.state() != Some(State::Deleted), Busy, "{now} is being deleted");
        if now.state() != self.source.state() {
            return Err(gone());
        }
        self.source = now;
        Ok(())
    }

    /// `None` where the object maps would not help, or no snapshot can be taken.
    fn take_snapshot(&mut self) -> Result<Option<RbdSnapshot>> {
        let VolumeImage { pool, header, image_id, name, .. } = self.source.clone();
        let helps = header.has_fast_diff && header.size / header.object_size > FEW_OBJECTS;
        if !helps
            || pool.snapshot_sizes(&image_id)?.len() >= MAX_SNAPSHOTS
            || pool.ensure_not_full(header.data_pool).is_err()
        {
            return Ok(None);
        }
        let _lock = LockedName::take(&pool, &name)?;
        self.reread_source()?;
        let mut targets = RollbackTargets::default();
        targets.add_snapshots_of(&self.source.peek()?, &header)?;
        let name = format!("{MOVE_SNAPSHOT_PREFIX}{}", Generation::random()?);
        match Image::open(&pool, &image_id)?.create_snapshot(&name) {
            // It is mapped with `exclusive`.
            Err(cause) if cause.errno == Errno::ROFS => return Ok(None),
            taken => taken?,
        }
        let opened = self.source.peek()?;
        targets.add_snapshots_of(&opened, &header)?;
        let own = opened.snapshots()?.into_iter().find(|snapshot| snapshot.name == name);
        if let Some(own) = &own {
            self.rollback_targets.insert(own.number, targets);
        }
        Ok(own)
    }

    /// `None` stands for the volume as it is.
    fn copy_up_to(&mut self, end: Option<&RbdSnapshot>, is_last: bool) -> Result<()> {
        self.extents_of_pass.clear();
        let mut wanted = self.source.peek()?.snapshots()?;
        wanted.retain(|snapshot| {
            matches!(snapshot.kind, SnapshotKind::User | SnapshotKind::Group) && !inventory::is_temporary(snapshot)
        });
        let target = Image::open(&self.target.pool, &self.target.image_id)?;

        // A name may have gone to another snapshot since it was copied.
        let copied = self.target.arrival().map(|arrival| arrival.snapshots.clone()).unwrap_or_default();
        for snapshot in target.snapshots()? {
            match wanted
                .iter()
                .position(|source| source.name == snapshot.name && copied.get(&source.name) == Some(&source.number))
            {
                Some(index) => drop(wanted.remove(index)),
                None => target.remove_snapshot(&snapshot)?,
            }
        }
        for snapshot in wanted.iter().filter(|snapshot| end.is_none_or(|end| snapshot.number < end.number)) {
            self.step(&target, Some(snapshot), is_last)?;
            self.note(|arrival| _ = arrival.snapshots.insert(snapshot.name.clone(), snapshot.number))?;
            target.create_snapshot(&snapshot.name)?;
        }
        self.step(&target, end, is_last)
    }

    /// Makes the copy equal to a snapshot, or to the volume as it is.
    fn step(&mut self, target: &Image, to: Option<&RbdSnapshot>, is_last: bool) -> Result<()> {
        self.note(|arrival| (arrival.synced, arrival.state) = (None, None))?;
        let mut before = std::mem::replace(&mut self.synced, Synced::Unknown);
        let ancestors = AncestorSnapshots::of(&self.source)?;
        let mut source = self.source.peek()?;
        to.map_or(Ok(()), |snapshot| source.select(snapshot))?;
        let (size, present) = (source.size()?, target.size()?);
        if size != present {
            target.resize(size, true)?;
        }
        if size < present || matches!(&before, Synced::Snapshot(base) if !self.has(base)?) {
            before = Synced::Unknown;
        }

        let (extents, after) = self.differences(&before, (&source, to), target, is_last)?;
        let what = to
            .filter(|snapshot| !is_movers(snapshot))
            .map_or("copying".to_owned(), |snapshot| format!("copying {}", snapshot.name));
        let is_empty = matches!(before, Synced::Empty);
        fail_point::named("move.copy");
        let overwrite = Overwrite { source: &source, target, object_size: self.target.header.object_size, is_empty };
        self.written += overwrite.run(&format!("{what}, in MiB"), &extents)?;

        // Reads from a snapshot that has been removed do not fail, but give other data.
        let base = if let Synced::Snapshot(base) = &before { Some(base) } else { None };
        for snapshot in base.into_iter().chain(to) {
            ensure!(
                self.has(snapshot)?,
                Busy,
                "snapshot {} was removed while it was being copied; run this again",
                snapshot.name
            );
        }
        ancestors.ensure_intact(&self.source)?;
        self.extents_of_pass.extend(extents);
        self.synced = after;
        Ok(())
    }

    /// Where the copy may differ from `source`, which is set to `to`, and what it is known to equal once it does not.
    fn differences(
        &self,
        before: &Synced,
        (source, to): (&Image, Option<&RbdSnapshot>),
        target: &Image,
        is_last: bool,
    ) -> Result<(Vec<Extent>, Synced)> {
        let VolumeImage { pool, header, .. } = &self.source;
        // Before the data, so that a write in between shows next time.
        let versions = || pool.object_versions(header, None, header.size.max(source.size()?));
        let unlike = |old: &Versions, now: &Versions| header.extents_of(old.unlike(now).chain(now.unlike(old)));
        let everything = || {
            let in_copy = if matches!(before, Synced::Empty) { Vec::new() } else { target.own_objects()? };
            Result::<_>::Ok([data_extents(header, source)?, in_copy].concat())
        };
        Ok(match (before, to) {
            (Synced::Snapshot(base), Some(to)) if base.number < to.number && base.can_start_a_diff() => {
                (self.changed_since(source, base)?, Synced::Snapshot(to.clone()))
            }
            (Synced::Snapshot(base), None) if header.has_fast_diff && base.can_start_a_diff() => {
                let after = if is_last { Synced::Unknown } else { Synced::Versions(versions()?) };
                (self.changed_since(&self.source.peek()?, base)?, after)
            }
            (Synced::Versions(old), None) => {
                let now = versions()?;
                (unlike(old, &now), Synced::Versions(now))
            }
            (Synced::Versions(old), Some(to)) if to.can_start_a_diff() => {
                let mut now = versions()?;
                let extents = [unlike(old, &now), self.changed_since(&self.source.peek()?, to)?].concat();
                now.forget(extents.iter().flat_map(|extent| header.objects_of(extent)));
                (extents, if is_movers(to) { Synced::Snapshot(to.clone()) } else { Synced::Versions(now) })
            }
            (_, Some(to)) => (everything()?, Synced::Snapshot(to.clone())),
            (_, None) => {
                let now = versions()?;
                ([header.extents_of(now.objects()), everything()?].concat(), Synced::Versions(now))
            }
        })
    }

    /// The volume's pause must not grow with its data, so the object maps are used since a snapshot that this run took.
    fn changed_since(&self, opened: &Image, base: &RbdSnapshot) -> Result<Vec<Extent>> {
        Ok(match self.rollback_targets.get(&base.number) {
            Some(targets) => targets.changed_objects(opened, &self.source.header, base)?,
            None => opened.changed_objects(base)?,
        })
    }

    fn has(&self, snapshot: &RbdSnapshot) -> Result<bool> {
        Ok(self.source.pool.is_snapshot_intact(&self.source.image_id, snapshot.number)?)
    }

    fn note(&mut self, change: impl FnOnce(&mut Arrival)) -> Result<()> {
        let mut record = self.target.own_record()?.clone();
        if let Some(arrival) = &mut record.arrival {
            change(arrival);
        }
        if self.target.record.as_ref() == Some(&record) { Ok(()) } else { self.target.commit(record) }
    }
}

fn is_movers(snapshot: &RbdSnapshot) -> bool {
    snapshot.kind == SnapshotKind::User && snapshot.name.starts_with(MOVE_SNAPSHOT_PREFIX)
}
