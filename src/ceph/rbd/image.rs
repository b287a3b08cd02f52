//! The handle for an image that librbd has opened, with the calls for its size, watchers, settings and group.

use std::ffi::{c_int, c_void};

use std::{fmt, ptr};

use super::header::ImageId;
use crate::ceph::connection::cluster::ClientId;
use crate::ceph::error::{CephResult, c_string, owned_string};
use crate::ceph::ffi::{self, with_growing_buffer};
use crate::ceph::pool::Pool;
use crate::error::Result;

/// The kernel numbers its watch cookies from this value. The cookies of librados are memory addresses, which are lower.
const FIRST_KERNEL_COOKIE: u64 = 0xffff << 48;

pub struct Image {
    pub(in crate::ceph) raw: ffi::ImageHandle,
    pub(in crate::ceph) id: ImageId,
    /// The number of the snapshot that [`Self::select`] has chosen, or `None` for the image's current data.
    pub(in crate::ceph) selected: Option<u64>,
    pub(in crate::ceph) pool: Pool,
}

// SAFETY: librbd ties an image handle to no thread.
unsafe impl Send for Image {}
// SAFETY: librbd lets threads share a handle. The method that selects a snapshot takes `&mut self`.
unsafe impl Sync for Image {}

/// A client that has opened the image for writing, or has mapped the image.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Watcher {
    pub client: ClientId,
    pub address: String,
    pub is_kernel: bool,
}

impl fmt::Display for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "client.{} at {}", self.client.0, self.address)
    }
}

impl Image {
    /// Opens the image for a change, and makes this client one of its watchers until the image is dropped.
    /// librbd may take the exclusive lock for any change, so a lock owner that is gone is fenced first.
    pub fn open(pool: &Pool, id: &ImageId) -> Result<Self> {
        pool.ensure_lock_can_be_taken(id)?;
        Ok(Self::open_for_daemon(pool, id)?)
    }

    /// Opens the image for a workload's I/O. The staging of the volume has already checked the owner of the exclusive
    /// lock.
    pub fn open_for_daemon(pool: &Pool, id: &ImageId) -> CephResult<Self> {
        Self::open_with(ffi::rbd_open_by_id, pool, id)
    }

    /// Opens the image read-only. This sets no watch, so the handle blocks no other client, and it keeps the header and
    /// the list of snapshots that the image has at this moment.
    pub fn open_without_watch(pool: &Pool, id: &ImageId) -> CephResult<Self> {
        Self::open_with(ffi::rbd_open_by_id_read_only, pool, id)
    }

    fn open_with(open: ffi::OpenFunction, pool: &Pool, id: &ImageId) -> CephResult<Self> {
        let c_id = c_string(id.as_str())?;
        let mut raw = ptr::null_mut();
        // SAFETY: the pool is kept for as long as the image; a null snapshot name means the head.
        let status = unsafe { open(pool.raw(), c_id.as_ptr(), &raw mut raw, ptr::null()) };
        pool.check(status, format_args!("open image {id}"))?;
        Ok(Self { raw, id: id.clone(), selected: None, pool: pool.clone() })
    }

    pub(in crate::ceph) fn check(&self, status: c_int, action: &str) -> CephResult<usize> {
        self.pool.check(status, format_args!("{action} image {}", self.id))
    }

    pub(in crate::ceph) fn change(&self, call: impl FnOnce() -> c_int, action: &str) -> CephResult<()> {
        self.pool.change(call, format_args!("{action} image {}", self.id))
    }

    pub fn size(&self) -> CephResult<u64> {
        let mut size = 0;
        // SAFETY: the image is open and the out-pointer valid.
        self.check(unsafe { ffi::rbd_get_size(self.raw, &raw mut size) }, "read the size of")?;
        Ok(size)
    }

    /// Grows the image to `size`. Fails with EINVAL if the image is already larger.
    pub fn grow(&self, size: u64) -> CephResult<()> {
        self.resize(size, false)
    }

    pub fn resize(&self, size: u64, may_shrink: bool) -> CephResult<()> {
        extern "C" fn ignore_progress(_: u64, _: u64, _: *mut c_void) -> c_int {
            0
        }
        // SAFETY: the image is open, and the callback uses no data.
        let call = || unsafe { ffi::rbd_resize2(self.raw, size, may_shrink, ignore_progress, ptr::null_mut()) };
        self.change(call, if may_shrink { "resize" } else { "grow" })
    }

    /// Lists the image's watchers. Every call asks the OSD again.
    pub fn watchers(&self) -> CephResult<Vec<Watcher>> {
        // SAFETY: the buffer has room for `count` entries.
        let (status, mut raw) =
            with_growing_buffer(|buffer, count| unsafe { ffi::rbd_watchers_list(self.raw, buffer, count) });
        self.check(status, "list the watchers of")?;
        // SAFETY: librbd filled these entries. Their strings are copied, then freed once.
        unsafe {
            let watchers = raw
                .iter()
                .map(|entry| Watcher {
                    client: ClientId(entry.id.cast_unsigned()),
                    address: owned_string(entry.addr),
                    is_kernel: entry.cookie >= FIRST_KERNEL_COOKIE,
                })
                .collect();
            ffi::rbd_watchers_list_cleanup(raw.as_mut_ptr(), raw.len());
            Ok(watchers)
        }
    }

    /// Returns a librbd setting. The image's value overrides the pool's value, which overrides the client's value.
    pub fn setting(&self, name: &str) -> CephResult<String> {
        let (status, mut raw) = with_growing_buffer(|buffer, count| {
            let mut room = c_int::try_from(*count).unwrap_or(c_int::MAX);
            // SAFETY: the image is open, and the buffer has at least `room` entries.
            let status = unsafe { ffi::rbd_config_image_list(self.raw, buffer, &raw mut room) };
            *count = usize::try_from(room).unwrap_or(0);
            status
        });
        self.check(status, "read the settings of")?;
        // SAFETY: librbd filled these entries. Their strings are copied, then freed once.
        unsafe {
            let value =
                raw.iter().find(|option| owned_string(option.name) == name).map(|option| owned_string(option.value));
            ffi::rbd_config_image_list_cleanup(raw.as_mut_ptr(), raw.len().try_into().unwrap_or(0));
            Ok(value.unwrap_or_default())
        }
    }

    /// Returns the name of the RBD group that the image belongs to.
    pub fn group(&self) -> CephResult<Option<String>> {
        let mut info = ffi::GroupInfo::default();
        let size = size_of::<ffi::GroupInfo>();
        // SAFETY: the image is open, and the struct has the size that is passed.
        self.check(unsafe { ffi::rbd_get_group(self.raw, &raw mut info, size) }, "read the group of")?;
        // SAFETY: librbd filled the struct. The name is copied, then freed once.
        unsafe {
            let name = owned_string(info.name);
            ffi::rbd_group_info_cleanup(&raw mut info, size);
            if info.pool >= 0 { Ok(Some(name)) } else { Ok(None) }
        }
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // librbd completes an open, or a change of snapshot, in a callback that afterwards uses the image once more. If
        // the close came first, the callback would use freed memory and the process would abort.
        self.pool.await_callbacks();
        // SAFETY: `open_with` has opened the handle, and it is closed only here. librbd frees it even after an error.
        let status = unsafe { ffi::rbd_close(self.raw) };
        if let Err(cause) = self.check(status, "close") {
            tracing::warn!("{cause}");
        }
    }
}
