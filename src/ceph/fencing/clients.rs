//! Which of a pool's clients are what, and how to shut one out.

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

/// A node that was cut off may come back at any time, with its writes still queued.
pub(in crate::ceph) const BLOCKLIST_SECONDS: u32 = 3 * 365 * 86_400;

static FENCES: Mutex<BTreeMap<ClusterId, u64>> = Mutex::new(BTreeMap::new());

/// How many clients and networks this process has shut out of the cluster.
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

impl Cluster {
    /// `address` is one client's, with its nonce. An OSD knows of the entry before it serves anybody who connects later.
    /// An existing entry keeps its expiry, so use [`Pool::fence`] to shut a client out.
    pub(in crate::ceph) fn blocklist(&self, address: &str) -> CephResult<()> {
        self.blocklist_for(BLOCKLIST_SECONDS, address).inspect(|()| self.count_fence())
    }

    pub(in crate::ceph) fn count_fence(&self) {
        *FENCES.lock().entry(self.id().clone()).or_default() += 1;
    }

    /// For a process that is known to have ended. Ceph then drops its watches, and what it had sent last.
    pub fn blocklist_dead(&self, address: &str) -> CephResult<()> {
        self.blocklist_for(3600, address)
    }

    fn blocklist_for(&self, seconds: u32, address: &str) -> CephResult<()> {
        // With a nonce of 0, Ceph would shut out every client on that machine.
        if address.rsplit_once('/').is_none_or(|(_, nonce)| nonce.parse::<u32>().unwrap_or(0) == 0) {
            return Err(damaged(format_args!("the client address {address:?}")));
        }
        let c_address = c_string(address)?;
        crate::fail_point::entering(format_args!("blocklist {address}"));
        // SAFETY: the handle is connected, and the string outlives the call.
        let status = unsafe { ffi::rados_blocklist_add(self.raw(), c_address.as_ptr(), seconds) };
        self.check(status, format_args!("blocklist {address}")).map(|_| crate::fail_point::passed())
    }

    /// Asks for an address that is none, which the monitor looks at only after the user's caps.
    pub fn may_blocklist(&self) -> CephResult<bool> {
        match self.run_command(&serde_json::json!({"prefix": "osd blocklist", "blocklistop": "add", "addr": "none/1"}))
        {
            Err(cause) if cause.is_denial() => Ok(false),
            Err(cause) if cause.errno != Errno::INVAL => Err(cause),
            _ => Ok(true),
        }
    }
}

impl Pool {
    /// The rbd-mirror daemons of all sites, which watch one object.
    pub fn mirror_daemons(&self) -> CephResult<Vec<ClientId>> {
        self.watchers_of("rbd_mirroring").map(|both| both.concat())
    }

    /// Dead ones count too, after a wait. It does not open the image.
    pub fn has_watchers(&self, id: &ImageId) -> CephResult<bool> {
        Ok(!self.watchers_of(&id.header_object())?.concat().is_empty())
    }

    /// Those that answer within seconds, and so are neither dead nor cut off.
    pub fn answering_watchers(&self, id: &ImageId) -> CephResult<Vec<ClientId>> {
        self.watchers_of(&id.header_object()).map(|[answered, _]| answered)
    }

    /// Makes the image's watchers read its header again. Returns the watchers that have confirmed it.
    pub fn refresh_watchers(&self, id: &ImageId) -> CephResult<Vec<ClientId>> {
        // librbd and krbd take an empty message as a change of the header.
        self.receivers_of(&id.header_object(), &[]).map(|[answered, _]| answered)
    }

    /// librados lists an object's watchers only as the receivers of a message, so they are sent one of no known kind.
    pub(in crate::ceph) fn watchers_of(&self, object: &str) -> CephResult<[Vec<ClientId>; 2]> {
        self.receivers_of(object, Encoder::default().u32(u32::MAX).into_struct().as_bytes())
    }

    /// Returns the watchers that have answered the message, and then the watchers that have not.
    fn receivers_of(&self, object: &str, message: &[u8]) -> CephResult<[Vec<ClientId>; 2]> {
        match self.notify(object, message, format_args!("list the watchers of {object}")) {
            (Err(cause), _) if cause.errno == Errno::NOENT => Ok(Default::default()),
            (Err(cause), reply) if cause.errno != Errno::TIMEDOUT || reply.is_empty() => Err(cause),
            (_, reply) => decode_receivers(&reply).ok_or_else(|| damaged(format_args!("the watchers of {object}"))),
        }
    }

    /// Who holds the image's exclusive lock, alive or not.
    pub fn lock_owner(&self, id: &ImageId) -> CephResult<Option<Locker>> {
        self.locker(&id.header_object(), "rbd_lock", &format!("the lock of image {id}"))
    }

    /// Who holds a RADOS lock that has not expired.
    pub(in crate::ceph) fn locker(&self, object: &str, name: &str, what: &str) -> CephResult<Option<Locker>> {
        let (object, name) = (c_string(object)?, c_string(name)?);
        let (mut texts, mut lengths, mut exclusive) = ([[0_u8; 4096]; 4], [4096; 4], 0);
        let ([tag, clients, cookies, addresses], [l0, l1, l2, l3]) =
            (texts.each_mut().map(|text| text.as_mut_ptr().cast()), lengths.each_mut());
        // SAFETY: each buffer has the length that is passed with it.
        let count = unsafe {
            sys::rados_list_lockers(
                self.raw(),
                object.as_ptr(),
                name.as_ptr(),
                &raw mut exclusive,
                tag,
                l0,
                clients,
                l1,
                cookies,
                l2,
                addresses,
                l3,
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

    /// Whether the user may not even read it.
    pub fn is_closed(&self) -> bool {
        self.read_start(DIRECTORY, "try a read").is_err_and(|cause| cause.is_denial())
    }

    /// Sends a write whose condition cannot hold, which the OSD looks at only after the user's caps.
    pub fn may_write(&self) -> CephResult<bool> {
        let op = WriteOp::new().assert_exists().assert_omap("rbd-csi.never", b"set")?.remove_omap(&[])?;
        match op.apply(self, DIRECTORY, "try a write") {
            Err(cause) if cause.is_denial() => Ok(false),
            Err(cause) if !matches!(cause.errno, Errno::NOENT | Errno::CANCELED) => Err(cause),
            _ => Ok(true),
        }
    }
}

/// Those that answered, each with a cookie and an answer, and then those that did not.
pub(in crate::ceph) fn decode_receivers(mut bytes: &[u8]) -> Option<[Vec<ClientId>; 2]> {
    fn length(bytes: &mut &[u8]) -> Option<usize> {
        usize::try_from(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?)).ok()
    }
    let mut both = [Vec::new(), Vec::new()];
    for (clients, has_answer) in both.iter_mut().zip([true, false]) {
        for _ in 0..length(&mut bytes)? {
            clients.push(ClientId(decode_u64(bytes.split_off(..16)?)?));
            let answer = if has_answer { length(&mut bytes)? } else { 0 };
            bytes.split_off(..answer)?;
        }
    }
    Some(both)
}
