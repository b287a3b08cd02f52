//! An image's snapshots beside their records, and the removal of both.

use rustix::io::Errno;

use super::claim;
use super::record::{Phase, SnapshotRecord};
use crate::ceph::{Image, RbdSnapshot, SnapshotKind};
use crate::error::{Result, bail};
use crate::progress::step;
use crate::volume::{Stored, TEMPORARY_SNAPSHOT_PREFIX};

pub struct Inventory {
    /// Those that keep the image from being purged, and that RBD does not remove by itself.
    snapshots: Vec<RbdSnapshot>,
    records: Vec<SnapshotRecord>,
}

fn is_temporary(snapshot: &RbdSnapshot) -> bool {
    snapshot.kind == SnapshotKind::User && snapshot.name.starts_with(TEMPORARY_SNAPSHOT_PREFIX)
}

impl Inventory {
    pub fn read(stored: &Stored, image: &Image) -> Result<Self> {
        Self::new(stored, image.snapshots()?)
    }

    pub fn new(stored: &Stored, mut snapshots: Vec<RbdSnapshot>) -> Result<Self> {
        snapshots.retain(|snapshot| !matches!(snapshot.kind, SnapshotKind::Trashed | SnapshotKind::Mirror));
        Ok(Self { snapshots, records: stored.snapshot_records("")? })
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

    /// Removes what killed calls have left, under the volume's lock. Says whether any snapshot
    /// remains.
    pub fn tidy(&self, stored: &Stored) -> Result<bool> {
        let is_whole = |record: &&SnapshotRecord| {
            record.state == Phase::Live && self.snapshots.iter().any(|snapshot| record.describes(snapshot))
        };
        let (whole, remnants): (Vec<_>, Vec<_>) = self.records.iter().partition(is_whole);
        remnants.into_iter().try_for_each(|record| remove(stored, record))?;
        if self.snapshots.iter().any(is_temporary) {
            remove_snapshots(stored, is_temporary)?;
        }
        let foreign = self.foreign_names();
        if whole.is_empty() && !foreign.is_empty() {
            tracing::warn!("the deleted {stored} is kept for the snapshots {foreign:?}, which the driver did not make");
        }
        Ok(!whole.is_empty() || !foreign.is_empty())
    }
}

/// The record goes last, so that a retry finds the rest.
pub(super) fn remove(holder: &Stored, record: &SnapshotRecord) -> Result<()> {
    remove_snapshots(holder, |snapshot| record.describes(snapshot))?;
    claim::release(holder, record)?;
    record.erase(holder)
}

pub fn remove_snapshots(stored: &Stored, is_meant: impl Fn(&RbdSnapshot) -> bool) -> Result<()> {
    step(format_args!("removing a snapshot of {stored}"));
    if !stored.pool.has_snapshots(&stored.image_id)? {
        return Ok(());
    }
    let image = Image::open(&stored.pool, &stored.image_id)?;
    for snapshot in image.snapshots()?.iter().filter(|snapshot| is_meant(snapshot)) {
        match image.remove_snapshot(snapshot) {
            // ENOENT may come from any of its steps, so it proves nothing by itself.
            Err(cause)
                if cause.errno == Errno::NOENT
                    && image
                        .snapshots()?
                        .iter()
                        .all(|left| left.number != snapshot.number || left.kind != snapshot.kind) => {}
            Err(cause) if cause.errno == Errno::BUSY => bail!(
                Precondition,
                "snapshot {} of {stored} is protected or busy; see `rbd snap ls`, and `rbd snap unprotect` it",
                snapshot.name
            ),
            removed => removed?,
        }
    }
    Ok(())
}
