//! One request for each of many objects, all under way at once.

use std::ffi::{c_char, c_int};
use std::ptr;

use ceph::rados as sys;

use crate::ceph::error::{Absent, CephResult, c_string};
use crate::ceph::ffi;
use crate::ceph::pool::Pool;

impl Pool {
    /// Those of `objects` that exist.
    pub(in crate::ceph) fn existing(&self, objects: Vec<String>) -> CephResult<Vec<String>> {
        let found = self.versions(&objects)?;
        Ok(objects.into_iter().zip(found).filter_map(|(object, version)| version.map(|_| object)).collect())
    }

    /// The version of each object that exists. Every write gives an object a new one.
    pub(in crate::ceph) fn versions(&self, objects: &[String]) -> CephResult<Vec<Option<u64>>> {
        // SAFETY: `for_each_object` passes a live name and completion. Neither size nor time is asked for.
        self.for_each_object(objects, "look for", |name, completion| unsafe {
            sys::rados_aio_stat(self.raw(), name, completion, ptr::null_mut(), ptr::null_mut())
        })
    }

    pub(in crate::ceph) fn remove_objects(&self, objects: &[String]) -> CephResult<()> {
        crate::fail_point::entering("remove objects");
        // SAFETY: `for_each_object` passes a live name and completion.
        self.for_each_object(objects, "remove", |name, completion| unsafe {
            sys::rados_aio_remove(self.raw(), name, completion)
        })
        .map(|_| crate::fail_point::passed())
    }

    /// Returns once librados has left every callback that it was in. They run in turn, and a flush is answered by one more.
    pub(in crate::ceph) fn await_callbacks(&self) {
        let mut completion = ptr::null_mut();
        // SAFETY: the completion has no callbacks, and is released once, after its answer. None of these can fail.
        unsafe {
            sys::rados_aio_create_completion(ptr::null_mut(), None, None, &raw mut completion);
            sys::rados_aio_flush_async(self.raw(), completion);
            sys::rados_aio_wait_for_complete(completion);
            sys::rados_aio_release(completion);
        }
    }

    /// Waits for all answers, and gives the version of each object that was there.
    fn for_each_object(
        &self,
        objects: &[String],
        verb: &str,
        send: impl Fn(*const c_char, sys::rados_completion_t) -> c_int,
    ) -> CephResult<Vec<Option<u64>>> {
        let names = objects.iter().map(|object| c_string(object)).collect::<CephResult<Vec<_>>>()?;
        let start = |name: *const c_char| {
            let mut completion = ptr::null_mut();
            // SAFETY: the out-pointer is valid, and there are no callbacks. It cannot fail.
            unsafe { sys::rados_aio_create_completion(ptr::null_mut(), None, None, &raw mut completion) };
            (send(name, completion), completion)
        };
        let finish = |(mut status, completion)| {
            let mut version = 0;
            // SAFETY: it is waited for only if it was sent, and released once.
            unsafe {
                if status >= 0 {
                    sys::rados_aio_wait_for_complete(completion);
                    status = sys::rados_aio_get_return_value(completion);
                    version = ffi::rados_aio_get_version(completion);
                }
                sys::rados_aio_release(completion);
            }
            (status, version)
        };
        let sent: Vec<_> = names.iter().map(|name| start(name.as_ptr())).collect();
        // The last first, so that this thread sleeps once and not for each answer.
        let statuses: Vec<(c_int, u64)> = sent.into_iter().rev().map(finish).collect();
        let was_there = |((status, version), object)| {
            Ok(self.check(status, format_args!("{verb} object {object}")).if_present()?.map(|_| version))
        };
        statuses.into_iter().rev().zip(objects).map(was_there).collect()
    }
}
