//! Reads of an object's keys and values, of which many can be under way at once.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uchar};
use std::fmt::Display;
use std::ptr;

use ceph::rados as sys;

use crate::ceph::error::{CephResult, c_string, owned_bytes, owned_string};
use crate::ceph::{Pool, ffi};

pub type Omap = BTreeMap<String, Vec<u8>>;

/// What librados writes to when the answer comes.
#[derive(Default)]
struct Answer {
    iter: sys::rados_omap_iter_t,
    result: c_int,
    has_more: c_uchar,
}

pub struct OmapRead {
    pool: Pool,
    op: sys::rados_read_op_t,
    /// Null unless the operation has been sent.
    completion: sys::rados_completion_t,
    answer: *mut Answer,
}

impl OmapRead {
    pub fn of_keys(pool: &Pool, object: &str, keys: &[&str]) -> CephResult<Self> {
        let keys = keys.iter().map(|key| c_string(key)).collect::<CephResult<Vec<_>>>()?;
        let pointers: Vec<*const c_char> = keys.iter().map(|key| key.as_ptr()).collect();
        let read = Self::new(pool);
        // SAFETY: librados copies the keys, and the answer lives until the read has ended.
        unsafe {
            let (iter, result) = (&raw mut (*read.answer).iter, &raw mut (*read.answer).result);
            sys::rados_read_op_omap_get_vals_by_keys(read.op, pointers.as_ptr(), pointers.len(), iter, result);
        }
        read.send(object)
    }

    /// Up to `max` keys with `prefix` that sort after `after`.
    fn of_page(pool: &Pool, object: &str, prefix: &str, after: &str, max: u64) -> CephResult<Self> {
        let (prefix, after, read) = (c_string(prefix)?, c_string(after)?, Self::new(pool));
        // SAFETY: librados copies the strings, and the answer lives until the read has ended.
        unsafe {
            let answer = read.answer;
            let (iter, more, result) =
                (&raw mut (*answer).iter, &raw mut (*answer).has_more, &raw mut (*answer).result);
            ffi::rados_read_op_omap_get_vals2(read.op, after.as_ptr(), prefix.as_ptr(), max, iter, more, result);
        }
        read.send(object)
    }

    fn new(pool: &Pool) -> Self {
        // SAFETY: it takes no argument.
        let op = unsafe { sys::rados_create_read_op() };
        Self { pool: pool.clone(), op, completion: ptr::null_mut(), answer: Box::into_raw(Box::default()) }
    }

    fn send(mut self, object: &str) -> CephResult<Self> {
        let (name, mut completion) = (c_string(object)?, ptr::null_mut());
        // SAFETY: the context outlives the read. A completion that nothing was sent with is freed here.
        let status = unsafe {
            sys::rados_aio_create_completion(ptr::null_mut(), None, None, &raw mut completion);
            let status = sys::rados_aio_read_op_operate(self.op, self.pool.raw(), completion, name.as_ptr(), 0);
            if status < 0 {
                sys::rados_aio_release(completion)
            } else {
                self.completion = completion
            }
            status
        };
        self.pool.check(status, format_args!("read {object}")).map(|_| self)
    }

    pub fn finish(self, action: impl Display) -> CephResult<Omap> {
        self.finish_page(action).map(|(omap, _)| omap)
    }

    /// Also says whether more keys follow.
    fn finish_page(self, action: impl Display) -> CephResult<(Omap, bool)> {
        // SAFETY: it has been sent, and librados is done with the answer once it is complete.
        let (status, answer) = unsafe {
            sys::rados_aio_wait_for_complete(self.completion);
            (sys::rados_aio_get_return_value(self.completion), &*self.answer)
        };
        // The step's own result says only EIO when the whole operation has failed.
        self.pool.check(if status < 0 { status } else { answer.result }, action)?;
        let (mut omap, mut key, mut value, mut length) = (Omap::new(), ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the read has succeeded, and each entry is copied before the next is asked for.
        unsafe {
            while sys::rados_omap_get_next(answer.iter, &raw mut key, &raw mut value, &raw mut length) == 0
                && !key.is_null()
            {
                omap.insert(owned_string(key), owned_bytes(value, length));
            }
        }
        Ok((omap, answer.has_more != 0))
    }
}

impl Drop for OmapRead {
    fn drop(&mut self) {
        // SAFETY: nothing is freed while librados may still write to it, and each part is freed once.
        unsafe {
            if !self.completion.is_null() {
                sys::rados_aio_wait_for_complete(self.completion);
                sys::rados_aio_release(self.completion);
            }
            sys::rados_release_read_op(self.op);
            sys::rados_omap_get_end(Box::from_raw(self.answer).iter);
        }
    }
}

impl Pool {
    /// Those of `keys` that the object has.
    pub(in crate::ceph) fn read_omap_keys(
        &self,
        object: &str,
        keys: &[&str],
        action: impl Display,
    ) -> CephResult<Omap> {
        OmapRead::of_keys(self, object, keys)?.finish(action)
    }

    /// Up to `max` keys with `prefix` that sort after `after`. Only an empty page ends the list.
    pub(in crate::ceph) fn read_omap_page(
        &self,
        object: &str,
        prefix: &str,
        after: &str,
        max: u64,
        action: impl Display,
    ) -> CephResult<Omap> {
        OmapRead::of_page(self, object, prefix, after, max)?.finish(action)
    }

    /// All keys with `prefix`, without it.
    pub(in crate::ceph) fn read_omap_prefix(
        &self,
        object: &str,
        prefix: &str,
        action: impl Display,
    ) -> CephResult<Omap> {
        let (mut all, mut after) = (Omap::new(), String::new());
        loop {
            let (page, has_more) = OmapRead::of_page(self, object, prefix, &after, 1024)?.finish_page(&action)?;
            let last = page.keys().last().filter(|_| has_more).cloned();
            all.extend(page.into_iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.to_owned(), value))));
            let Some(last) = last else { return Ok(all) };
            after = last;
        }
    }
}
