//! Where an open image has data, and the data itself.

use std::ffi::{c_int, c_void};
use std::ops::{ControlFlow, Range};
use std::ptr;

use parking_lot::Mutex;

use super::footprint::windows_in;
use crate::ceph::error::{CephResult, c_string};
use crate::ceph::ffi;
use crate::ceph::rbd::image::Image;
use crate::ceph::rbd::layout::Features;
use crate::ceph::rbd::snapshot::{RbdSnapshot, SnapshotKind};

/// A range of bytes in an image.
pub type Extent = Range<u64>;

/// Work on a whole image goes in steps of this size, which bounds the extents held at once.
const WINDOW_BYTES: u64 = 256 << 20;

/// The windows that cover `range`. All but the first start at the same places, wherever the range does.
pub fn windows(range: Extent) -> impl Iterator<Item = Extent> + Send {
    let numbers = range.start / WINDOW_BYTES..range.end.div_ceil(WINDOW_BYTES);
    numbers.map(move |number| range.start.max(number * WINDOW_BYTES)..range.end.min((number + 1) * WINDOW_BYTES))
}

/// In ascending order, with those that touch or overlap joined.
pub fn merged(mut extents: Vec<Extent>) -> Vec<Extent> {
    extents.retain(|extent| !extent.is_empty());
    extents.sort_unstable_by_key(|extent| extent.start);
    extents.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    extents
}

/// Is given each extent, and whether it holds data.
type Visitor<'a> = Mutex<&'a mut (dyn FnMut(Extent, bool) -> ControlFlow<()> + Send)>;

struct Diff<'a> {
    since: Option<&'a RbdSnapshot>,
    within: Extent,
    with_ancestors: bool,
    whole_objects: bool,
}

impl RbdSnapshot {
    pub fn can_start_a_diff(&self) -> bool {
        self.kind == SnapshotKind::User || ffi::diff_by_id_function().is_some()
    }
}

impl Image {
    /// Whether the image has an object of its own or, if asked, one of an ancestor's.
    pub fn has_data(&self, with_ancestors: bool) -> CephResult<bool> {
        let (footprint, mut found) = (self.footprint(with_ancestors)?, false);
        let Some((first, last)) = footprint.first().zip(footprint.last()) else { return Ok(false) };
        let diff =
            Diff { since: None, within: first.start..last.end.min(self.size()?), with_ancestors, whole_objects: true };
        let outcome = self.visit(diff, &mut |_, has_data| {
            found |= has_data;
            if found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        Ok(found || outcome.map(|()| false)?)
    }

    /// Whether every byte is zero. It reads what is allocated, up to the first byte that is not zero.
    pub fn reads_as_zeros(&self) -> CephResult<bool> {
        const READ_BYTES: u64 = 4 << 20;
        let mut buffer = Vec::new();
        for window in self.data_windows(0, true)? {
            for extent in self.allocated(window)? {
                for offset in extent.clone().step_by(READ_BYTES as usize) {
                    buffer.resize(READ_BYTES.min(extent.end - offset) as usize, 0);
                    self.read(offset, &mut buffer)?;
                    if buffer.iter().any(|byte| *byte != 0) {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    /// The size of the image's own objects: each counted whole, or else `exact`, up to the end of its data.
    pub fn used_bytes(&self, within: Extent, exact: bool) -> CephResult<u64> {
        Ok(self.own_extents(within, !exact)?.iter().map(|extent| extent.end - extent.start).sum())
    }

    /// Where the image has objects of its own, in order.
    pub fn own_objects(&self) -> CephResult<Vec<Extent>> {
        self.known_objects()?.map_or_else(|| self.own_extents(0..self.size()?, true), Ok)
    }

    fn own_extents(&self, within: Extent, whole_objects: bool) -> CephResult<Vec<Extent>> {
        let mut extents = Vec::new();
        self.visit(Diff { since: None, within, with_ancestors: false, whole_objects }, &mut |extent, has_data| {
            extents.extend(has_data.then_some(extent));
            ControlFlow::Continue(())
        })?;
        Ok(merged(extents))
    }

    /// Covers all that was written, discarded or rolled back since a snapshot that can start a diff.
    pub fn changed_objects(&self, since: &RbdSnapshot) -> CephResult<Vec<Extent>> {
        let mut extents = self.written_objects(since)?;
        if self.pool.header(&self.id, &[])?.is_none_or(|header| header.features.contains(Features::FAST_DIFF)) {
            for window in windows_in(self.footprint_since(since)?, 0..self.size()?) {
                extents.extend(self.changed(since, window)?);
            }
        }
        Ok(merged(extents))
    }

    /// The same from the object maps alone, if it has fast-diff. Those miss what `rbd snap rollback` has changed.
    pub fn written_objects(&self, since: &RbdSnapshot) -> CephResult<Vec<Extent>> {
        let diff = Diff { since: Some(since), within: 0..self.size()?, with_ancestors: false, whole_objects: true };
        let mut extents = Vec::new();
        self.visit(diff, &mut |extent, _| {
            extents.push(extent);
            ControlFlow::Continue(())
        })?;
        Ok(merged(extents))
    }

    /// The extents that hold data, an ancestor's too, in order.
    pub fn allocated(&self, within: Extent) -> CephResult<Vec<Extent>> {
        self.collect(None, within, false)
    }

    /// The extents that were written or discarded since a snapshot that can start a diff, likewise.
    pub fn changed(&self, since: &RbdSnapshot, within: Extent) -> CephResult<Vec<Extent>> {
        self.collect(Some(since), within, true)
    }

    fn collect(&self, since: Option<&RbdSnapshot>, within: Extent, with_holes: bool) -> CephResult<Vec<Extent>> {
        let mut extents = Vec::new();
        self.visit(Diff { since, within, with_ancestors: true, whole_objects: false }, &mut |extent, has_data| {
            extents.extend((has_data || with_holes).then_some(extent));
            ControlFlow::Continue(())
        })?;
        Ok(merged(extents))
    }

    fn visit(
        &self,
        diff: Diff<'_>,
        visitor: &mut (dyn FnMut(Extent, bool) -> ControlFlow<()> + Send),
    ) -> CephResult<()> {
        extern "C" fn relay(offset: u64, length: usize, has_data: c_int, visitor: *mut c_void) -> c_int {
            // SAFETY: this is the visitor below, which outlives the iteration.
            let mut visitor = unsafe { &*visitor.cast::<Visitor<'_>>() }.lock();
            if visitor(offset..offset.saturating_add(length as u64), has_data != 0).is_break() {
                -libc::ECANCELED
            } else {
                0
            }
        }
        let Diff { since, within, with_ancestors, whole_objects } = diff;
        if within.is_empty() {
            return Ok(());
        }
        let (visitor, length): (Visitor<'_>, _) = (Mutex::new(visitor), within.end - within.start);
        let (name, data) =
            (since.map(|since| c_string(&since.name)).transpose()?, ptr::from_ref(&visitor).cast_mut().cast());
        let unnamed = since.filter(|since| since.kind != SnapshotKind::User);
        let (ancestors, whole) = (u8::from(with_ancestors), u8::from(whole_objects));
        // SAFETY: the image is open, the name outlives the call, and librbd calls back only until it returns.
        let status = unsafe {
            match unnamed.and_then(|since| Some((since, ffi::diff_by_id_function()?))) {
                Some((since, by_id)) => {
                    by_id(self.raw, since.number, within.start, length, (ancestors | whole << 1).into(), relay, data)
                }
                None => {
                    let name = name.as_ref().map_or(ptr::null(), |name| name.as_ptr());
                    ffi::rbd_diff_iterate2(self.raw, name, within.start, length, ancestors, whole, relay, data)
                }
            }
        };
        self.check(status, "look for data in").map(drop)
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> CephResult<()> {
        // SAFETY: the image is open, and the buffer has the length that is passed.
        let done = unsafe { ffi::rbd_read(self.raw, offset, buffer.len(), buffer.as_mut_ptr().cast()) };
        self.check(status_of_whole(done, buffer.len()), "read").map(drop)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> CephResult<()> {
        // SAFETY: the image is open, and the buffer has the length that is passed.
        let write = || unsafe { ffi::rbd_write(self.raw, offset, bytes.len(), bytes.as_ptr().cast()) };
        self.change(|| status_of_whole(write(), bytes.len()), "write to")
    }

    /// Unlike a discard, it leaves out no part of the range. Whole objects are freed.
    pub fn write_zeros(&self, offset: u64, length: usize) -> CephResult<()> {
        // SAFETY: the image is open.
        let write = || unsafe { ffi::rbd_write_zeroes(self.raw, offset, length, 0, 0) };
        self.change(|| c_int::try_from(write().min(0)).unwrap_or(-libc::EOVERFLOW), "write zeros to")
    }

    /// Frees the range. The snapshots keep their data.
    pub fn discard(&self, range: Extent) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_discard(self.raw, range.start, range.end - range.start) }, "discard data of")
    }

    /// Frees what is all zeros. The OSD checks and frees each object in one step.
    pub fn sparsify(&self, granularity: u64) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_sparsify(self.raw, granularity as usize) }, "sparsify")
    }

    pub fn flush(&self) -> CephResult<()> {
        // SAFETY: the image is open.
        self.check(unsafe { ffi::rbd_flush(self.raw) }, "flush").map(drop)
    }
}

/// A read or write that has done only a part has failed.
fn status_of_whole(done: isize, length: usize) -> c_int {
    match usize::try_from(done) {
        Ok(done) if done == length => 0,
        Ok(_) => -libc::EIO,
        Err(_) => c_int::try_from(done).unwrap_or(-libc::EOVERFLOW),
    }
}
