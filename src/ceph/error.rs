//! A failed Ceph call. What its errno means is for the caller to say.

use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;

use crate::error::{Error, Kind, System};

pub type CephResult<T> = Result<T, CephError>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {}", std::io::Error::from(*.errno))]
pub struct CephError {
    pub errno: Errno,
    pub action: String,
    /// For a denial: what retires its connection, which keeps the caps that the user had when it was made.
    pub(super) spent: Option<Arc<AtomicBool>>,
}

impl CephError {
    pub fn new(errno: Errno, action: impl ToString) -> Self {
        Self { errno, action: action.to_string(), spent: None }
    }

    /// For a denial that fails a call, so that its retry has any caps that are new.
    pub(super) fn retire_connection(&self) {
        self.spent.iter().for_each(|spent| spent.store(true, Ordering::Relaxed));
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.errno, Errno::PERM | Errno::ACCESS)
    }
}

/// The meaning that an errno has anywhere. ENOENT has none, so it is never "not found" here.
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
    /// For a call of one step, where ENOENT can mean only one thing.
    fn if_present(self) -> CephResult<Option<T>>;
}

impl<T> Absent<T> for CephResult<T> {
    fn if_present(self) -> CephResult<Option<T>> {
        match self {
            Err(cause) if cause.errno == Errno::NOENT => Ok(None),
            other => other.map(Some),
        }
    }
}

pub fn c_string(text: &str) -> CephResult<CString> {
    CString::new(text).map_err(|_| CephError::new(Errno::INVAL, "pass a NUL byte to Ceph"))
}

/// Copies a C string. Null reads as empty.
///
/// # Safety
/// `text` must be null or point to a NUL-terminated string.
pub unsafe fn owned_string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for the terminator.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Copies a C buffer. Null reads as empty.
///
/// # Safety
/// `data` must be null or point to `length` readable bytes.
pub unsafe fn owned_bytes(data: *const c_char, length: usize) -> Vec<u8> {
    if data.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller vouches for the length.
    unsafe { std::slice::from_raw_parts(data.cast(), length) }.to_vec()
}
