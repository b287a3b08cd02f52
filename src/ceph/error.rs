//! The error of a failed Ceph call, and helpers that pass strings and buffers to and from C.

use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;

use crate::error::{Error, Kind, System};

pub type CephResult<T> = Result<T, CephError>;

/// A failed Ceph call. The caller decides what the errno means.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {}", std::io::Error::from(*.errno))]
pub struct CephError {
    pub errno: Errno,
    pub action: String,
    /// Set only if permission was denied. The flag marks the connection for replacement, because a connection keeps the
    /// caps that its user had when the connection was made.
    pub(super) needs_reconnect: Option<Arc<AtomicBool>>,
}

impl CephError {
    pub fn new(errno: Errno, action: impl ToString) -> Self {
        Self { errno, action: action.to_string(), needs_reconnect: None }
    }

    /// If this error is a denial, marks its connection for replacement, so that a retry gets the user's current caps.
    pub(super) fn retire_connection(&self) {
        if let Some(needs_reconnect) = &self.needs_reconnect {
            needs_reconnect.store(true, Ordering::Relaxed);
        }
    }

    /// Returns true if the Ceph user lacks permission for the call.
    pub fn is_denial(&self) -> bool {
        matches!(self.errno, Errno::PERM | Errno::ACCESS)
    }
}

/// Maps the errnos that mean the same for every call. The meaning of ENOENT depends on the call, so this conversion
/// never reports "not found".
impl From<CephError> for Error {
    fn from(cause: CephError) -> Self {
        cause.retire_connection();
        let (kind, hint) = match cause.errno {
            Errno::TIMEDOUT => (Kind::Unavailable, "; Ceph did not answer, check `ceph status`"),
            Errno::SHUTDOWN => (Kind::Unavailable, "; this client was blocklisted, a retry connects anew"),
            Errno::PERM | Errno::ACCESS => (Kind::Denied, "; the Ceph user needs `profile rbd` on mon and on the pool"),
            Errno::NOSPC => (Kind::Exhausted, "; the cluster is full"),
            Errno::DQUOT => (Kind::Exhausted, "; the pool has reached its quota"),
            Errno::BUSY | Errno::AGAIN | Errno::CANCELED => (Kind::Busy, "; another client is changing it"),
            _ => (Kind::Internal, ""),
        };
        Self::new(kind, format!("{cause}{hint}")).caused_by(System::Ceph)
    }
}

pub trait Absent<T> {
    /// Turns ENOENT into `None`. Use this only for a call of one step, where ENOENT can have only one meaning.
    fn if_present(self) -> CephResult<Option<T>>;
}

impl<T> Absent<T> for CephResult<T> {
    fn if_present(self) -> CephResult<Option<T>> {
        match self {
            Ok(value) => Ok(Some(value)),
            Err(cause) if cause.errno == Errno::NOENT => Ok(None),
            Err(cause) => Err(cause),
        }
    }
}

pub fn c_string(text: &str) -> CephResult<CString> {
    CString::new(text).map_err(|_| CephError::new(Errno::INVAL, "pass a NUL byte to Ceph"))
}

/// Copies a C string. A null pointer gives an empty string.
///
/// # Safety
/// `text` must be null or point to a NUL-terminated string.
pub unsafe fn owned_string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller guarantees that the string ends with NUL.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Copies a C buffer. A null pointer gives an empty vector.
///
/// # Safety
/// `data` must be null or point to `length` readable bytes.
pub unsafe fn owned_bytes(data: *const c_char, length: usize) -> Vec<u8> {
    if data.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller guarantees that `length` bytes are readable.
    unsafe { std::slice::from_raw_parts(data.cast(), length) }.to_vec()
}
