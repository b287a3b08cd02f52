//! Which librbd this process has loaded.

use std::ffi::{c_char, c_void};

use crate::ceph::error::owned_string;
use crate::ceph::ffi;

/// As in `librbd 1.16.0 of Ceph 16.2.15`.
pub fn library_version() -> String {
    let [mut major, mut minor, mut extra] = [0; 3];
    // SAFETY: the three out-pointers are valid for the call.
    unsafe { ffi::rbd_version(&raw mut major, &raw mut minor, &raw mut extra) };
    let release = release().map(|release| format!(" of Ceph {release}")).unwrap_or_default();
    format!("librbd {major}.{minor}.{extra}{release}")
}

/// The C interface gives only its own version, which no package is named after.
fn release() -> Option<String> {
    // SAFETY: the name is terminated, and is that of `const char *ceph_version_to_str()`, which returns a constant.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"_Z19ceph_version_to_strv".as_ptr());
        let call = |symbol| std::mem::transmute::<*mut c_void, extern "C" fn() -> *const c_char>(symbol)();
        (!symbol.is_null()).then(|| owned_string(call(symbol)))
    }
}
