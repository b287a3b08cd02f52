//! One connection to one cluster, as one user.

use std::collections::HashSet;
use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ceph::rados as sys;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::osd_map::MapRequests;
use crate::ceph::error::{Absent, CephError, CephResult, c_string, owned_string};
use crate::ceph::fencing::census::Census;
use crate::ceph::ffi::{self, with_growing_buffer};
use crate::config::Fsid;
use crate::error::{Result, ensure};
use crate::id::{ClusterId, Namespace, PoolNumber};

/// After this long, even a denial that was expected renews the connection, so that listings find a pool that has been opened.
const CAPS_LIFETIME: Duration = Duration::from_secs(15 * 60);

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
    pub(in crate::ceph) aliases: Vec<ClusterId>,
    /// As the OSDs know this client, with its nonce.
    address: String,
    since: Instant,
    spent: Arc<AtomicBool>,
    lost_requests: AtomicBool,
    /// The attributes that [`Pool::set_trash_attribute_once`](crate::ceph::Pool::set_trash_attribute_once) has set.
    pub(in crate::ceph) marked: Mutex<HashSet<(PoolNumber, Namespace, String)>>,
    pub(in crate::ceph) map_requests: MapRequests,
    pub(in crate::ceph) census: Census,
}

impl Cluster {
    /// It can only be configured, until [`Self::join`] has succeeded.
    pub(in crate::ceph) fn unconnected(id: &ClusterId, user: &str) -> Result<Self> {
        let (mut raw, user) = (ptr::null_mut(), c_string(user)?);
        // SAFETY: both pointers are valid for the call.
        let status = unsafe { sys::rados_create(&raw mut raw, user.as_ptr()) };
        ensure!(status == 0, Internal, "cannot create a librados handle: error {status}");
        Ok(Self {
            handle: Handle(raw),
            id: id.clone(),
            aliases: Vec::new(),
            address: String::new(),
            since: Instant::now(),
            spent: Arc::default(),
            lost_requests: false.into(),
            marked: Mutex::default(),
            map_requests: MapRequests::default(),
            census: Census::default(),
        })
    }

    pub(in crate::ceph) fn join(mut self) -> CephResult<Self> {
        // SAFETY: the handle is configured and not yet connected.
        self.check(unsafe { sys::rados_connect(self.raw()) }, "connect")?;
        self.address = self.read_address()?;
        Ok(self)
    }

    fn read_address(&self) -> CephResult<String> {
        let mut raw = ptr::null_mut();
        // SAFETY: the handle is connected, and `raw` outlives the call.
        self.check(unsafe { ffi::rados_getaddrs(self.raw(), &raw mut raw) }, "read this client's address")?;
        // SAFETY: librados has allocated the string with strdup. It is copied, and then freed once.
        let text = unsafe {
            let text = owned_string(raw);
            libc::free(raw.cast());
            text
        };
        // A list is `[v2:ADDRESS,v1:ADDRESS]`, and the blocklist ignores the protocol.
        let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        Ok(list.and_then(|list| list.split(',').next()).unwrap_or(&text).to_owned())
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Also for another site's ID that is mapped to it.
    pub fn answers_to(&self, id: &ClusterId) -> bool {
        self.id == *id || self.aliases.contains(id)
    }

    pub fn id(&self) -> &ClusterId {
        &self.id
    }

    pub fn client_id(&self) -> ClientId {
        // SAFETY: the handle is connected.
        ClientId(unsafe { sys::rados_get_instance_id(self.raw()) })
    }

    pub(in crate::ceph) fn raw(&self) -> sys::rados_t {
        self.handle.0
    }

    /// Whether a new connection might do better: a blocklisting sticks to this one, and so do
    /// the caps that the user had when it was made.
    pub(in crate::ceph) fn is_spent(&self) -> bool {
        self.spent.load(Ordering::Relaxed)
    }

    /// A change has had no answer, and an OSD may apply it at any time. The connection is given up, since
    /// whoever comes next will fence it.
    pub(in crate::ceph) fn note_lost_request(&self) {
        self.lost_requests.store(true, Ordering::Relaxed);
        self.spent.store(true, Ordering::Relaxed);
    }

    pub(in crate::ceph) fn has_lost_requests(&self) -> bool {
        self.lost_requests.load(Ordering::Relaxed)
    }

    /// Every return value of librados and librbd passes through here.
    pub(in crate::ceph) fn check(&self, status: c_int, action: impl Display) -> CephResult<usize> {
        usize::try_from(status).map_err(|_| {
            let errno = Errno::from_raw_os_error(status.saturating_neg().min(4095));
            let cause = CephError::new(errno, format_args!("{action} (cluster \"{}\")", self.id));
            if errno == Errno::SHUTDOWN || (cause.is_denial() && self.since.elapsed() > CAPS_LIFETIME) {
                self.spent.store(true, Ordering::Relaxed);
            }
            CephError { spent: cause.is_denial().then(|| self.spent.clone()), ..cause }
        })
    }

    pub(in crate::ceph) fn set(&self, option: &str, value: &str) -> CephResult<()> {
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

    pub(in crate::ceph) fn pool_name(&self, number: PoolNumber) -> CephResult<Option<String>> {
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
