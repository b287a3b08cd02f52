//! Atomic operations on single RADOS objects.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::ptr;

use ceph::rados as sys;
use rustix::io::Errno;

use super::encoding::Encoder;
use super::omap::Omap;
use crate::ceph::error::{CephResult, c_string, owned_bytes, owned_string};
use crate::ceph::ffi;
use crate::ceph::pool::Pool;

/// Steps that the OSD applies all together or not at all. Each copies its arguments.
pub struct WriteOp(sys::rados_write_op_t);

impl WriteOp {
    /// What the codes beyond the last errno are cut down to.
    pub const MISMATCH: Errno = Errno::from_raw_os_error(4095);

    pub fn new() -> Self {
        // SAFETY: takes no arguments; the operation is released on drop.
        Self(unsafe { sys::rados_create_write_op() })
    }

    /// Fails with ENOENT where the other steps would create the object.
    pub fn assert_exists(self) -> Self {
        // SAFETY: the operation is live.
        unsafe { sys::rados_write_op_assert_exists(self.0) };
        self
    }

    /// Fails with [`Self::MISMATCH`] unless the object's data starts with these bytes.
    pub fn assert_start(self, bytes: &[u8]) -> Self {
        // SAFETY: the operation is live, and librados copies the bytes.
        unsafe { ffi::rados_write_op_cmpext(self.0, bytes.as_ptr().cast(), bytes.len(), 0, ptr::null_mut()) };
        self
    }

    /// Fails with EEXIST if the object is there.
    pub fn create_new(self) -> Self {
        // SAFETY: the operation is live, and the category is unused.
        unsafe { sys::rados_write_op_create(self.0, 1, ptr::null()) };
        self
    }

    /// Creates the object if it is missing. Fails with EOPNOTSUPP in an erasure-coded pool.
    pub fn create_with_omap(self) -> Self {
        // SAFETY: the operation is live; the category is unused, and so is an empty key list.
        unsafe {
            sys::rados_write_op_create(self.0, 0, ptr::null());
            sys::rados_write_op_omap_rm_keys(self.0, ptr::null(), 0);
        }
        self
    }

    /// Fails with ECANCELED unless the key has this value. A missing key counts as empty.
    pub fn assert_omap(self, key: &str, value: &[u8]) -> CephResult<Self> {
        let key = c_string(key)?;
        let equal = ffi::LIBRADOS_CMPXATTR_OP_EQ;
        // SAFETY: the key and the value are valid for the call, and no result is asked for.
        unsafe {
            sys::rados_write_op_omap_cmp(
                self.0,
                key.as_ptr(),
                equal,
                value.as_ptr().cast(),
                value.len(),
                ptr::null_mut(),
            )
        };
        Ok(self)
    }

    /// The same for an attribute.
    pub fn assert_xattr(self, name: &str, value: &str) -> CephResult<Self> {
        let (name, equal) = (c_string(name)?, ffi::LIBRADOS_CMPXATTR_OP_EQ);
        // SAFETY: the name and the value are valid for the call.
        unsafe { sys::rados_write_op_cmpxattr(self.0, name.as_ptr(), equal, value.as_ptr().cast(), value.len()) };
        Ok(self)
    }

    pub fn call(self, class: &CStr, method: &CStr, input: &Encoder) -> Self {
        let input = input.as_bytes();
        // SAFETY: the names and the input are valid for the call, and no result is asked for.
        unsafe {
            sys::rados_write_op_exec(
                self.0,
                class.as_ptr(),
                method.as_ptr(),
                input.as_ptr().cast(),
                input.len(),
                ptr::null_mut(),
            );
        }
        self
    }

    pub fn set_omap(self, key: &str, value: &[u8]) -> CephResult<Self> {
        let key = c_string(key)?;
        // SAFETY: each of the three arrays has one element, valid for the call.
        unsafe { sys::rados_write_op_omap_set(self.0, &key.as_ptr(), &value.as_ptr().cast(), &value.len(), 1) };
        Ok(self)
    }

    pub fn remove_omap(self, keys: &[String]) -> CephResult<Self> {
        let keys = keys.iter().map(|key| c_string(key)).collect::<CephResult<Vec<_>>>()?;
        let pointers: Vec<*const c_char> = keys.iter().map(|key| key.as_ptr()).collect();
        // SAFETY: the array has the length that is passed, and the keys are valid for the call.
        unsafe { sys::rados_write_op_omap_rm_keys(self.0, pointers.as_ptr(), pointers.len()) };
        Ok(self)
    }

    pub fn remove_object(self) -> Self {
        // SAFETY: the operation is live.
        unsafe { sys::rados_write_op_remove(self.0) };
        self
    }

    pub fn set_xattr(self, name: &str, value: &str) -> CephResult<Self> {
        let name = c_string(name)?;
        // SAFETY: the name and the value are valid for the call.
        unsafe { sys::rados_write_op_setxattr(self.0, name.as_ptr(), value.as_ptr().cast(), value.len()) };
        Ok(self)
    }

    pub fn remove_xattr(self, name: &str) -> CephResult<Self> {
        let name = c_string(name)?;
        // SAFETY: the name is valid for the call.
        unsafe { sys::rados_write_op_rmxattr(self.0, name.as_ptr()) };
        Ok(self)
    }

    pub fn apply(self, pool: &Pool, object: &str, action: impl Display) -> CephResult<()> {
        let object = c_string(object)?;
        pool.change(|| self.send(pool, &object), action)
    }

    /// For two objects, in the time of one. Either may be applied without the other.
    pub(in crate::ceph) fn apply_both(
        pool: &Pool,
        both: [(Self, &str); 2],
        action: &str,
    ) -> CephResult<[CephResult<()>; 2]> {
        let [(one, first), (other, second)] = &both;
        let (first, second, mut completion) = (c_string(first)?, c_string(second)?, ptr::null_mut());
        crate::fail_point::entering(action);
        // SAFETY: all handles are live. The completion is waited for only if it was sent, and released once.
        let statuses = unsafe {
            sys::rados_aio_create_completion(ptr::null_mut(), None, None, &raw mut completion);
            let mut status =
                sys::rados_aio_write_op_operate(one.0, pool.raw(), completion, first.as_ptr(), ptr::null_mut(), 0);
            let of_other = other.send(pool, &second);
            if status >= 0 {
                sys::rados_aio_wait_for_complete(completion);
                status = sys::rados_aio_get_return_value(completion);
            }
            sys::rados_aio_release(completion);
            [status, of_other]
        };
        Ok(statuses.map(|status| pool.conclude(status, action)))
    }

    pub(in crate::ceph) fn send(&self, pool: &Pool, object: &CStr) -> c_int {
        // SAFETY: all handles are live, and a null time means now.
        unsafe { sys::rados_write_op_operate(self.0, pool.raw(), object.as_ptr(), ptr::null_mut(), 0) }
    }
}

impl Drop for WriteOp {
    fn drop(&mut self) {
        // SAFETY: made in `new` and released only here.
        unsafe { sys::rados_release_write_op(self.0) }
    }
}

impl Pool {
    /// The first bytes of the object's data.
    pub(in crate::ceph) fn read_start(&self, object: &str, action: impl Display) -> CephResult<Vec<u8>> {
        self.read_object(object, 256, action)
    }

    /// Less, if the object is shorter.
    pub(in crate::ceph) fn read_object(
        &self,
        object: &str,
        length: usize,
        action: impl Display,
    ) -> CephResult<Vec<u8>> {
        let (object, mut bytes) = (c_string(object)?, vec![0; length]);
        // SAFETY: the buffer has the length that is passed.
        let status = unsafe { sys::rados_read(self.raw(), object.as_ptr(), bytes.as_mut_ptr().cast(), bytes.len(), 0) };
        bytes.truncate(self.check(status, action)?);
        Ok(bytes)
    }

    /// For a method of RBD's object class that only reads, and has a short answer.
    pub(in crate::ceph) fn ask_class(&self, object: &str, method: &CStr, input: &Encoder) -> CephResult<Vec<u8>> {
        let (name, input, mut bytes) = (c_string(object)?, input.as_bytes(), vec![0_u8; 8192]);
        // SAFETY: the strings outlive the call, and both buffers have the lengths that are passed.
        let status = unsafe {
            let (class, out) = (c"rbd".as_ptr(), bytes.as_mut_ptr().cast());
            let (from, length) = (input.as_ptr().cast(), input.len());
            sys::rados_exec(self.raw(), name.as_ptr(), class, method.as_ptr(), from, length, out, bytes.len())
        };
        bytes.truncate(self.check(status, format_args!("read {object}"))?);
        Ok(bytes)
    }

    /// Sends the object's watchers a message, and waits for them to take it. Returns the OSD's
    /// list of them, which comes with ETIMEDOUT too.
    pub(in crate::ceph) fn notify(
        &self,
        object: &str,
        message: &[u8],
        action: impl Display,
    ) -> (CephResult<()>, Vec<u8>) {
        const TIMEOUT_MS: u64 = 3000;
        let (object, length) = match c_string(object) {
            Ok(object) => (object, c_int::try_from(message.len()).unwrap_or(0)),
            Err(cause) => return (Err(cause), Vec::new()),
        };
        let (mut reply, mut reply_length) = (ptr::null_mut(), 0);
        // SAFETY: the message has at least the length that is passed. librados allocates the reply,
        // which is copied and then freed once.
        let (status, reply) = unsafe {
            let status = sys::rados_notify2(
                self.raw(),
                object.as_ptr(),
                message.as_ptr().cast(),
                length,
                TIMEOUT_MS,
                &raw mut reply,
                &raw mut reply_length,
            );
            let copy = owned_bytes(reply, reply_length);
            sys::rados_buffer_free(reply);
            (status, copy)
        };
        (self.check(status, action).map(drop), reply)
    }

    pub(in crate::ceph) fn xattrs(&self, object: &str, action: impl Display) -> CephResult<Omap> {
        let object = c_string(object)?;
        let mut iter = ptr::null_mut();
        // SAFETY: the context, the name and the out-pointer are valid for the call.
        self.check(unsafe { sys::rados_getxattrs(self.raw(), object.as_ptr(), &raw mut iter) }, action)?;
        let (mut name, mut value, mut length) = (ptr::null(), ptr::null(), 0);
        let mut xattrs = Omap::new();
        // SAFETY: the call above made the iterator. Its entries are copied before it is freed, once.
        unsafe {
            while sys::rados_getxattrs_next(iter, &raw mut name, &raw mut value, &raw mut length) == 0
                && !name.is_null()
            {
                xattrs.insert(owned_string(name), owned_bytes(value, length));
            }
            sys::rados_getxattrs_end(iter);
        }
        Ok(xattrs)
    }
}
