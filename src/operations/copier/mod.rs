//! Copies data from one image to another, for a restore that cannot clone, for a move and for a revert.
//!
//! The copier works in chunks. It reads a chunk, verifies the read if the source is a [`SnapshotReader`], and only then
//! writes the chunk. It reports its progress and checks for cancellation between chunks, and it flushes the target
//! before it reports success or a checkpoint. The module `changed_extents` decides which extents need to be copied.

mod reencryption;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

pub use reencryption::Reencryption;

use crate::ceph::{Extent, Image, merged};
use crate::error::Result;
use crate::store::SnapshotReader;
use crate::{fail_point, parallel, progress};

const CHUNK_BYTES: u64 = 4 << 20;
/// The unit in which the source and the target are compared.
const BLOCK_BYTES: usize = 64 << 10;
const CHUNKS_AT_ONCE: usize = 4;

#[derive(Clone, Copy)]
pub enum CopySource<'a> {
    /// Each read is verified before its data is written.
    Snapshot(&'a SnapshotReader),
    /// An image that may change while it is read. The caller must copy those changes in a later pass.
    Unverified(&'a Image),
}

#[derive(Clone, Copy)]
pub enum WriteMode<'a> {
    /// Writes exactly the extents, without reading the target. This mode copies one chunk at a time, because a
    /// controller may run many restores at once.
    Exact { reencryption: Option<&'a Reencryption> },
    /// Widens the extents to whole objects of the target, and writes only the blocks that differ. The target then
    /// shares as much as possible with its snapshots, and repeated work costs only reads. An object that would hold
    /// only zeros is freed. The source counts as zeros past its end.
    Differences { object_size: u64, is_target_empty: bool },
}

pub struct Copier<'a> {
    pub source: CopySource<'a>,
    pub target: &'a Image,
    pub mode: WriteMode<'a>,
}

/// Extents of the source that are read together and then verified once.
type Chunk = Vec<Extent>;

/// Data that has been read from the source, and has not been written yet.
struct Piece {
    /// The offset in the target.
    offset: u64,
    bytes: Vec<u8>,
    /// The ranges of `bytes` that must be written.
    changes: Vec<Range<usize>>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Action {
    Write,
    Count,
    /// Stops soon after it has found the first change.
    FindFirst,
}

impl CopySource<'_> {
    fn image(&self) -> &Image {
        match self {
            Self::Snapshot(reader) => &reader.opened,
            Self::Unverified(image) => image,
        }
    }

    fn verify(&self) -> Result<()> {
        match self {
            Self::Snapshot(reader) => reader.verify(),
            Self::Unverified(_) => Ok(()),
        }
    }
}

impl Copier<'_> {
    /// Makes the target equal to the source within `extents`, and returns how many bytes it has changed.
    pub fn copy(&self, stage: &str, extents: &[Extent]) -> Result<u64> {
        let changed_bytes = self.run_stage(stage, extents, Action::Write)?;
        self.target.flush()?;
        Ok(changed_bytes)
    }

    /// Returns how many bytes [`Self::copy`] would change. It writes nothing.
    pub fn count_changes(&self, extents: &[Extent]) -> Result<u64> {
        self.run_stage("comparing", extents, Action::Count)
    }

    /// Returns whether [`Self::copy`] would change anything. It writes nothing.
    pub fn has_changes(&self, extents: &[Extent]) -> Result<bool> {
        Ok(self.run_stage("comparing", extents, Action::FindFirst)? > 0)
    }

    /// Copies all allocated data from the offset `start` on, one window of the image at a time. After each window that
    /// has data, it calls `checkpoint` with the offset from which a second run can resume.
    pub fn restore_from(&self, start: u64, mut checkpoint: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let source = self.source.image();
        let size_in_mib = source.size()? >> 20;
        progress::begin_stage("copying, in MiB", size_in_mib);
        for window in source.data_windows(start, true)? {
            fail_point::named(format_args!("restore.copy_at_{}", window.start >> 20));
            if let Some(progress) = progress::current() {
                progress.set_figures(window.start >> 20, size_in_mib);
            }
            let extents = source.allocated(window.clone())?;
            self.run_chunks(self.chunks(&extents)?, Action::Write)?;
            if !extents.is_empty() {
                self.target.flush()?;
                checkpoint(window.end)?;
            }
        }
        if let Some(progress) = progress::current() {
            progress.set_figures(size_in_mib, size_in_mib);
        }
        Ok(())
    }

    fn run_stage(&self, stage: &str, extents: &[Extent], action: Action) -> Result<u64> {
        let chunks = self.chunks(extents)?;
        progress::begin_stage(format_args!("{stage}, in MiB"), chunks.iter().map(mebibytes_in).sum());
        self.run_chunks(chunks, action)
    }

    fn chunks(&self, extents: &[Extent]) -> Result<Vec<Chunk>> {
        match self.mode {
            WriteMode::Exact { reencryption: None } => Ok(exact_chunks(extents)),
            WriteMode::Exact { reencryption: Some(reencryption) } => {
                let size = self.source.image().size()?;
                let sectors = extents.iter().map(|extent| reencryption.sectors_of(extent.clone(), size));
                Ok(exact_chunks(&Vec::from_iter(sectors)))
            }
            WriteMode::Differences { object_size, .. } => {
                Ok(aligned_chunks(extents, object_size.max(CHUNK_BYTES), self.target.size()?))
            }
        }
    }

    /// Returns the number of bytes that have changed, or that would change.
    fn run_chunks(&self, chunks: Vec<Chunk>, action: Action) -> Result<u64> {
        let threads = match self.mode {
            WriteMode::Exact { .. } => 1,
            WriteMode::Differences { .. } => CHUNKS_AT_ONCE,
        };
        let source_size = self.source.image().size()?;
        let must_stop = AtomicBool::new(false);
        let outcomes = parallel::map(chunks, threads, |chunk| {
            if must_stop.load(Ordering::Relaxed) {
                return Ok(0);
            }
            let outcome = self.run_chunk(&chunk, source_size, action);
            let is_last = match outcome {
                Ok(changed_bytes) => changed_bytes > 0 && action == Action::FindFirst,
                Err(_) => true,
            };
            must_stop.fetch_or(is_last, Ordering::Relaxed);
            outcome
        });
        let mut changed_bytes = 0;
        for outcome in outcomes {
            changed_bytes += outcome?;
        }
        // This last verification covers the list of extents, and the chunks that seemed to need no write.
        self.source.verify()?;
        Ok(changed_bytes)
    }

    fn run_chunk(&self, chunk: &Chunk, source_size: u64, action: Action) -> Result<u64> {
        progress::ensure_not_cancelled()?;
        let mut pieces = Vec::new();
        let mut changed_bytes = 0;
        for extent in chunk {
            let piece = self.read(extent, source_size)?;
            changed_bytes += piece.changes.iter().map(|change| change.len() as u64).sum::<u64>();
            pieces.push(piece);
        }
        if action == Action::Write {
            // A second run of a restore writes only where the snapshot has data, so it would not repair a wrong write.
            if changed_bytes > 0 {
                self.source.verify()?;
            }
            for piece in &pieces {
                self.write(piece)?;
            }
            fail_point::named("copy.chunk_written");
        }
        progress::advance(mebibytes_in(chunk));
        Ok(changed_bytes)
    }

    fn read(&self, extent: &Extent, source_size: u64) -> Result<Piece> {
        let mut offset = extent.start;
        let mut bytes = vec![0; (extent.end - extent.start) as usize];
        let within_source = extent.end.min(source_size).saturating_sub(offset) as usize;
        if within_source > 0 {
            self.source.image().read(offset, &mut bytes[..within_source])?;
        }
        let mut changes = Vec::new();
        match self.mode {
            WriteMode::Exact { reencryption } => {
                if let Some(reencryption) = reencryption {
                    offset = reencryption.apply(offset, &mut bytes);
                }
                changes.push(0..bytes.len());
            }
            WriteMode::Differences { is_target_empty, .. } => {
                let mut in_target = vec![0; bytes.len()];
                if !is_target_empty {
                    self.target.read(offset, &mut in_target)?;
                }
                changes = differing_runs(&bytes, &in_target);
            }
        }
        Ok(Piece { offset, bytes, changes })
    }

    fn write(&self, piece: &Piece) -> Result<()> {
        let frees_objects = matches!(self.mode, WriteMode::Differences { is_target_empty: false, .. });
        if frees_objects && is_zero(&piece.bytes) {
            self.target.write_zeros(piece.offset, piece.bytes.len())?;
            return Ok(());
        }
        for change in &piece.changes {
            self.target.write(piece.offset + change.start as u64, &piece.bytes[change.clone()])?;
        }
        Ok(())
    }
}

/// Splits long extents and groups short extents, so that each chunk but the last has at least `CHUNK_BYTES`.
fn exact_chunks(extents: &[Extent]) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    let mut chunk = Chunk::new();
    let mut chunk_bytes = 0;
    for extent in extents {
        for start in extent.clone().step_by(CHUNK_BYTES as usize) {
            let end = extent.end.min(start + CHUNK_BYTES);
            chunk.push(start..end);
            chunk_bytes += end - start;
            if chunk_bytes >= CHUNK_BYTES {
                chunks.push(std::mem::take(&mut chunk));
                chunk_bytes = 0;
            }
        }
    }
    if !chunk.is_empty() {
        chunks.push(chunk);
    }
    chunks
}

/// Returns the chunks that cover `extents` in an image of `size`. Each chunk starts at a multiple of `chunk_bytes`.
fn aligned_chunks(extents: &[Extent], chunk_bytes: u64, size: u64) -> Vec<Chunk> {
    let mut numbers = Vec::new();
    for extent in extents {
        numbers.push(extent.start / chunk_bytes..extent.end.min(size).div_ceil(chunk_bytes));
    }
    let mut chunks = Vec::new();
    for number in merged(numbers).into_iter().flatten() {
        let start = number * chunk_bytes;
        let extent = start..size.min(start + chunk_bytes);
        chunks.push(vec![extent]);
    }
    chunks
}

fn mebibytes_in(chunk: &Chunk) -> u64 {
    chunk.iter().map(|extent| extent.end - extent.start).sum::<u64>() >> 20
}

fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
    bytes.chunks(BLOCK_BYTES).all(|block| *block == ZEROS[..block.len()])
}

/// Returns the blocks in which `new` differs from `old`, with adjacent blocks joined.
fn differing_runs(new: &[u8], old: &[u8]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (index, (new_block, old_block)) in new.chunks(BLOCK_BYTES).zip(old.chunks(BLOCK_BYTES)).enumerate() {
        if new_block == old_block {
            continue;
        }
        let block = index * BLOCK_BYTES..index * BLOCK_BYTES + new_block.len();
        match runs.last_mut() {
            Some(last) if last.end == block.start => last.end = block.end,
            _ => runs.push(block),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_each_difference_and_end_with_the_chunk() {
        let old = vec![0; 4 * BLOCK_BYTES + 512];
        let mut new = old.clone();
        assert_eq!(differing_runs(&new, &old), []);
        for at in [BLOCK_BYTES - 1, BLOCK_BYTES, 4 * BLOCK_BYTES + 511] {
            new[at] = 1;
        }
        assert_eq!(differing_runs(&new, &old), [0..2 * BLOCK_BYTES, 4 * BLOCK_BYTES..new.len()]);
        assert!(is_zero(&old) && !is_zero(&new[3 * BLOCK_BYTES..]));
    }

    #[test]
    fn exact_chunks_cover_the_extents_and_nothing_else() {
        let chunks =
            exact_chunks(&[0..512, 600..600, 1024..1024 + CHUNK_BYTES + 1, 3 * CHUNK_BYTES..3 * CHUNK_BYTES + 7]);
        let split = 1024 + CHUNK_BYTES;
        assert_eq!(chunks, [[0..512, 1024..split], [split..split + 1, 3 * CHUNK_BYTES..3 * CHUNK_BYTES + 7]]);
    }

    #[test]
    fn aligned_chunks_do_not_repeat_and_end_with_the_target() {
        let chunks = aligned_chunks(&[25..90, 3..4, 1..2, 50..60], 10, 35);
        assert_eq!(chunks.concat(), [0..10, 20..30, 30..35]);
    }
}
