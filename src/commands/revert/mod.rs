//! `revert`: takes an idle volume back to a snapshot, in place. Under the volume's name lock, in this order:
//!
//! 1. In turn with the nodes, see that none has it, and mark the record. A marked volume is not staged, snapshotted or cloned.
//! 2. Keep the present state as a snapshot.
//! 3. Write the snapshot's data over the volume's, and zeros past its end. The size stays, and so do all snapshots.
//! 4. Give the record the snapshot's keys and its state of formatting, and clear the mark.
//!
//! A second run goes on from the mark, with the same snapshot or with another.

mod keys;

use std::time::SystemTime;

use serde::Serialize;
use serde_json::Map;

use super::Scope;
use super::reports::catalogue::{Summary, timestamp};
use super::reports::snapshots::{ListedSnapshot, Maker, SnapshotSummary, list_snapshots, snapshots_on};
use super::selection::naming::adopted;
use crate::ceph::{Extent, Image};
use crate::error::{Result, bail, ensure, error};
use crate::fail_point;
use crate::id::{Generation, Reference, SnapshotId, SnapshotKey};
use crate::operations::changed_extents;
use crate::operations::copier::{Copier, CopySource, WriteMode};
use crate::operations::{Controller, ensure_room_for_snapshot, take_undo_snapshot};
use crate::session::{Backend, Session};
use crate::store::lifecycle;
use crate::store::locks::LockedName;
use crate::store::snapshot::inventory;
use crate::store::{
    Contents, FoundSnapshot, Revert, SnapshotReader, VolumeImage, ensure_unused, find_snapshot_record,
    lasting_occupants, snapshot_records, with_mapping_lock,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reverted {
    #[serde(flatten)]
    pub volume: Summary,
    pub dry_run: bool,
    pub to: SnapshotSummary,
    pub changed_bytes: u64,
    /// The snapshot that keeps the state from before. `None` if nothing has been changed.
    pub undo: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Forgotten {
    #[serde(flatten)]
    pub volume: Summary,
    pub dry_run: bool,
    pub removed: Vec<String>,
}

pub fn revert(
    controller: &Controller,
    scope: &Scope,
    (volume, image): (Summary, VolumeImage),
    to: &str,
    dry_run: bool,
) -> Result<Reverted> {
    let backend = &controller.backend;
    let (session, image) = adopted(backend, (&volume, image), true)?;
    let snapshot = choose_snapshot(backend, scope, &session, (&volume, &image), to)?;
    let mut reverted = Reverted { volume, dry_run, to: snapshot.summary.clone(), changed_bytes: 0, undo: None };
    // An earlier run that has died may have the image open until it is fenced.
    if image.record.as_ref().is_none_or(|record| record.revert.is_none()) || dry_run {
        ensure_revertible(&image, &snapshot)?;
    }
    if dry_run {
        reverted.changed_bytes =
            copier(&image, &open(&snapshot)?, &image.peek()?).count_changes(&extents(&image, &snapshot)?)?;
        return Ok(reverted);
    }

    let (session, found) = adopted(backend, (&reverted.volume, image), false)?;
    let lock = LockedName::take(&found.pool, &found.name)?;
    let mut image = found.reread()?.ok_or_else(|| error!(Busy, "{found} has just been moved or deleted"))?;
    image.ensure_not_deleted()?;
    let snapshot = as_it_is_now(snapshot, &image)?;
    let keys = keys::plan(backend, &session, &image, &snapshot)?;
    if image.own_record()?.revert.is_none() {
        if !copier(&image, &open(&snapshot)?, &image.peek()?).has_changes(&extents(&image, &snapshot)?)? {
            return Ok(reverted);
        }
        ensure_room_for_snapshot(controller, &session, &image)?;
    }
    let undo = mark(backend, &mut image, &snapshot)?;
    let earlier = find_snapshot_record(&image, &undo.key)?;
    let kept = match earlier.map(|record| FoundSnapshot::of(image.clone(), record)).transpose()?.flatten() {
        Some(kept) => kept.record.request_name,
        None => {
            let name = format!("before-revert-{}", timestamp(SystemTime::now()).replace([':', '-'], ""));
            let name = format!("{name}-{}", Generation::random()?);
            take_undo_snapshot(&image, undo, &name)?;
            name
        }
    };
    let encryption = keys.store(&lock, &mut image)?;

    fail_point::named("revert.write");
    let (source, target) = (open(&snapshot)?, Image::open(&image.pool, &image.image_id)?);
    reverted.changed_bytes = copier(&image, &source, &target).copy("reverting", &extents(&image, &snapshot)?)?;
    drop(target);

    let contents = contents_after(&image, &snapshot)?;
    lifecycle::finish_revert(&mut image, contents, encryption)?;
    Ok(Reverted { undo: Some(kept), ..reverted })
}

/// Removes the snapshots that would undo the volume's reverts.
pub fn forget_reverts(backend: &Backend, (volume, image): (Summary, VolumeImage), dry_run: bool) -> Result<Forgotten> {
    let (session, image) = adopted(backend, (&volume, image), true)?;
    let _lock = (!dry_run).then(|| LockedName::take(&image.pool, &image.name)).transpose()?;
    let mut image = image.reread()?.ok_or_else(|| error!(Busy, "{image} has just been moved or deleted"))?;
    image.ensure_whole()?;
    let mut snapshots = snapshots_on(backend, &session, &image)?;
    snapshots.retain(|snapshot| snapshot.summary.made_by == Maker::Revert);
    if !dry_run {
        // Also the records of those whose removal was cut short.
        let records = snapshot_records(&image, "")?;
        // For a revert by an earlier release, these snapshots are the only proof that the volume has an owner.
        if records.iter().any(|record| record.undo) && !image.own_record()?.reverted {
            lifecycle::note_earlier_revert(&mut image)?;
        }
        records.iter().filter(|record| record.undo).try_for_each(|record| inventory::remove(&image, record))?;
    }
    Ok(Forgotten { volume, dry_run, removed: snapshots.into_iter().map(|snapshot| snapshot.summary.name).collect() })
}

fn choose_snapshot(
    backend: &Backend,
    scope: &Scope,
    session: &Session,
    (volume, image): (&Summary, &VolumeImage),
    name: &str,
) -> Result<ListedSnapshot> {
    let mut found = snapshots_on(backend, session, image)?;
    found.retain(|snapshot| snapshot.is_called(name));
    if found.is_empty() {
        // Those that ceph-csi took are images of their own.
        let (own, others): (Vec<_>, Vec<_>) =
            list_snapshots(backend, scope, |snapshot| snapshot.is_called(name), false)?
                .into_iter()
                .partition(|snapshot| snapshot.is_of(volume));
        if let Some(other) = others.first().filter(|_| own.is_empty()) {
            let owner = other.summary.volume.as_deref().unwrap_or("a deleted volume");
            bail!(
                Invalid,
                "{name:?} is a snapshot of {owner}, not of {}; restore it into a new claim instead",
                volume.title()
            );
        }
        found = own;
    }
    let names: Vec<_> = found.iter().map(|snapshot| snapshot.rbd.name.as_str()).collect();
    ensure!(found.len() < 2, Invalid, "several snapshots are called {name:?}; give one of {}", names.join(", "));
    found
        .pop()
        .ok_or_else(|| error!(NotFound, "{} has no snapshot {name:?}; `rbd-csi snapshots` lists them", volume.title()))
}

fn ensure_revertible(image: &VolumeImage, snapshot: &ListedSnapshot) -> Result<()> {
    image.ensure_not_secondary(&image.peek()?)?;
    ensure!(
        snapshot.rbd.size <= image.header.size,
        Precondition,
        "the snapshot is larger than the volume; expand that first"
    );
    if let Some(occupants) = lasting_occupants(image)? {
        bail!(Precondition, "{image} is in use by {occupants}; stop its workload first");
    }
    Ok(())
}

/// Read again under the lock, which keeps the volume's own snapshots from being deleted.
fn as_it_is_now(mut snapshot: ListedSnapshot, image: &VolumeImage) -> Result<ListedSnapshot> {
    let is_there = snapshot
        .holder
        .peek()?
        .snapshots()?
        .iter()
        .any(|now| (now.number, now.kind) == (snapshot.rbd.number, snapshot.rbd.kind));
    ensure!(is_there, NotFound, "snapshot {} has just been deleted", snapshot.summary.title());
    if !matches!(snapshot.summary.id, Some(Reference::CephCsi(_))) {
        ensure!(is_on(&snapshot, image), Busy, "{image} has just been moved; run this again");
        snapshot.holder = image.clone();
    }
    Ok(snapshot)
}

fn is_on(snapshot: &ListedSnapshot, image: &VolumeImage) -> bool {
    (&snapshot.holder.image_id, snapshot.holder.pool.number()) == (&image.image_id, image.pool.number())
}

/// Returns the ID of the snapshot that is to keep the present state.
fn mark(backend: &Backend, image: &mut VolumeImage, snapshot: &ListedSnapshot) -> Result<SnapshotId> {
    let record = image.own_record()?.clone();
    let key = SnapshotKey::new(&backend.instance, "before-revert", Generation::random()?);
    let new = Revert { to: String::new(), undo: SnapshotId { volume: record.id.clone(), key }, unknown: Map::new() };
    let revert = Revert { to: snapshot.summary.title(), ..record.revert.clone().unwrap_or(new) };
    let undo = revert.undo.clone();
    with_mapping_lock(&image.clone(), || {
        ensure_revertible(image, snapshot)?;
        ensure_unused(image, &image.peek()?)?;
        lifecycle::start_revert(image, revert)
    })
    .map(|()| undo)
}

fn open(snapshot: &ListedSnapshot) -> Result<SnapshotReader> {
    SnapshotReader::open(&snapshot.holder, &snapshot.rbd)
}

/// Where the volume may differ from the snapshot.
fn extents(image: &VolumeImage, snapshot: &ListedSnapshot) -> Result<Vec<Extent>> {
    changed_extents::since_snapshot(image, &snapshot.holder, &snapshot.rbd)
}

fn copier<'a>(image: &VolumeImage, source: &'a SnapshotReader, target: &'a Image) -> Copier<'a> {
    let mode = WriteMode::Differences { object_size: image.header.object_size, is_target_empty: false };
    Copier { source: CopySource::Snapshot(source), target, mode }
}

/// A snapshot from before the first mount leaves a blank volume, which a node formats only if it finds no data there.
///
/// A used volume never becomes `Formatting`. That state would let a node format over any data that has no signature,
/// such as data that `rbd snap rollback` brings back later.
fn contents_after(image: &VolumeImage, snapshot: &ListedSnapshot) -> Result<Contents> {
    let of_snapshot = snapshot.record.as_ref().map_or(Contents::Unknown, |record| record.contents);
    let source = open(snapshot)?;
    let is_empty = match of_snapshot {
        Contents::Used => false,
        Contents::Unknown => !source.opened.has_data(true)?,
        // An earlier revert may have left objects that hold only zeros.
        Contents::Blank | Contents::Formatting => source.opened.reads_as_zeros()?,
    };
    source.verify()?;
    Ok(if is_empty {
        Contents::Blank
    } else if of_snapshot == Contents::Formatting && image.contents() == Some(Contents::Formatting) {
        Contents::Formatting
    } else {
        Contents::Used
    })
}
