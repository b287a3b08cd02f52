//! Changed-block tracking: the extents of a snapshot, one window of the image at a time.

use crate::ceph::{Extent, windows_in};
use crate::config::Secrets;
use crate::error::{Result, ensure};
use crate::id::{SnapshotId, SnapshotRef};
use crate::kms::EncryptionType;
use crate::operations::Controller;
use crate::operations::changed_extents::SnapshotDiff;
use crate::resolve;
use crate::resolve::finishing;
use crate::session::Session;
use crate::store::{FoundSnapshot, SnapshotReader, luks_header};

pub struct BlockScan {
    session: Session,
    base: Option<ScannedSnapshot>,
    target: ScannedSnapshot,
    diff: SnapshotDiff,
    /// Where the volume begins in its image, after any LUKS header.
    offset: u64,
    /// In the image.
    start: u64,
    windows: Box<dyn Iterator<Item = Extent> + Send>,
}

struct ScannedSnapshot {
    found: FoundSnapshot,
    reader: SnapshotReader,
}

/// With no `base`, the scan gives what is allocated.
pub fn scan_blocks(
    controller: &Controller,
    base: Option<&SnapshotRef>,
    target: &SnapshotRef,
    start: i64,
    secrets: &Secrets,
) -> Result<BlockScan> {
    let resolve = |reference| resolve::require_snapshot_id_or_adopt(&controller.backend, reference, secrets);
    let (base, target) = (base.map(resolve).transpose()?, &resolve(target)?);
    let base = base.as_ref();
    let session = finishing::connect(&controller.backend, &target.volume, secrets)?;
    let open = |id: &SnapshotId| {
        let is_near = id.volume.cluster == target.volume.cluster || session.cluster.answers_to(&id.volume.cluster);
        ensure!(is_near, Invalid, "the two snapshots must be of one volume");
        let found = finishing::require_snapshot(&session, id)?;
        let reader = SnapshotReader::open(&found.holder, &found.rbd)?;
        Result::<_>::Ok(ScannedSnapshot { found, reader })
    };
    let (base, target) = (base.map(open).transpose()?, open(target)?);
    let diff = SnapshotDiff::between(base.as_ref().map(|base| &base.found), &target.found)?;
    let offset = data_offset(&target)?.min(target.found.rbd.size);
    let (size, start) = (target.found.rbd.size - offset, u64::try_from(start).unwrap_or(u64::MAX));
    ensure!(start <= size, OutOfRange, "starting_offset must be from 0 to the snapshot's size, {size}");
    let footprint = diff.footprint(base.as_ref().map(|base| &base.reader.opened), &target.reader.opened)?;
    let windows = Box::new(windows_in(footprint, start + offset..size + offset));
    Ok(BlockScan { session, base, target, diff, offset, start: start + offset, windows })
}

impl BlockScan {
    pub fn size(&self) -> u64 {
        self.target.found.rbd.size - self.offset
    }

    /// The next window's extents, in order. `None` at the end.
    pub fn next_window(&mut self) -> Result<Option<Vec<Extent>>> {
        let Some(window) = self.windows.next() else {
            self.verify_reads()?;
            // A snapshot that was deleted and is kept for its clones has been read correctly, but no longer exists.
            for snapshot in self.snapshots() {
                finishing::require_snapshot(&self.session, &snapshot.found.record.id)?;
            }
            return Ok(None);
        };
        let base = self.base.as_ref().map(|base| &base.reader.opened);
        let extents = self.diff.changes_in(window, base, &self.target.reader.opened);
        // If a snapshot has been removed, that explains an error of the diff too.
        self.verify_reads()?;
        let from_start = extents?.into_iter().map(|extent| extent.start.max(self.start)..extent.end);
        let in_volume = |extent: Extent| extent.start - self.offset..extent.end - self.offset;
        Ok(Some(from_start.filter(|extent| !extent.is_empty()).map(in_volume).collect()))
    }

    fn snapshots(&self) -> impl Iterator<Item = &ScannedSnapshot> {
        self.base.iter().chain([&self.target])
    }

    /// Fails with NOT_FOUND if a snapshot has been deleted, and with ABORTED if it has been moved or flattened.
    fn verify_reads(&self) -> Result<()> {
        for snapshot in self.snapshots() {
            if let Err(error) = snapshot.reader.verify() {
                finishing::require_snapshot(&self.session, &snapshot.found.record.id)?;
                return Err(error);
            }
        }
        Ok(())
    }
}

fn data_offset(snapshot: &ScannedSnapshot) -> Result<u64> {
    let Some(encryption) = snapshot.found.encryption().filter(|encryption| encryption.kind == EncryptionType::Luks)
    else {
        return Ok(0);
    };
    let header = luks_header(&snapshot.reader.opened)?;
    ensure!(
        header.is_none_or(|header| !header.has_integrity),
        Precondition,
        "dm-integrity mixes its tags and its journal with the data, so the volume's blocks cannot be tracked"
    );
    Ok(header.map_or(encryption.header_bytes, |header| header.data_offset))
}
