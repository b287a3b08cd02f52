//! Lists the clients that watch or lock an object, blocklists a client, and probes the Ceph user's caps.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;

use ceph::rados as sys;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::ceph::connection::cluster::{ClientId, Cluster};
use crate::ceph::error::{Absent, CephResult, c_string};
use crate::ceph::ffi;
use crate::ceph::pool::Pool;
use crate::ceph::rados::encoding::{Encoder, decode_u64};
use crate::ceph::rados::object::WriteOp;
use crate::ceph::rbd::header::{DIRECTORY, ImageId, damaged};
use crate::id::ClusterId;

/// A fence lasts three years, because a node that was cut off may come back at any time with its writes still queued.
pub(in crate::ceph) const BLOCKLIST_SECONDS: u32 = 3 * 365 * 86_400;

static FENCES: Mutex<BTreeMap<ClusterId, u64>> = Mutex::new(BTreeMap::new());

/// Returns how many clients and networks this process has fenced in the cluster.
pub fn fences_in(cluster: &ClusterId) -> u64 {
    FENCES.lock().get(cluster).copied().unwrap_or(0)
}

/// The holder of a RADOS lock.
pub struct Locker {
    pub client: ClientId,
    pub address: String,
    pub(in crate::ceph) tag: String,
    pub(in crate::ceph) cookie: String,
}

impl fmt::Display for Locker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "client.{} at {}", self.client.0, self.address)
    }
}

/// The watchers of an object, divided by whether they have answered a notification.
#[derive(Default)]
pub(in crate::ceph) struct NotifyReply {
    pub answered: Vec<ClientId>,
    pub silent: Vec<ClientId>,
}

impl NotifyReply {
    pub fn all(self) -> Vec<ClientId> {
        [self.answered, self.silent].concat()
    }
}

impl Cluster {
    /// Blocklists the one client whose address and nonce are in `address`. An OSD learns of the entry before it serves
    /// any client that connects later. An existing entry keeps its expiry, so use [`Pool::fence`] to fence a client.
    pub(in crate::ceph) fn blocklist(&self, address: &str) -> CephResult<()> {
        self.blocklist_for(BLOCKLIST_SECONDS, address)?;
        self.count_fence();
        Ok(())
    }

    pub(in crate::ceph) fn count_fence(&self) {
        *FENCES.lock().entry(self.id().clone()).or_default() += 1;
    }

    /// Blocklists, for an hour, a process that is known to have ended. Ceph then drops the watches of that process, and
    /// any of its requests that are still under way.
    pub fn blocklist_dead(&self, address: &str) -> CephResult<()> {
        self.blocklist_for(3600, address)
    }

    fn blocklist_for(&self, seconds: u32, address: &str) -> CephResult<()> {
        // With a nonce of 0, Ceph would shut out every client on that machine.
        let nonce = match address.rsplit_once('/') {
            Some((_, nonce)) => nonce.parse::<u32>().unwrap_or(0),
            None => 0,
        };
        if nonce == 0 {
            return Err(damaged(format_args!("the client address {address:?}")));
        }
        let c_address = c_string(address)?;
        crate::fail_point::entering(format_args!("blocklist {address}"));
        // SAFETY: the handle is connected, and the string outlives the call.
        let status = unsafe { ffi::rados_blocklist_add(self.raw(), c_address.as_ptr(), seconds) };
        self.check(status, format_args!("blocklist {address}"))?;
        crate::fail_point::passed();
        Ok(())
    }

    /// Returns true if the user may blocklist clients. The probe sends an invalid address, which the monitor rejects
    /// only after it has checked the user's caps.
    pub fn may_blocklist(&self) -> CephResult<bool> {
        let command = serde_json::json!({"prefix": "osd blocklist", "blocklistop": "add", "addr": "none/1"});
        match self.run_command(&command) {
            Ok(_) => Ok(true),
            Err(cause) if cause.errno == Errno::INVAL => Ok(true),
            Err(cause) if cause.is_denial() => Ok(false),
            Err(cause) => Err(cause),
        }
    }
}

impl Pool {
    /// Returns the rbd-mirror daemons of all sites, which all watch the object `rbd_mirroring`.
    pub fn mirror_daemons(&self) -> CephResult<Vec<ClientId>> {
        Ok(self.watchers_of("rbd_mirroring")?.all())
    }

    /// Returns true if the image has a watcher. A dead watcher counts too, and delays the answer until the notification
    /// times out. The image is not opened.
    pub fn has_watchers(&self, id: &ImageId) -> CephResult<bool> {
        Ok(!self.watchers_of(&id.header_object())?.all().is_empty())
    }

    /// Returns the image's watchers that answer within seconds, and so are neither dead nor cut off.
    pub fn answering_watchers(&self, id: &ImageId) -> CephResult<Vec<ClientId>> {
        Ok(self.watchers_of(&id.header_object())?.answered)
    }

    /// Makes the image's watchers read its header again. Returns the watchers that have confirmed it.
    pub fn refresh_watchers(&self, id: &ImageId) -> CephResult<Vec<ClientId>> {
        // librbd and krbd take an empty message as a change of the header.
        Ok(self.notify_watchers(&id.header_object(), &[])?.answered)
    }

    /// Lists an object's watchers. librados reports watchers only as the receivers of a notification, so this sends a
    /// message of an unknown type.
    pub(in crate::ceph) fn watchers_of(&self, object: &str) -> CephResult<NotifyReply> {
        self.notify_watchers(object, Encoder::default().u32(u32::MAX).into_struct().as_bytes())
    }

    /// Sends a message to an object's watchers. A missing object has no watchers.
    fn notify_watchers(&self, object: &str, message: &[u8]) -> CephResult<NotifyReply> {
        let (outcome, reply) = self.notify(object, message, format_args!("list the watchers of {object}"));
        match outcome {
            Ok(()) => {}
            Err(cause) if cause.errno == Errno::NOENT => return Ok(NotifyReply::default()),
            // The OSD has answered, but some watcher has not.
            Err(cause) if cause.errno == Errno::TIMEDOUT && !reply.is_empty() => {}
            Err(cause) => return Err(cause),
        }
        decode_notify_reply(&reply).ok_or_else(|| damaged(format_args!("the watchers of {object}")))
    }

    /// Returns the client that holds the image's exclusive lock, whether or not that client is alive.
    pub fn lock_owner(&self, id: &ImageId) -> CephResult<Option<Locker>> {
        self.locker(&id.header_object(), "rbd_lock", &format!("the lock of image {id}"))
    }

    /// Returns the holder of a RADOS lock that has not expired. `what` describes the lock in error messages.
    pub(in crate::ceph) fn locker(&self, object: &str, name: &str, what: &str) -> CephResult<Option<Locker>> {
        let object = c_string(object)?;
        let name = c_string(name)?;
        let mut exclusive = 0;
        let mut texts = [[0_u8; 4096]; 4];
        let mut lengths = [4096; 4];
        let [tag, clients, cookies, addresses] = texts.each_mut().map(|text| text.as_mut_ptr().cast());
        let [tag_length, clients_length, cookies_length, addresses_length] = lengths.each_mut();
        // SAFETY: each buffer has the length that is passed with it.
        let count = unsafe {
            sys::rados_list_lockers(
                self.raw(),
                object.as_ptr(),
                name.as_ptr(),
                &raw mut exclusive,
                tag,
                tag_length,
                clients,
                clients_length,
                cookies,
                cookies_length,
                addresses,
                addresses_length,
            )
        };
        let status = count.try_into().unwrap_or(-libc::EOVERFLOW);
        if self.check(status, format_args!("read {what}")).if_present()?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let [tag, client, cookie, address] = texts
            .each_ref()
            .map(|text| CStr::from_bytes_until_nul(text).unwrap_or_default().to_string_lossy().into_owned());
        let number = client.strip_prefix("client.").and_then(|number| number.parse().ok());
        Ok(Some(Locker { client: ClientId(number.ok_or_else(|| damaged(what))?), address, tag, cookie }))
    }

    /// Returns true if the Ceph user may not even read the pool.
    pub fn is_read_denied(&self) -> bool {
        self.read_start(DIRECTORY, "try a read").is_err_and(|cause| cause.is_denial())
    }

    /// Returns true if the user may write to the pool. The probe sends a write whose condition is always false, and the
    /// OSD checks the user's caps before the condition.
    pub fn may_write(&self) -> CephResult<bool> {
        let op = WriteOp::new().assert_exists().assert_omap("rbd-csi.never", b"set")?.remove_omap(&[])?;
        match op.apply(self, DIRECTORY, "try a write") {
            Ok(()) => Ok(true),
            Err(cause) if matches!(cause.errno, Errno::NOENT | Errno::CANCELED) => Ok(true),
            Err(cause) if cause.is_denial() => Ok(false),
            Err(cause) => Err(cause),
        }
    }
}

/// Decodes the OSD's reply to a notification. The reply lists the watchers that have answered, and then the watchers
/// that have not. Each watcher is a client ID and a cookie of eight bytes each, followed by its answer if it gave one.
pub(in crate::ceph) fn decode_notify_reply(mut bytes: &[u8]) -> Option<NotifyReply> {
    let mut reply = NotifyReply::default();
    for _ in 0..take_length(&mut bytes)? {
        reply.answered.push(ClientId(decode_u64(bytes.split_off(..16)?)?));
        let answer_length = take_length(&mut bytes)?;
        bytes.split_off(..answer_length)?;
    }

    for _ in 0..take_length(&mut bytes)? {
        reply.silent.push(ClientId(decode_u64(bytes.split_off(..16)?)?));
    }
    Some(reply)
}

/// Removes a 32-bit count or length from the start of `bytes`, and returns its value.
fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    let encoded = bytes.split_off(..4)?.try_into().ok()?;
    usize::try_from(u32::from_le_bytes(encoded)).ok()
}
