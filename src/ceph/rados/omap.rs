//! Reads the omap of an object, which is its set of keys and values. Many reads can be in flight at the same time.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uchar};
use std::fmt::Display;
use std::ptr;

use ceph::rados as sys;

use crate::ceph::error::{CephResult, c_string, owned_bytes, owned_string};
use crate::ceph::{Pool, ffi};

pub type Omap = BTreeMap<String, Vec<u8>>;

/// The memory that librados fills when the answer to a read arrives.
#[derive(Default)]
struct Answer {
    iter: sys::rados_omap_iter_t,
    result: c_int,
    has_more: c_uchar,
}

/// A read of an omap that is in flight. Dropping the value waits until the read has ended.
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
            let iter = &raw mut (*read.answer).iter;
            let result = &raw mut (*read.answer).result;
            sys::rados_read_op_omap_get_vals_by_keys(read.op, pointers.as_ptr(), pointers.len(), iter, result);
        }
        read.send(object)
    }

    /// Starts to read up to `max` keys that start with `prefix` and sort after `after`.
    fn of_page(pool: &Pool, object: &str, prefix: &str, after: &str, max: u64) -> CephResult<Self> {
        let prefix = c_string(prefix)?;
        let after = c_string(after)?;
        let read = Self::new(pool);
        // SAFETY: librados copies the strings, and the answer lives until the read has ended.
        unsafe {
            let iter = &raw mut (*read.answer).iter;
            let more = &raw mut (*read.answer).has_more;
            let result = &raw mut (*read.answer).result;
            ffi::rados_read_op_omap_get_vals2(read.op, after.as_ptr(), prefix.as_ptr(), max, iter, more, result);
        }
        read.send(object)
    }

    fn new(pool: &Pool) -> Self {
        // SAFETY: the call takes no arguments, and the operation is released on drop.
        let op = unsafe { sys::rados_create_read_op() };
        Self { pool: pool.clone(), op, completion: ptr::null_mut(), answer: Box::into_raw(Box::default()) }
    }

    fn send(mut self, object: &str) -> CephResult<Self> {
        let name = c_string(object)?;
        let mut completion = ptr::null_mut();
        // SAFETY: the context outlives the read. If the read could not be sent, its completion is released here.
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
        self.pool.check(status, format_args!("read {object}"))?;
        Ok(self)
    }

    /// Waits for the answer, and returns the keys and values.
    pub fn finish(self, action: impl Display) -> CephResult<Omap> {
        let (omap, _) = self.finish_page(action)?;
        Ok(omap)
    }

    /// Waits for the answer, and returns the keys and values, and whether more keys follow.
    fn finish_page(self, action: impl Display) -> CephResult<(Omap, bool)> {
        // SAFETY: the read has been sent, and librados no longer writes to the answer once the read is complete.
        let (status, answer) = unsafe {
            sys::rados_aio_wait_for_complete(self.completion);
            (sys::rados_aio_get_return_value(self.completion), &*self.answer)
        };
        // If the whole operation has failed, the result of its step is only EIO, so the operation's status comes first.
        self.pool.check(if status < 0 { status } else { answer.result }, action)?;

        let mut omap = Omap::new();
        let mut key = ptr::null_mut();
        let mut value = ptr::null_mut();
        let mut length = 0;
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
    /// Reads the given keys. A key that the object does not have is missing from the result.
    pub(in crate::ceph) fn read_omap_keys(
        &self,
        object: &str,
        keys: &[&str],
        action: impl Display,
    ) -> CephResult<Omap> {
        OmapRead::of_keys(self, object, keys)?.finish(action)
    }

    /// Reads up to `max` keys that start with `prefix` and sort after `after`. Only an empty page marks the end of the
    /// list.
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

    /// Reads all keys that start with `prefix`, and returns them with the prefix removed.
    pub(in crate::ceph) fn read_omap_prefix(
        &self,
        object: &str,
        prefix: &str,
        action: impl Display,
    ) -> CephResult<Omap> {
        let mut all = Omap::new();
        let mut after = String::new();
        loop {
            let (page, has_more) = OmapRead::of_page(self, object, prefix, &after, 1024)?.finish_page(&action)?;
            let last_key = page.keys().last().cloned();
            for (key, value) in page {
                if let Some(key) = key.strip_prefix(prefix) {
                    all.insert(key.to_owned(), value);
                }
            }
            match last_key {
                Some(key) if has_more => after = key,
                _ => return Ok(all),
            }
        }
    }
}
