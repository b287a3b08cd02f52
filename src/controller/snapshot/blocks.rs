//! Changed-block tracking: the extents of a snapshot, one window of the image at a time.

use super::history::History;
use crate::ceph::{Extent, merged, windows_in};
use crate::config::Secrets;
use crate::controller::Controller;
use crate::error::{Result, ensure};
use crate::id::{SnapshotId, SnapshotRef};
use crate::resolve;
use crate::session::Session;
use crate::store::{FoundSnapshot, chain, lookup, luks_header, snapshots};

pub struct BlockScan {
    session: Session,
    base: Option<FoundSnapshot>,
    target: FoundSnapshot,
    /// `None` without a base, or where librbd cannot compare the two.
    history: Option<History>,
    /// Where the volume begins in its image, after any LUKS header.
    offset: u64,
    /// In the image.
    start: u64,
    windows: Box<dyn Iterator<Item = Extent> + Send>,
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
    let session = lookup::connect(&controller.backend, &target.volume, secrets)?;
    let open = |id: &SnapshotId| {
        let is_near = id.volume.cluster == target.volume.cluster || session.cluster.answers_to(&id.volume.cluster);
        ensure!(is_near, Invalid, "the two snapshots must be of one volume");
        let mut found = snapshots::existing(&session, id)?;
        found.opened.select(&found.rbd)?;
        Result::<_>::Ok(found)
    };
    let (base, target) = (base.map(open).transpose()?, open(target)?);
    let history = base.as_ref().map(|base| History::between(base, &target)).transpose()?.flatten();
    let offset = data_offset(&target)?.min(target.rbd.size);
    let (size, start) = (target.rbd.size - offset, u64::try_from(start).unwrap_or(u64::MAX));
    ensure!(start <= size, OutOfRange, "starting_offset must be from 0 to the snapshot's size, {size}");
    let footprint = match (&base, &history) {
        (None, _) => target.opened.footprint(true)?,
        (_, Some(history)) => history.footprint()?,
        (Some(base), None) => [base.opened.footprint(true)?, target.opened.footprint(true)?].concat(),
    };
    let windows = Box::new(windows_in(footprint, start + offset..size + offset));
    Ok(BlockScan { session, base, target, history, offset, start: start + offset, windows })
}

impl BlockScan {
    pub fn size(&self) -> u64 {
        self.target.rbd.size - self.offset
    }

    /// The next window's extents, in order. `None` at the end.
    pub fn next_window(&mut self) -> Result<Option<Vec<Extent>>> {
        let Some(window) = self.windows.next() else { return self.ensure_unchanged().map(|()| None) };
        let opened = &self.target.opened;
        let extents = match (&self.base, &self.history) {
            (None, _) => opened.allocated(window)?,
            (_, Some(history)) => history.changed(window)?,
            // Whatever changed is in one of these.
            (Some(base), None) => {
                let in_base = base.opened.allocated(window.start..window.end.min(base.rbd.size))?;
                merged([in_base, opened.allocated(window)?].concat())
            }
        };
        self.base.iter().chain([&self.target]).try_for_each(|found| chain::ensure_parent_is_kept(&found.holder))?;
        let from_start = extents.into_iter().map(|extent| extent.start.max(self.start)..extent.end);
        let in_volume = |extent: Extent| extent.start - self.offset..extent.end - self.offset;
        Ok(Some(from_start.filter(|extent| !extent.is_empty()).map(in_volume).collect()))
    }

    /// The diff of a snapshot that has been removed does not fail. It is wrong.
    fn ensure_unchanged(&self) -> Result<()> {
        self.base
            .iter()
            .chain([&self.target])
            .try_for_each(|found| snapshots::existing(&self.session, &found.record.id).map(drop))
    }
}

fn data_offset(snapshot: &FoundSnapshot) -> Result<u64> {
    let Some(encryption) = snapshot.encryption().filter(|encryption| !encryption.fscrypt) else { return Ok(0) };
    let header = luks_header(&snapshot.opened)?;
    ensure!(
        header.is_none_or(|header| !header.has_integrity),
        Precondition,
        "dm-integrity mixes its tags and its journal with the data, so the volume's blocks cannot be tracked"
    );
    Ok(header.map_or(encryption.header_bytes, |header| header.data_offset))
}
