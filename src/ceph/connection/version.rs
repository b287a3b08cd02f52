//! Reports the version of the librbd that this process has loaded.

use std::ffi::{c_char, c_void};

use crate::ceph::error::owned_string;
use crate::ceph::ffi;

/// Returns a text such as `librbd 1.16.0 of Ceph 16.2.15`.
pub fn library_version() -> String {
    let [mut major, mut minor, mut extra] = [0; 3];
    // SAFETY: the three out-pointers are valid for the call.
    unsafe { ffi::rbd_version(&raw mut major, &raw mut minor, &raw mut extra) };
    let release = release().map(|release| format!(" of Ceph {release}")).unwrap_or_default();
    format!("librbd {major}.{minor}.{extra}{release}")
}

/// Returns the Ceph release from a C++ function. The C interface gives only librbd's own version, which appears in no
/// package name.
fn release() -> Option<String> {
    // SAFETY: the name ends with NUL.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"_Z19ceph_version_to_strv".as_ptr()) };
    if symbol.is_null() {
        return None;
    }
    // SAFETY: the symbol is `const char *ceph_version_to_str()`, which returns a constant string.
    unsafe {
        let version_to_str = std::mem::transmute::<*mut c_void, extern "C" fn() -> *const c_char>(symbol);
        Some(owned_string(version_to_str()))
    }
}
