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

/// A list of steps that the OSD applies to one object atomically. Each step copies its arguments.
pub struct WriteOp(sys::rados_write_op_t);

impl WriteOp {
    /// The errno of a failed [`Self::assert_start`]. Ceph reports a mismatch with a code beyond the last errno, and
    /// `Cluster::check` reduces all such codes to this value.
    pub const MISMATCH: Errno = Errno::from_raw_os_error(4095);

    pub fn new() -> Self {
        // SAFETY: takes no arguments; the operation is released on drop.
        Self(unsafe { sys::rados_create_write_op() })
    }

    /// Makes the operation fail with ENOENT if the object is missing. Otherwise the other steps would create the
    /// object.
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

    /// Creates the object. Fails with EEXIST if the object already exists.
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

    /// Fails with ECANCELED unless the attribute has this value. A missing attribute counts as empty.
    pub fn assert_xattr(self, name: &str, value: &str) -> CephResult<Self> {
        let name = c_string(name)?;
        let equal = ffi::LIBRADOS_CMPXATTR_OP_EQ;
        // SAFETY: the name and the value are valid for the call.
        unsafe { sys::rados_write_op_cmpxattr(self.0, name.as_ptr(), equal, value.as_ptr().cast(), value.len()) };
        Ok(self)
    }

    /// Calls a method of an object class on the OSD.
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

    /// Applies two operations to two objects concurrently, and returns the outcome of each. Either operation may
    /// succeed without the other.
    pub(in crate::ceph) fn apply_both(
        pool: &Pool,
        both: [(Self, &str); 2],
        action: &str,
    ) -> CephResult<[CephResult<()>; 2]> {
        let [(first_op, first_object), (second_op, second_object)] = &both;
        let first_name = c_string(first_object)?;
        let second_name = c_string(second_object)?;
        let mut completion = ptr::null_mut();
        crate::fail_point::entering(action);
        // SAFETY: all handles are live. The completion is awaited only if its request was sent, and is released once.
        let statuses = unsafe {
            sys::rados_aio_create_completion(ptr::null_mut(), None, None, &raw mut completion);
            let mut first_status = sys::rados_aio_write_op_operate(
                first_op.0,
                pool.raw(),
                completion,
                first_name.as_ptr(),
                ptr::null_mut(),
                0,
            );
            let second_status = second_op.send(pool, &second_name);
            if first_status >= 0 {
                sys::rados_aio_wait_for_complete(completion);
                first_status = sys::rados_aio_get_return_value(completion);
            }
            sys::rados_aio_release(completion);
            [first_status, second_status]
        };
        Ok(statuses.map(|status| pool.check_change(status, action)))
    }

    pub(in crate::ceph) fn send(&self, pool: &Pool, object: &CStr) -> c_int {
        // SAFETY: all handles are live, and a null time means now.
        unsafe { sys::rados_write_op_operate(self.0, pool.raw(), object.as_ptr(), ptr::null_mut(), 0) }
    }
}

impl Drop for WriteOp {
    fn drop(&mut self) {
        // SAFETY: `new` has created the operation, and it is released only here.
        unsafe { sys::rados_release_write_op(self.0) }
    }
}

impl Pool {
    /// Reads the first 256 bytes of the object's data.
    pub(in crate::ceph) fn read_start(&self, object: &str, action: impl Display) -> CephResult<Vec<u8>> {
        self.read_object(object, 256, action)
    }

    /// Reads `length` bytes from the start of the object, or fewer bytes if the object is shorter.
    pub(in crate::ceph) fn read_object(
        &self,
        object: &str,
        length: usize,
        action: impl Display,
    ) -> CephResult<Vec<u8>> {
        let object = c_string(object)?;
        let mut bytes = vec![0; length];
        // SAFETY: the buffer has the length that is passed.
        let status = unsafe { sys::rados_read(self.raw(), object.as_ptr(), bytes.as_mut_ptr().cast(), bytes.len(), 0) };
        bytes.truncate(self.check(status, action)?);
        Ok(bytes)
    }

    /// Calls a read-only method of RBD's object class. The method's answer must fit in 8 KiB.
    pub(in crate::ceph) fn call_rbd_class(&self, object: &str, method: &CStr, input: &Encoder) -> CephResult<Vec<u8>> {
        let name = c_string(object)?;
        let input = input.as_bytes();
        let mut output = vec![0_u8; 8192];
        // SAFETY: the strings outlive the call, and both buffers have the lengths that are passed.
        let status = unsafe {
            sys::rados_exec(
                self.raw(),
                name.as_ptr(),
                c"rbd".as_ptr(),
                method.as_ptr(),
                input.as_ptr().cast(),
                input.len(),
                output.as_mut_ptr().cast(),
                output.len(),
            )
        };
        output.truncate(self.check(status, format_args!("read {object}"))?);
        Ok(output)
    }

    /// Sends a message to the object's watchers, and waits for their answers. Returns the outcome and the OSD's encoded
    /// list of the watchers. The OSD also sends that list if a watcher has caused ETIMEDOUT.
    pub(in crate::ceph) fn notify(
        &self,
        object: &str,
        message: &[u8],
        action: impl Display,
    ) -> (CephResult<()>, Vec<u8>) {
        const TIMEOUT_MS: u64 = 3000;
        let object = match c_string(object) {
            Ok(object) => object,
            Err(cause) => return (Err(cause), Vec::new()),
        };
        let length = c_int::try_from(message.len()).unwrap_or(0);
        let mut reply = ptr::null_mut();
        let mut reply_length = 0;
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
        match self.check(status, action) {
            Ok(_) => (Ok(()), reply),
            Err(cause) => (Err(cause), reply),
        }
    }

    pub(in crate::ceph) fn xattrs(&self, object: &str, action: impl Display) -> CephResult<Omap> {
        let object = c_string(object)?;
        let mut iter = ptr::null_mut();
        // SAFETY: the context, the name and the out-pointer are valid for the call.
        self.check(unsafe { sys::rados_getxattrs(self.raw(), object.as_ptr(), &raw mut iter) }, action)?;

        let mut name = ptr::null();
        let mut value = ptr::null();
        let mut length = 0;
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
