//! One request for each of many objects, all under way at once.

use std::ffi::{c_char, c_int};
use std::ptr;

use ceph::rados as sys;

use super::error::{Absent, CephResult, c_string};
use super::pool::Pool;

impl Pool {
    /// Those of `objects` that exist.
    pub(super) fn existing(&self, objects: Vec<String>) -> CephResult<Vec<String>> {
        // SAFETY: `for_each_object` passes a live name and completion. Neither size nor time is asked for.
        let found = self.for_each_object(&objects, "look for", |name, completion| unsafe {
            sys::rados_aio_stat(self.raw(), name, completion, ptr::null_mut(), ptr::null_mut())
        })?;
        Ok(objects.into_iter().zip(found).filter_map(|(object, exists)| exists.then_some(object)).collect())
    }

    pub(super) fn remove_objects(&self, objects: &[String]) -> CephResult<()> {
        // SAFETY: `for_each_object` passes a live name and completion.
        self.for_each_object(objects, "remove", |name, completion| unsafe {
            sys::rados_aio_remove(self.raw(), name, completion)
        })
        .map(|_| crate::fail_point::passed())
    }

    /// Waits for all answers, and says of each object whether it was there.
    fn for_each_object(
        &self,
        objects: &[String],
        verb: &str,
        send: impl Fn(*const c_char, sys::rados_completion_t) -> c_int,
    ) -> CephResult<Vec<bool>> {
        let names = objects.iter().map(|object| c_string(object)).collect::<CephResult<Vec<_>>>()?;
        let start = |name: *const c_char| {
            let mut completion = ptr::null_mut();
            // SAFETY: the out-pointer is valid, and there are no callbacks. It cannot fail.
            unsafe { sys::rados_aio_create_completion(ptr::null_mut(), None, None, &raw mut completion) };
            (send(name, completion), completion)
        };
        let finish = |(mut status, completion)| {
            // SAFETY: it is waited for only if it was sent, and released once.
            unsafe {
                if status >= 0 {
                    sys::rados_aio_wait_for_complete(completion);
                    status = sys::rados_aio_get_return_value(completion);
                }
                sys::rados_aio_release(completion);
            }
            status
        };
        let sent: Vec<_> = names.iter().map(|name| start(name.as_ptr())).collect();
        // The last first, so that this thread sleeps once and not for each answer.
        let statuses: Vec<c_int> = sent.into_iter().rev().map(finish).collect();
        let was_there =
            |(status, object)| Ok(self.check(status, format_args!("{verb} object {object}")).if_present()?.is_some());
        statuses.into_iter().rev().zip(objects).map(was_there).collect()
    }
}
