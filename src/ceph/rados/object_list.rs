//! Looks for an image's objects in the pool's listing, which costs what the pool holds and not what the image could.

use std::ffi::CStr;
use std::ptr;

use ceph::rados as sys;

use crate::ceph::PoolStatus;
use crate::ceph::error::{Absent, CephResult};
use crate::ceph::pool::Pool;

struct Listing(sys::rados_list_ctx_t);

impl Drop for Listing {
    fn drop(&mut self) {
        // SAFETY: it was opened, and is closed only here.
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
    /// Gives `visit` the name of each object, for as long as it asks for more.
    pub fn visit_objects(&self, mut visit: impl FnMut(&[u8]) -> bool) -> CephResult<()> {
        let mut raw = ptr::null_mut();
        // SAFETY: the context outlives the listing, and the out-pointer is valid.
        self.check(unsafe { sys::rados_nobjects_list_open(self.raw(), &raw mut raw) }, "list the objects")?;
        let listing = Listing(raw);
        loop {
            let mut name: *const std::ffi::c_char = ptr::null();
            // SAFETY: librados stores one pointer, though the declaration has a level too many. Key and
            // namespace are not asked for.
            let status = unsafe {
                sys::rados_nobjects_list_next(listing.0, (&raw mut name).cast(), ptr::null_mut(), ptr::null_mut())
            };
            if self.check(status, "list the objects").if_present()?.is_none() {
                return Ok(());
            }
            // SAFETY: the name is terminated, and stays until the next call.
            if !visit(unsafe { CStr::from_ptr(name) }.to_bytes()) {
                return Ok(());
            }
        }
    }
}
