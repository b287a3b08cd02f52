//! An image's snapshots beside their records, and the removal of both.

use rustix::io::Errno;

use super::mirror_guard::ensure_removal_spares_mirrors;
use super::name_reservation;
use super::record::{Phase, SnapshotRecord, snapshot_records};
use crate::ceph::{Image, RbdSnapshot, SnapshotKind};
use crate::error::{Result, bail};
use crate::fail_point;
use crate::progress::step;
use crate::store::locks::LockedName;
use crate::store::volume::image::VolumeImage;

/// Starts the name of the snapshot that a volume is cloned through.
pub const TEMPORARY_SNAPSHOT_PREFIX: &str = "rbd-csi-cloning-";

/// Starts the name of a snapshot that a move copies from.
pub const MOVE_SNAPSHOT_PREFIX: &str = "rbd-csi-moving-";

pub struct Inventory {
    /// Those that keep the image from being purged, and that RBD does not remove by itself.
    snapshots: Vec<RbdSnapshot>,
    records: Vec<SnapshotRecord>,
}

pub fn is_temporary(snapshot: &RbdSnapshot) -> bool {
    let prefixes = [TEMPORARY_SNAPSHOT_PREFIX, MOVE_SNAPSHOT_PREFIX];
    snapshot.kind == SnapshotKind::User && prefixes.iter().any(|prefix| snapshot.name.starts_with(prefix))
}

impl Inventory {
    pub fn read(image: &VolumeImage, opened: &Image) -> Result<Self> {
        Self::new(image, opened.snapshots()?)
    }

    pub fn new(image: &VolumeImage, mut snapshots: Vec<RbdSnapshot>) -> Result<Self> {
        snapshots.retain(|snapshot| !matches!(snapshot.kind, SnapshotKind::Trashed | SnapshotKind::Mirror));
        Ok(Self { snapshots, records: snapshot_records(image, "")? })
    }

    pub fn is_empty(&self) -> bool {
        self.snapshots.is_empty() && self.records.is_empty()
    }

    /// The first few of the snapshots that somebody else has made.
    pub fn foreign_names(&self) -> Vec<&str> {
        let is_own = |snapshot: &RbdSnapshot| {
            is_temporary(snapshot) || self.records.iter().any(|record| record.describes(snapshot))
        };
        self.snapshots
            .iter()
            .filter(|snapshot| !is_own(snapshot))
            .map(|snapshot| snapshot.name.as_str())
            .take(10)
            .collect()
    }

    /// Removes the snapshots of a deleted volume that killed calls have left, and those that would undo a revert. Returns
    /// true if any snapshot remains.
    pub fn tidy(&self, _lock: &LockedName, image: &VolumeImage) -> Result<bool> {
        let is_whole = |record: &&SnapshotRecord| {
            record.state == Phase::Live
                && record.purpose.outlives_its_volume()
                && self.snapshots.iter().any(|snapshot| record.describes(snapshot))
        };
        let (whole, remnants): (Vec<_>, Vec<_>) = self.records.iter().partition(is_whole);
        remnants.into_iter().try_for_each(|record| remove(image, record))?;
        if self.snapshots.iter().any(is_temporary) {
            remove_snapshots(image, is_temporary)?;
        }
        let foreign = self.foreign_names();
        if whole.is_empty() && !foreign.is_empty() {
            tracing::warn!("the deleted {image} is kept for the snapshots {foreign:?}, which the driver did not make");
        }
        Ok(!whole.is_empty() || !foreign.is_empty())
    }
}

/// The record goes last, so that a retry finds the rest.
pub fn remove(holder: &VolumeImage, record: &SnapshotRecord) -> Result<()> {
    remove_snapshots(holder, |snapshot| record.describes(snapshot))?;
    name_reservation::release(holder, record)?;
    record.erase(holder)
}

pub fn remove_snapshots(image: &VolumeImage, is_meant: impl Fn(&RbdSnapshot) -> bool) -> Result<()> {
    fail_point::named("snapshot.remove");
    step(format_args!("removing a snapshot of {image}"));
    if !image.pool.has_snapshots(&image.image_id)? {
        return Ok(());
    }
    let opened = Image::open(&image.pool, &image.image_id)?;
    fail_point::named("snapshot.remove_opened");
    let is_mirrored = image.pool.is_mirrored(&image.image_id)?;
    for snapshot in opened.snapshots()?.iter().filter(|snapshot| is_meant(snapshot)) {
        // With a clone it only goes out of sight, and the clone's end asks again.
        if is_mirrored && !(is_temporary(snapshot) && has_clones(image, snapshot)?) {
            ensure_removal_spares_mirrors(image, snapshot.number)?;
        }
        match opened.remove_snapshot(snapshot) {
            // ENOENT may come from any of its steps, so it proves nothing by itself.
            Err(cause)
                if cause.errno == Errno::NOENT
                    && opened
                        .snapshots()?
                        .iter()
                        .all(|left| left.number != snapshot.number || left.kind != snapshot.kind) => {}
            Err(cause)
                if cause.errno == Errno::NOENT
                    || (cause.errno == Errno::BUSY && snapshot.kind == SnapshotKind::Trashed) =>
            {
                bail!(Busy, "the snapshots of {image} are changing, as when a clone is flattened; retry")
            }
            Err(cause) if cause.errno == Errno::BUSY => bail!(
                Precondition,
                "snapshot {} of {image} is protected or busy; see `rbd snap ls`, and `rbd snap unprotect` it",
                snapshot.name
            ),
            removed => removed?,
        }
    }
    Ok(())
}

fn has_clones(image: &VolumeImage, snapshot: &RbdSnapshot) -> Result<bool> {
    let mut opened = image.peek()?;
    opened.select(snapshot)?;
    Ok(!opened.children()?.is_empty())
}
