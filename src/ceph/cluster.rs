//! One connection to one cluster, as one user.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use ceph::rados as sys;
use rustix::io::Errno;
use secrecy::ExposeSecret;

use super::error::{Absent, CephError, CephResult, c_string};
use super::ffi::with_growing_buffer;
use crate::config::{Access, Fsid};
use crate::error::{Result, bail, ensure};
use crate::id::{ClusterId, PoolNumber};

/// Settings that `ceph.conf` may override.
const DEFAULTS: [(&str, &str); 6] = [
    ("client_mount_timeout", "10"),
    ("rados_mon_op_timeout", "15"),
    ("rados_osd_op_timeout", "30"),
    // Ceph's own lines would break a stream of JSON logs.
    ("log_to_stderr", "false"),
    ("err_to_stderr", "false"),
    ("rbd_cache", "false"),
];

/// The number in `client.4123`. A cluster never gives one out twice.
#[derive(Clone, Copy, Debug, serde::Deserialize, Eq, Ord, PartialEq, PartialOrd, serde::Serialize)]
pub struct ClientId(pub u64);

struct Handle(sys::rados_t);

// SAFETY: librados lets any thread use a cluster handle, also at once.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: every pool context holds its cluster, so none is left.
        unsafe { sys::rados_shutdown(self.0) }
    }
}

pub struct Cluster {
    handle: Handle,
    id: ClusterId,
    spent: AtomicBool,
}

impl Cluster {
    pub(super) fn connect(access: &Access) -> Result<Self> {
        let Access { cluster: config, credentials } = access;
        let mut raw = ptr::null_mut();
        let user = c_string(&credentials.user)?;
        // SAFETY: both pointers are valid for the call.
        let status = unsafe { sys::rados_create(&raw mut raw, user.as_ptr()) };
        ensure!(status == 0, Internal, "cannot create a librados handle: error {status}");
        let cluster = Self { handle: Handle(raw), id: config.id.clone(), spent: AtomicBool::new(false) };

        for (option, value) in DEFAULTS {
            cluster.set(option, value)?;
        }
        // SAFETY: a null path asks for the default search.
        let status = unsafe { sys::rados_conf_read_file(raw, ptr::null()) };
        cluster.check(status, "read ceph.conf").if_present()?;
        // One ceph.conf serves all clusters, so it must not say which one this is.
        cluster.set("fsid", "00000000-0000-0000-0000-000000000000")?;
        cluster.set("mon_host_override", "")?;
        cluster.set("mon_host", &config.monitors.to_string())?;
        cluster.set("keyring", "/dev/null")?;
        cluster.set("key", credentials.key_text().expose_secret())?;

        // SAFETY: the handle is configured and not yet connected.
        if let Err(cause) = cluster.check(unsafe { sys::rados_connect(raw) }, "connect") {
            let (id, monitors) = (&config.id, &config.monitors);
            match cause.errno {
                Errno::PERM | Errno::ACCESS => bail!(
                    Unauthenticated,
                    "cluster \"{id}\" refused user {:?}; check userID, userKey and the user's mon caps",
                    credentials.user
                ),
                _ => bail!(Unavailable, "{cause}; check the monitors {monitors}"),
            }
        }
        if let Some(wanted) = &config.fsid {
            let found = cluster.fsid()?;
            ensure!(
                found == *wanted,
                Precondition,
                "the monitors of clusterID \"{}\" belong to fsid {found}, but the config says {wanted}",
                config.id
            );
        }
        Ok(cluster)
    }

    pub fn id(&self) -> &ClusterId {
        &self.id
    }

    pub fn client_id(&self) -> ClientId {
        // SAFETY: the handle is connected.
        ClientId(unsafe { sys::rados_get_instance_id(self.raw()) })
    }

    pub(super) fn raw(&self) -> sys::rados_t {
        self.handle.0
    }

    /// Whether a new connection might do better: a blocklisting sticks to this one, and so do
    /// the caps that the user had when it was made.
    pub(super) fn is_spent(&self) -> bool {
        self.spent.load(Ordering::Relaxed)
    }

    /// Every return value of librados and librbd passes through here.
    pub(super) fn check(&self, status: c_int, action: impl Display) -> CephResult<usize> {
        usize::try_from(status).map_err(|_| {
            let errno = Errno::from_raw_os_error(status.saturating_neg().min(4095));
            if matches!(errno, Errno::SHUTDOWN | Errno::PERM | Errno::ACCESS) {
                self.spent.store(true, Ordering::Relaxed);
            }
            CephError::new(errno, format_args!("{action} (cluster \"{}\")", self.id))
        })
    }

    fn set(&self, option: &str, value: &str) -> CephResult<()> {
        let (name, value) = (c_string(option)?, c_string(value)?);
        // SAFETY: both strings outlive the call, which copies them.
        let status = unsafe { sys::rados_conf_set(self.raw(), name.as_ptr(), value.as_ptr()) };
        self.check(status, format_args!("set {option}")).map(drop)
    }

    /// The value in force, which may come from the monitors' config database.
    pub fn setting(&self, option: &str) -> CephResult<String> {
        let name = c_string(option)?;
        // SAFETY: the buffer has the length that is passed.
        self.text("read a setting", |buffer, room| unsafe {
            sys::rados_conf_get(self.raw(), name.as_ptr(), buffer, room)
        })
    }

    pub fn fsid(&self) -> Result<Fsid> {
        // SAFETY: the buffer has the length that is passed.
        Fsid::new(
            &self.text("read the fsid", |buffer, room| unsafe { sys::rados_cluster_fsid(self.raw(), buffer, room) })?,
        )
    }

    /// Brings the list of pools up to date, which "no such pool" needs to be certain.
    pub fn refresh_pools(&self) -> CephResult<()> {
        // SAFETY: the handle is connected.
        self.check(unsafe { sys::rados_wait_for_latest_osdmap(self.raw()) }, "get the latest OSD map").map(drop)
    }

    pub fn pool_names(&self) -> CephResult<Vec<String>> {
        let (status, bytes) = with_growing_buffer::<u8>(|buffer, count| {
            // SAFETY: the buffer has `count` bytes.
            let status = unsafe { sys::rados_pool_list(self.raw(), buffer.cast(), *count) };
            match usize::try_from(status) {
                Ok(needed) if needed > std::mem::replace(count, needed) => -libc::ERANGE,
                _ => status,
            }
        });
        self.check(status, "list the pools")?;
        let names = bytes.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        Ok(names.map(|name| String::from_utf8_lossy(name).into_owned()).collect())
    }

    pub fn pool_number(&self, name: &str) -> CephResult<Option<PoolNumber>> {
        let c_name = c_string(name)?;
        // SAFETY: the string outlives the call.
        let number = unsafe { sys::rados_pool_lookup(self.raw(), c_name.as_ptr()) };
        if let Ok(number) = u32::try_from(number) {
            return Ok(Some(PoolNumber(number)));
        }
        let status = c_int::try_from(number).unwrap_or(-libc::EOVERFLOW);
        self.check(status, format_args!("look up pool {name:?}")).if_present().map(|_| None)
    }

    pub(super) fn pool_name(&self, number: PoolNumber) -> CephResult<Option<String>> {
        // SAFETY: the buffer has the length that is passed.
        let lookup =
            |buffer, room| unsafe { sys::rados_pool_reverse_lookup(self.raw(), number.0.into(), buffer, room) };
        self.text("look up a pool by number", lookup).if_present()
    }

    fn text(&self, action: &str, fill: impl Fn(*mut c_char, usize) -> c_int) -> CephResult<String> {
        let (status, bytes) = with_growing_buffer::<u8>(|buffer, room| match fill(buffer.cast(), *room) {
            status if status == -libc::ENAMETOOLONG => -libc::ERANGE,
            status => status,
        });
        self.check(status, action)?;
        Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned())
    }
}
