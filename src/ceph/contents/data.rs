//! Finds where an open image has data or changes, and reads, writes and discards that data.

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

/// Work on a whole image is split into windows of this size, which limits the number of extents in memory.
const WINDOW_BYTES: u64 = 256 << 20;

/// Splits `range` into windows. Every window except the first starts at a multiple of the window size.
pub fn windows(range: Extent) -> impl Iterator<Item = Extent> + Send {
    let numbers = range.start / WINDOW_BYTES..range.end.div_ceil(WINDOW_BYTES);
    numbers.map(move |number| range.start.max(number * WINDOW_BYTES)..range.end.min((number + 1) * WINDOW_BYTES))
}

/// Sorts the extents, drops the empty extents, and joins extents that touch or overlap.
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

/// The callback of a diff. It receives each extent, and whether that extent holds data.
type Visitor<'a> = Mutex<&'a mut (dyn FnMut(Extent, bool) -> ControlFlow<()> + Send)>;

/// The arguments of one diff in librbd.
struct Diff<'a> {
    since: Option<&'a RbdSnapshot>,
    within: Extent,
    with_ancestors: bool,
    whole_objects: bool,
}

impl RbdSnapshot {
    /// Returns true if librbd can diff against this snapshot. Before Ceph 20, only a user snapshot can be the base of a
    /// diff.
    pub fn can_start_a_diff(&self) -> bool {
        self.kind == SnapshotKind::User || ffi::diff_by_id_function().is_some()
    }
}

impl Image {
    /// Returns true if the image has a data object. With `with_ancestors`, the objects of its ancestors count too.
    pub fn has_data(&self, with_ancestors: bool) -> CephResult<bool> {
        let footprint = self.footprint(with_ancestors)?;
        let (Some(first), Some(last)) = (footprint.first(), footprint.last()) else { return Ok(false) };
        let within = first.start..last.end.min(self.size()?);

        let mut found = false;
        let diff = Diff { since: None, within, with_ancestors, whole_objects: true };
        let outcome = self.visit(diff, &mut |_, has_data| {
            found |= has_data;
            if found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        // Stopping the diff early makes it fail with ECANCELED, so its outcome matters only if nothing was found.
        if found {
            return Ok(true);
        }
        outcome?;
        Ok(false)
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

    /// Returns the size of the image's own objects within a range. With `exact`, each object counts only up to the end
    /// of its data. Otherwise each object counts as full.
    pub fn used_bytes(&self, within: Extent, exact: bool) -> CephResult<u64> {
        Ok(self.own_extents(within, !exact)?.iter().map(|extent| extent.end - extent.start).sum())
    }

    /// Returns the extents where the image has objects of its own, in ascending order.
    pub fn own_objects(&self) -> CephResult<Vec<Extent>> {
        match self.known_objects()? {
            Some(extents) => Ok(extents),
            None => self.own_extents(0..self.size()?, true),
        }
    }

    fn own_extents(&self, within: Extent, whole_objects: bool) -> CephResult<Vec<Extent>> {
        let mut extents = Vec::new();
        self.visit(Diff { since: None, within, with_ancestors: false, whole_objects }, &mut |extent, has_data| {
            if has_data {
                extents.push(extent);
            }
            ControlFlow::Continue(())
        })?;
        Ok(merged(extents))
    }

    /// Returns extents that cover everything that was written, discarded or rolled back after the snapshot `since`.
    /// [`RbdSnapshot::can_start_a_diff`] must be true for that snapshot.
    pub fn changed_objects(&self, since: &RbdSnapshot) -> CephResult<Vec<Extent>> {
        let mut extents = self.written_objects(since)?;
        if self.pool.header(&self.id, &[])?.is_none_or(|header| header.features.contains(Features::FAST_DIFF)) {
            for window in windows_in(self.footprint_since(since)?, 0..self.size()?) {
                extents.extend(self.changed(since, window)?);
            }
        }
        Ok(merged(extents))
    }

    /// Returns the objects that were written or discarded after the snapshot `since`. With fast-diff, librbd reads only
    /// the object maps, and so misses the changes of `rbd snap rollback`.
    pub fn written_objects(&self, since: &RbdSnapshot) -> CephResult<Vec<Extent>> {
        let diff = Diff { since: Some(since), within: 0..self.size()?, with_ancestors: false, whole_objects: true };
        let mut extents = Vec::new();
        self.visit(diff, &mut |extent, _| {
            extents.push(extent);
            ControlFlow::Continue(())
        })?;
        Ok(merged(extents))
    }

    /// Returns the extents that hold data of the image or of an ancestor, in ascending order.
    pub fn allocated(&self, within: Extent) -> CephResult<Vec<Extent>> {
        self.exact_extents(None, within, false)
    }

    /// Returns the exact extents that were written or discarded after the snapshot `since`, in ascending order.
    /// [`RbdSnapshot::can_start_a_diff`] must be true for that snapshot.
    pub fn changed(&self, since: &RbdSnapshot, within: Extent) -> CephResult<Vec<Extent>> {
        self.exact_extents(Some(since), within, true)
    }

    fn exact_extents(&self, since: Option<&RbdSnapshot>, within: Extent, with_holes: bool) -> CephResult<Vec<Extent>> {
        let mut extents = Vec::new();
        self.visit(Diff { since, within, with_ancestors: true, whole_objects: false }, &mut |extent, has_data| {
            if has_data || with_holes {
                extents.push(extent);
            }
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
            // SAFETY: the pointer is `data` below, and the visitor behind it outlives the diff.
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
        let length = within.end - within.start;
        let visitor: Visitor<'_> = Mutex::new(visitor);
        let data = ptr::from_ref(&visitor).cast_mut().cast();
        let ancestors = u8::from(with_ancestors);
        let whole = u8::from(whole_objects);

        // `name` owns the string, and must live until the diff has ended.
        let name = match since {
            Some(since) => Some(c_string(&since.name)?),
            None => None,
        };
        let name_pointer = match &name {
            Some(name) => name.as_ptr(),
            None => ptr::null(),
        };

        // librbd finds only user snapshots by name.
        let status = if let Some(since) = since
            && since.kind != SnapshotKind::User
            && let Some(diff_by_id) = ffi::diff_by_id_function()
        {
            let flags = u32::from(ancestors | whole << 1);
            // SAFETY: the image is open, and librbd calls back only until it returns.
            unsafe { diff_by_id(self.raw, since.number, within.start, length, flags, relay, data) }
        } else {
            // SAFETY: the image is open, the name outlives the call, and librbd calls back only until it returns.
            unsafe {
                ffi::rbd_diff_iterate2(self.raw, name_pointer, within.start, length, ancestors, whole, relay, data)
            }
        };
        self.check(status, "look for data in")?;
        Ok(())
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> CephResult<()> {
        // SAFETY: the image is open, and the buffer has the length that is passed.
        let done = unsafe { ffi::rbd_read(self.raw, offset, buffer.len(), buffer.as_mut_ptr().cast()) };
        self.check(status_of_whole(done, buffer.len()), "read")?;
        Ok(())
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> CephResult<()> {
        // SAFETY: the image is open, and the buffer has the length that is passed.
        let write = || unsafe { ffi::rbd_write(self.raw, offset, bytes.len(), bytes.as_ptr().cast()) };
        self.change(|| status_of_whole(write(), bytes.len()), "write to")
    }

    /// Writes zeros to a range, and frees the objects that the range covers completely. Unlike a discard, this skips no
    /// part of the range.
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

    /// Frees the parts of the image that hold only zeros. The OSD checks and frees each object in one atomic operation.
    pub fn sparsify(&self, granularity: u64) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_sparsify(self.raw, granularity as usize) }, "sparsify")
    }

    pub fn flush(&self) -> CephResult<()> {
        // SAFETY: the image is open.
        self.check(unsafe { ffi::rbd_flush(self.raw) }, "flush")?;
        Ok(())
    }
}

/// Converts the result of a read or write into a status. A partial read or write counts as EIO.
fn status_of_whole(done: isize, length: usize) -> c_int {
    match usize::try_from(done) {
        Ok(done) if done == length => 0,
        Ok(_) => -libc::EIO,
        Err(_) => c_int::try_from(done).unwrap_or(-libc::EOVERFLOW),
    }
}
