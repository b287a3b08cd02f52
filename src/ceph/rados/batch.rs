//! Sends one request for each of many objects, with all requests in flight at the same time.

use std::ffi::{c_char, c_int};
use std::ptr;

use ceph::rados as sys;

use crate::ceph::error::{Absent, CephResult, c_string};
use crate::ceph::ffi;
use crate::ceph::pool::Pool;

impl Pool {
    /// Returns the names in `objects` whose objects exist.
    pub(in crate::ceph) fn existing(&self, objects: Vec<String>) -> CephResult<Vec<String>> {
        let versions = self.versions(&objects)?;
        let mut existing = Vec::new();
        for (object, version) in objects.into_iter().zip(versions) {
            if version.is_some() {
                existing.push(object);
            }
        }
        Ok(existing)
    }

    /// Returns the version of each object, or `None` for an object that does not exist. Every write changes an object's
    /// version.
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
        })?;
        crate::fail_point::passed();
        Ok(())
    }

    /// Waits until librados has returned from every callback that has already started. librados runs callbacks one
    /// after another, and completes a flush with a callback of its own.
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

    /// Calls `send` for each object, and waits for all answers. Returns the version of each object, or `None` for an
    /// object that did not exist.
    fn for_each_object(
        &self,
        objects: &[String],
        verb: &str,
        send: impl Fn(*const c_char, sys::rados_completion_t) -> c_int,
    ) -> CephResult<Vec<Option<u64>>> {
        let names = objects.iter().map(|object| c_string(object)).collect::<CephResult<Vec<_>>>()?;

        // Nothing may return early from here until every completion has been released.
        let mut requests = Vec::with_capacity(names.len());
        for name in &names {
            let mut completion = ptr::null_mut();
            // SAFETY: the out-pointer is valid, and there are no callbacks. The call cannot fail.
            unsafe { sys::rados_aio_create_completion(ptr::null_mut(), None, None, &raw mut completion) };
            let status = send(name.as_ptr(), completion);
            requests.push((status, completion));
        }

        // The last request is awaited first, so that this thread sleeps once and not for each answer.
        let mut answers = Vec::with_capacity(requests.len());
        for (mut status, completion) in requests.into_iter().rev() {
            let mut version = 0;
            // SAFETY: the completion is awaited only if its request was sent, and is released once.
            unsafe {
                if status >= 0 {
                    sys::rados_aio_wait_for_complete(completion);
                    status = sys::rados_aio_get_return_value(completion);
                    version = ffi::rados_aio_get_version(completion);
                }
                sys::rados_aio_release(completion);
            }
            answers.push((status, version));
        }
        answers.reverse();

        let mut versions = Vec::with_capacity(answers.len());
        for (object, (status, version)) in objects.iter().zip(answers) {
            match self.check(status, format_args!("{verb} object {object}")).if_present()? {
                Some(_) => versions.push(Some(version)),
                None => versions.push(None),
            }
        }
        Ok(versions)
    }
}
