//! Makes stretches of one image equal to another's, for a move or a revert.
//!
//! Only what differs is written. So an image shares all it can with its snapshots, and work that is repeated costs only reads.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::ceph::{Extent, Header, Image, merged};
use crate::error::Result;
use crate::{parallel, progress};

const LEAST_CHUNK_BYTES: u64 = 4 << 20;
const BLOCK_BYTES: usize = 64 << 10;
const CHUNKS_AT_ONCE: usize = 4;

pub struct Overwrite<'a> {
    /// Past its end it counts as zeros.
    pub source: &'a Image,
    pub target: &'a Image,
    /// The target's, whose objects are freed where they would hold only zeros.
    pub object_size: u64,
    /// The target holds nothing, and need not be read.
    pub is_empty: bool,
}

/// Where the opened image, or the snapshot that it is set to, may hold data: an ancestor's too.
pub fn data_extents(header: &Header, opened: &Image) -> Result<Vec<Extent>> {
    if header.parent_pool.is_none() {
        return Ok(opened.own_objects()?);
    }
    let all = opened.data_windows(0, true)?.map(|window| opened.allocated(window)).collect::<Result<Vec<_>, _>>()?;
    Ok(merged(all.concat()))
}

impl Overwrite<'_> {
    /// Returns how many bytes it has changed.
    pub fn run(&self, what: &str, extents: &[Extent]) -> Result<u64> {
        let changed = self.for_each_chunk(what, extents, |offset, new, runs| {
            if is_zero(new) && !self.is_empty {
                self.target.write_zeros(offset, new.len())?;
                return Ok(true);
            }
            for run in runs {
                self.target.write(offset + run.start as u64, &new[run.clone()])?;
            }
            Ok(true)
        })?;
        self.target.flush()?;
        Ok(changed)
    }

    /// Writes nothing. Unless `to_the_end`, it stops at the first that it finds.
    pub fn differing_bytes(&self, extents: &[Extent], to_the_end: bool) -> Result<u64> {
        self.for_each_chunk("comparing, in MiB", extents, |_, _, runs| Ok(to_the_end || runs.is_empty()))
    }

    /// `work` is given a chunk's offset, the source's bytes and the runs that differ, and says whether to go on.
    fn for_each_chunk(
        &self,
        what: &str,
        extents: &[Extent],
        work: impl Fn(u64, &[u8], &[Range<usize>]) -> Result<bool> + Sync,
    ) -> Result<u64> {
        let (source_size, size, step) =
            (self.source.size()?, self.target.size()?, self.object_size.max(LEAST_CHUNK_BYTES));
        let aligned =
            merged(extents.iter().map(|extent| extent.start / step..extent.end.min(size).div_ceil(step)).collect());
        let offsets: Vec<u64> = aligned.into_iter().flatten().map(|number| number * step).collect();
        progress::begin_stage(what, (offsets.len() as u64 * step) >> 20);

        let has_ended = AtomicBool::new(false);
        let compare = |offset: u64| {
            let length = step.min(size - offset) as usize;
            let (mut new, mut old) = (vec![0; length], vec![0; length]);
            let within_source = source_size.saturating_sub(offset).min(length as u64) as usize;
            if within_source > 0 {
                self.source.read(offset, &mut new[..within_source])?;
            }
            if !self.is_empty {
                self.target.read(offset, &mut old)?;
            }
            let runs = differing_runs(&new, &old);
            let goes_on = work(offset, &new, &runs)?;
            progress::advance(step >> 20);
            Result::<_>::Ok((runs.iter().map(|run| run.len() as u64).sum::<u64>(), goes_on))
        };
        let unless_ended = |offset| {
            if has_ended.load(Ordering::Relaxed) {
                return Ok(0);
            }
            let outcome = compare(offset);
            has_ended.fetch_or(!matches!(outcome, Ok((_, true))), Ordering::Relaxed);
            outcome.map(|(bytes, _)| bytes)
        };
        parallel::map(offsets, CHUNKS_AT_ONCE, unless_ended).into_iter().sum()
    }
}

fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
    bytes.chunks(BLOCK_BYTES).all(|block| *block == ZEROS[..block.len()])
}

/// In whole blocks, with neighbours joined.
fn differing_runs(new: &[u8], old: &[u8]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (index, (new, _)) in
        new.chunks(BLOCK_BYTES).zip(old.chunks(BLOCK_BYTES)).enumerate().filter(|(_, (new, old))| new != old)
    {
        let block = index * BLOCK_BYTES..index * BLOCK_BYTES + new.len();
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
}
