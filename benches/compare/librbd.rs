//! Bindings for the few calls of librados and librbd that the benchmark makes. They are separate from the driver's own
//! bindings.
#![allow(unsafe_code, reason = "calls C libraries")]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::marker::PhantomData;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::Result;

type Handle = *mut c_void;
type Text = *const c_char;

#[repr(C)]
#[derive(Clone)]
struct ImageSpec {
    id: *mut c_char,
    name: *mut c_char,
}

#[link(name = "rados")]
unsafe extern "C" {
    fn rados_create(cluster: *mut Handle, user: Text) -> c_int;
    fn rados_conf_read_file(cluster: Handle, path: Text) -> c_int;
    fn rados_conf_set(cluster: Handle, option: Text, value: Text) -> c_int;
    fn rados_connect(cluster: Handle) -> c_int;
    fn rados_get_instance_id(cluster: Handle) -> u64;
    fn rados_shutdown(cluster: Handle);
    fn rados_ioctx_create(cluster: Handle, pool: Text, io: *mut Handle) -> c_int;
    fn rados_ioctx_destroy(io: Handle);
    fn rados_read(io: Handle, object: Text, buffer: *mut u8, length: usize, offset: u64) -> c_int;
    fn rados_stat(io: Handle, object: Text, size: *mut u64, time: *mut libc::time_t) -> c_int;
    fn rados_exec(
        io: Handle,
        object: Text,
        class: Text,
        method: Text,
        input: *const u8,
        input_length: usize,
        output: *mut u8,
        output_length: usize,
    ) -> c_int;
}

#[link(name = "rbd")]
unsafe extern "C" {
    fn rbd_create2(io: Handle, name: Text, size: u64, features: u64, order: *mut c_int) -> c_int;
    fn rbd_clone(
        parent_io: Handle,
        parent: Text,
        snapshot: Text,
        io: Handle,
        name: Text,
        features: u64,
        order: *mut c_int,
    ) -> c_int;
    fn rbd_trash_remove(io: Handle, id: Text, force: bool) -> c_int;
    fn rbd_trash_move(io: Handle, name: Text, delay: u64) -> c_int;
    fn rbd_trash_purge(io: Handle, expired_before: libc::time_t, threshold: f32) -> c_int;
    fn rbd_list2(io: Handle, images: *mut ImageSpec, count: *mut usize) -> c_int;
    fn rbd_image_spec_list_cleanup(images: *mut ImageSpec, count: usize);
    fn rbd_open(io: Handle, name: Text, image: *mut Handle, snapshot: Text) -> c_int;
    fn rbd_close(image: Handle) -> c_int;
    fn rbd_write(image: Handle, offset: u64, length: usize, data: *const u8) -> isize;
    fn rbd_snap_create(image: Handle, name: Text) -> c_int;
    fn rbd_snap_remove(image: Handle, name: Text) -> c_int;
}

pub struct Cluster(Handle);

pub struct Pool {
    io: Handle,
    pub name: String,
    _cluster: Arc<Cluster>,
}

pub struct Image<'a>(Handle, PhantomData<&'a Pool>);

// SAFETY: librados does its own locking, and ties no handle to a thread.
unsafe impl Send for Cluster {}
// SAFETY: librados does its own locking, so several threads may use one cluster handle.
unsafe impl Sync for Cluster {}
// SAFETY: librados does its own locking, and nothing here changes the settings of an I/O context.
unsafe impl Sync for Pool {}

fn check(action: &str, status: c_int) -> Result<()> {
    if status < 0 { Err(format!("cannot {action}: {}", io::Error::from_raw_os_error(-status)).into()) } else { Ok(()) }
}

fn was_found(action: &str, status: c_int) -> Result<bool> {
    if status == -libc::ENOENT { Ok(false) } else { check(action, status).map(|()| true) }
}

impl Cluster {
    pub fn connect(conf: &Path, user: &str) -> Result<Arc<Self>> {
        let (conf, user, mut handle) = (CString::new(conf.as_os_str().as_bytes())?, CString::new(user)?, null_mut());
        // SAFETY: the string is terminated, and the handle is only written.
        check("start librados", unsafe { rados_create(&mut handle, user.as_ptr()) })?;
        let cluster = Self(handle);
        // SAFETY: the handle is live, and the string is terminated.
        check("read ceph.conf", unsafe { rados_conf_read_file(handle, conf.as_ptr()) })?;
        for (option, value) in [(c"rbd_default_clone_format", c"2"), (c"client_mount_timeout", c"30")] {
            // SAFETY: the handle is live, and both strings are terminated.
            check("set an option", unsafe { rados_conf_set(handle, option.as_ptr(), value.as_ptr()) })?;
        }
        // SAFETY: the handle is live.
        check("connect to Ceph", unsafe { rados_connect(handle) })?;
        Ok(Arc::new(cluster))
    }

    pub fn client_id(&self) -> u64 {
        // SAFETY: the handle is connected.
        unsafe { rados_get_instance_id(self.0) }
    }

    pub fn pool(self: &Arc<Self>, name: &str) -> Result<Pool> {
        let (c_name, mut io) = (CString::new(name)?, null_mut());
        // SAFETY: the handle is connected, the string is terminated, and `io` is only written.
        check(&format!("open pool {name}"), unsafe { rados_ioctx_create(self.0, c_name.as_ptr(), &mut io) })?;
        Ok(Pool { io, name: name.to_owned(), _cluster: self.clone() })
    }
}

impl Pool {
    pub fn create(&self, name: &str, bytes: u64, features: u64) -> Result<()> {
        let name = CString::new(name)?;
        // SAFETY: the context is live, the string is terminated, and the order may be written.
        check("create an image", unsafe { rbd_create2(self.io, name.as_ptr(), bytes, features, &mut 0) })
    }

    pub fn clone_snapshot(&self, parent: &str, snapshot: &str, name: &str, features: u64) -> Result<()> {
        let (parent, snapshot, name) = (CString::new(parent)?, CString::new(snapshot)?, CString::new(name)?);
        // SAFETY: the context is live, the strings are terminated, and the order may be written.
        check("clone a snapshot", unsafe {
            rbd_clone(self.io, parent.as_ptr(), snapshot.as_ptr(), self.io, name.as_ptr(), features, &mut 0)
        })
    }

    /// Reads the image's ID from its `rbd_id` object. librbd could only tell the ID by opening the image.
    pub fn image_id(&self, name: &str) -> Result<String> {
        const AFTER_LENGTH: u64 = 4;
        let (object, mut id) = (CString::new(format!("rbd_id.{name}"))?, [0; 64]);
        // SAFETY: the context is live, the string is terminated, and the buffer has this length.
        let length = unsafe { rados_read(self.io, object.as_ptr(), id.as_mut_ptr(), id.len(), AFTER_LENGTH) };
        check("read an image's ID", length)?;
        Ok(str::from_utf8(&id[..length.try_into()?])?.to_owned())
    }

    pub fn remove_from_trash(&self, id: &str) -> Result<()> {
        let id = CString::new(id)?;
        // SAFETY: the context is live, and the string is terminated.
        check("remove an image from the trash", unsafe { rbd_trash_remove(self.io, id.as_ptr(), true) })
    }

    pub fn move_to_trash(&self, name: &str) -> Result<()> {
        let name = CString::new(name)?;
        // SAFETY: the context is live, and the string is terminated.
        check("move an image to the trash", unsafe { rbd_trash_move(self.io, name.as_ptr(), 0) })
    }

    pub fn purge_trash(&self) -> Result<()> {
        const WHATEVER_THE_USAGE: f32 = -1.0;
        let soon = (SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() + 60).try_into()?;
        // SAFETY: the context is live.
        check("purge the trash", unsafe { rbd_trash_purge(self.io, soon, WHATEVER_THE_USAGE) })
    }

    /// Returns whether the trash has any entry, or `None` if the pool has never had a trash. This takes exactly one OSD
    /// operation.
    pub fn has_trash(&self) -> Result<Option<bool>> {
        // The request holds the name to start after, which is empty, and the largest number of entries to return.
        let request = [&0u32.to_le_bytes()[..], &1u64.to_le_bytes()].concat();
        let mut reply = [0; 1024];
        // SAFETY: the context is live, the strings are terminated, and the buffers have these lengths.
        let status = unsafe {
            rados_exec(
                self.io,
                c"rbd_trash".as_ptr(),
                c"rbd".as_ptr(),
                c"trash_list".as_ptr(),
                request.as_ptr(),
                request.len(),
                reply.as_mut_ptr(),
                reply.len(),
            )
        };
        // The reply starts with the number of entries.
        Ok(was_found("read the trash", status)?.then(|| reply[..4] != [0; 4]))
    }

    /// Returns whether the object exists. This takes exactly one OSD operation.
    pub fn has_object(&self, name: &str) -> Result<bool> {
        let name = CString::new(name)?;
        // SAFETY: the context is live, the string is terminated, and both numbers may be written.
        was_found("look for an object", unsafe { rados_stat(self.io, name.as_ptr(), &mut 0, &mut 0) })
    }

    /// Returns the ID of each image in the pool, by the image's name.
    pub fn images(&self) -> Result<BTreeMap<String, String>> {
        let mut count = 1024;
        loop {
            let mut specs = vec![ImageSpec { id: null_mut(), name: null_mut() }; count];
            // SAFETY: the context is live, and there is room for `count` entries.
            let status = unsafe { rbd_list2(self.io, specs.as_mut_ptr(), &mut count) };
            if status == -libc::ERANGE {
                continue;
            }
            check("list the images", status)?;
            // SAFETY: librbd has put terminated strings in the first `count` entries.
            let text = |pointer| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned();
            let images = specs[..count].iter().map(|spec| (text(spec.name), text(spec.id))).collect();
            // SAFETY: librbd has allocated the strings in these entries, and the strings have been copied.
            unsafe { rbd_image_spec_list_cleanup(specs.as_mut_ptr(), count) };
            return Ok(images);
        }
    }

    pub fn open(&self, name: &str) -> Result<Image<'_>> {
        let (name, mut image) = (CString::new(name)?, null_mut());
        // SAFETY: the context outlives the image, the string is terminated, and the snapshot may be null.
        check("open an image", unsafe { rbd_open(self.io, name.as_ptr(), &mut image, null()) })?;
        Ok(Image(image, PhantomData))
    }
}

impl Image<'_> {
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the image is open, and the data has this length.
        check("write to an image", unsafe { rbd_write(self.0, offset, data.len(), data.as_ptr()) }.try_into()?)
    }

    pub fn create_snapshot(&self, name: &str) -> Result<()> {
        let name = CString::new(name)?;
        // SAFETY: the image is open, and the string is terminated.
        check("take a snapshot", unsafe { rbd_snap_create(self.0, name.as_ptr()) })
    }

    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        let name = CString::new(name)?;
        // SAFETY: the image is open, and the string is terminated.
        check("remove a snapshot", unsafe { rbd_snap_remove(self.0, name.as_ptr()) })
    }
}

impl Drop for Image<'_> {
    fn drop(&mut self) {
        // SAFETY: the image is open, and is not used again.
        unsafe { rbd_close(self.0) };
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the pool's images are closed, and the cluster is dropped after the pool.
        unsafe { rados_ioctx_destroy(self.io) }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // SAFETY: every pool keeps its cluster alive, so no pool of this cluster is left.
        unsafe { rados_shutdown(self.0) }
    }
}
