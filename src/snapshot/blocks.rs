//! Changed-block tracking: the extents of a snapshot, one window of the image at a time.

use super::Found;
use crate::ceph::{Extent, SnapshotKind, merged, windows};
use crate::config::Secrets;
use crate::error::{Result, ensure};
use crate::host::luks;
use crate::legacy::SnapshotRef;
use crate::volume::{Session, Volumes};

pub struct BlockScan {
    session: Session,
    base: Option<Found>,
    target: Found,
    /// Where the volume begins in its image, after any LUKS header.
    offset: u64,
    /// In the image.
    start: u64,
    windows: Box<dyn Iterator<Item = Extent> + Send>,
}

impl Volumes {
    /// With no `base`, the scan gives what is allocated.
    pub fn scan_blocks(
        &self,
        base: Option<&SnapshotRef>,
        target: &SnapshotRef,
        start: i64,
        secrets: &Secrets,
    ) -> Result<BlockScan> {
        let resolve = |reference| self.backend.existing_snapshot_id(reference, secrets);
        let (base, target) = (base.map(resolve).transpose()?, &resolve(target)?);
        let base = base.as_ref();
        let session = self.backend.connect(&target.volume.cluster, secrets)?;
        ensure!(
            base.is_none_or(|base| base.volume == target.volume),
            Invalid,
            "the two snapshots must be of one volume, and both taken by this driver"
        );
        let open = |id| {
            let mut found = session.existing_snapshot(id)?;
            found.image.select(&found.rbd)?;
            Result::<_>::Ok(found)
        };
        let (base, target) = (base.map(open).transpose()?, open(target)?);
        let in_order = base.as_ref().is_none_or(|base| base.rbd.number <= target.rbd.number);
        ensure!(in_order, Invalid, "the base snapshot is later than the target; swap them");
        let offset = data_offset(&target)?.min(target.rbd.size);
        let (size, start) = (target.rbd.size - offset, u64::try_from(start).unwrap_or(u64::MAX));
        ensure!(start <= size, OutOfRange, "starting_offset must be from 0 to the snapshot's size, {size}");
        let windows = Box::new(windows(start + offset..size + offset));
        Ok(BlockScan { session, base, target, offset, start: start + offset, windows })
    }
}

impl BlockScan {
    pub fn size(&self) -> u64 {
        self.target.rbd.size - self.offset
    }

    /// The next window's extents, in order. `None` at the end.
    pub fn next_window(&mut self) -> Result<Option<Vec<Extent>>> {
        let Some(window) = self.windows.next() else { return self.ensure_unchanged().map(|()| None) };
        let image = &self.target.image;
        let extents = match &self.base {
            None => image.allocated(window)?,
            Some(base) if base.rbd.number == self.target.rbd.number => Vec::new(),
            Some(base) if base.rbd.kind == SnapshotKind::User => image.changed(&base.rbd, window)?,
            // librbd's diff cannot start at a group's snapshot. Whatever changed is in one of these.
            Some(base) => {
                let in_base = base.image.allocated(window.start..window.end.min(base.rbd.size))?;
                merged([in_base, image.allocated(window)?].concat())
            }
        };
        self.base.iter().chain([&self.target]).try_for_each(Found::ensure_not_flattened)?;
        let from_start = extents.into_iter().map(|extent| extent.start.max(self.start)..extent.end);
        let in_volume = |extent: Extent| extent.start - self.offset..extent.end - self.offset;
        Ok(Some(from_start.filter(|extent| !extent.is_empty()).map(in_volume).collect()))
    }

    /// The diff of a snapshot that has been removed does not fail. It is wrong.
    fn ensure_unchanged(&self) -> Result<()> {
        self.base
            .iter()
            .chain([&self.target])
            .try_for_each(|found| self.session.existing_snapshot(&found.record.id).map(drop))
    }
}

fn data_offset(snapshot: &Found) -> Result<u64> {
    let Some(encryption) = snapshot.encryption() else { return Ok(0) };
    let mut start = vec![0; snapshot.rbd.size.min(luks::Header::PROBE_BYTES as u64) as usize];
    snapshot.image.read(0, &mut start)?;
    Ok(luks::Header::parse(&start)?.map_or(encryption.header_bytes, |header| header.data_offset))
}
