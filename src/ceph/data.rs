//! Where an open image has data, and the data itself.

use std::ffi::{c_int, c_void};
use std::ops::{ControlFlow, Range};
use std::ptr;
use std::sync::Mutex;

use rustix::io::Errno;

use super::error::{CephError, CephResult, c_string};
use super::ffi;
use super::image::Image;
use super::snapshot::RbdSnapshot;
use crate::progress::lock;

/// A range of bytes in an image.
pub type Extent = Range<u64>;

/// Work on a whole image goes in steps of this size, which bounds the extents held at once.
const WINDOW_BYTES: u64 = 256 << 20;

/// The windows that cover `range`. They start at the same places wherever the range does.
pub fn windows(range: Extent) -> impl Iterator<Item = Extent> + Send {
    let numbers = range.start / WINDOW_BYTES..range.end.div_ceil(WINDOW_BYTES);
    numbers.map(move |number| number * WINDOW_BYTES..range.end.min((number + 1) * WINDOW_BYTES))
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

impl Image {
    /// Whether the image has an object of its own or, if asked, one of an ancestor's.
    pub fn has_data(&self, with_ancestors: bool) -> CephResult<bool> {
        let mut found = false;
        let diff = Diff { since: None, within: 0..self.size()?, with_ancestors, whole_objects: true };
        let outcome = self.visit(diff, &mut |_, has_data| {
            found |= has_data;
            if found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        Ok(found || outcome.map(|()| false)?)
    }

    /// The size of the image's own objects: each counted whole, or else `exact`, up to the end of its data.
    pub fn used_bytes(&self, within: Extent, exact: bool) -> CephResult<u64> {
        let mut extents = Vec::new();
        self.visit(
            Diff { since: None, within, with_ancestors: false, whole_objects: !exact },
            &mut |extent, has_data| {
                extents.extend(has_data.then_some(extent));
                ControlFlow::Continue(())
            },
        )?;
        Ok(merged(extents).iter().map(|extent| extent.end - extent.start).sum())
    }

    /// The extents that hold data, an ancestor's too, in order.
    pub fn allocated(&self, within: Extent) -> CephResult<Vec<Extent>> {
        self.collect(None, within, false)
    }

    /// The extents that were written or discarded since a snapshot of kind user, likewise.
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
            let mut visitor = lock(unsafe { &*visitor.cast::<Visitor<'_>>() });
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
        let (visitor, name): (Visitor<'_>, _) =
            (Mutex::new(visitor), since.map(|since| c_string(&since.name)).transpose()?);
        let (since, data) =
            (name.as_ref().map_or(ptr::null(), |name| name.as_ptr()), ptr::from_ref(&visitor).cast_mut().cast());
        let length = within.end - within.start;
        // SAFETY: the image is open, the name outlives the call, and librbd calls back only until it returns.
        let status = unsafe {
            ffi::rbd_diff_iterate2(
                self.raw,
                since,
                within.start,
                length,
                with_ancestors.into(),
                whole_objects.into(),
                relay,
                data,
            )
        };
        self.check(status, "look for data in").map(drop)
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> CephResult<()> {
        // SAFETY: the image is open, and the buffer has the length that is passed.
        self.check_whole(
            unsafe { ffi::rbd_read(self.raw, offset, buffer.len(), buffer.as_mut_ptr().cast()) },
            buffer.len(),
            "read",
        )
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> CephResult<()> {
        // SAFETY: the image is open, and the buffer has the length that is passed.
        self.check_whole(
            unsafe { ffi::rbd_write(self.raw, offset, bytes.len(), bytes.as_ptr().cast()) },
            bytes.len(),
            "write",
        )
    }

    /// Frees what is all zeros. The OSD checks and frees each object in one step.
    pub fn sparsify(&self, granularity: u64) -> CephResult<()> {
        // SAFETY: the image is open.
        self.check_change(unsafe { ffi::rbd_sparsify(self.raw, granularity as usize) }, "sparsify")
    }

    pub fn flush(&self) -> CephResult<()> {
        // SAFETY: the image is open.
        self.check(unsafe { ffi::rbd_flush(self.raw) }, "flush").map(drop)
    }

    fn check_whole(&self, status: isize, length: usize, action: &str) -> CephResult<()> {
        let done = self.check(c_int::try_from(status).unwrap_or(-libc::EOVERFLOW), action)?;
        if done == length {
            Ok(())
        } else {
            Err(CephError::new(Errno::IO, format_args!("{action} all {length} bytes")))
        }
    }
}
