//! Lists the objects of a pool. The cost of a listing depends on the number of objects in the pool, so a listing can be
//! cheaper than looking up every object that a large image could have.

use std::ffi::CStr;
use std::ptr;

use ceph::rados as sys;

use crate::ceph::PoolStatus;
use crate::ceph::error::{Absent, CephResult};
use crate::ceph::pool::Pool;

struct Listing(sys::rados_list_ctx_t);

impl Drop for Listing {
    fn drop(&mut self) {
        // SAFETY: `visit_objects` has opened the listing, and it is closed only here.
        unsafe { sys::rados_nobjects_list_close(self.0) }
    }
}

impl Pool {
    /// Returns the pool's status, if the pool's listing is known to show all of its objects.
    /// An object that is in a cache tier may be missing from the listing of the pool below.
    pub fn status_if_listing_is_complete(&self) -> Option<PoolStatus> {
        let statuses = self.cluster().pool_statuses().ok()?;
        statuses.into_iter().find(|status| status.number() == self.number() && status.tiers.is_empty())
    }

    /// Calls `visit` with the name of each object, until `visit` returns false.
    pub fn visit_objects(&self, mut visit: impl FnMut(&[u8]) -> bool) -> CephResult<()> {
        let mut raw = ptr::null_mut();
        // SAFETY: the context outlives the listing, and the out-pointer is valid.
        self.check(unsafe { sys::rados_nobjects_list_open(self.raw(), &raw mut raw) }, "list the objects")?;
        let listing = Listing(raw);
        loop {
            let mut name: *const std::ffi::c_char = ptr::null();
            // SAFETY: librados stores one pointer here, although the `ceph` crate declares one level of pointers too
            // many. The key and the namespace are not requested.
            let status = unsafe {
                sys::rados_nobjects_list_next(listing.0, (&raw mut name).cast(), ptr::null_mut(), ptr::null_mut())
            };
            if self.check(status, "list the objects").if_present()?.is_none() {
                return Ok(());
            }
            // SAFETY: the name ends with NUL, and stays valid until the next call on the listing.
            if !visit(unsafe { CStr::from_ptr(name) }.to_bytes()) {
                return Ok(());
            }
        }
    }
}
