//! Which of a pool's clients are what, and how to shut one out.

use std::ffi::CStr;

use ceph::rados as sys;
use rustix::io::Errno;

use super::cluster::{ClientId, Cluster};
use super::encoding::{Encoder, decode_u64};
use super::error::{Absent, CephResult, c_string};
use super::ffi;
use super::header::{DIRECTORY, ImageId, damaged};
use super::object::WriteOp;
use super::pool::Pool;

/// A node that was cut off may come back at any time, with its writes still queued.
const BLOCKLIST_SECONDS: u32 = 3 * 365 * 86_400;

impl Cluster {
    /// `address` is one client's, with its nonce. An OSD knows of it before it serves anybody who
    /// connects later.
    pub fn blocklist(&self, address: &str) -> CephResult<()> {
        // With a nonce of 0, Ceph would shut out every client on that machine.
        if address.rsplit_once('/').is_none_or(|(_, nonce)| nonce.parse::<u32>().unwrap_or(0) == 0) {
            return Err(damaged(format_args!("the client address {address:?}")));
        }
        let c_address = c_string(address)?;
        // SAFETY: the handle is connected, and the string outlives the call.
        let status = unsafe { ffi::rados_blocklist_add(self.raw(), c_address.as_ptr(), BLOCKLIST_SECONDS) };
        self.check(status, format_args!("blocklist {address}")).map(|_| crate::fail_point::passed())
    }

    /// Asks for an address that is none, which the monitor looks at only after the user's caps.
    pub fn may_blocklist(&self) -> CephResult<bool> {
        match self.run_command(&serde_json::json!({"prefix": "osd blocklist", "blocklistop": "add", "addr": "none/1"}))
        {
            Err(cause) if matches!(cause.errno, Errno::PERM | Errno::ACCESS) => Ok(false),
            Err(cause) if cause.errno != Errno::INVAL => Err(cause),
            _ => Ok(true),
        }
    }
}

impl Pool {
    /// The rbd-mirror daemons of all sites, which watch one object.
    pub fn mirror_daemons(&self) -> CephResult<Vec<ClientId>> {
        self.watchers_of("rbd_mirroring")
    }

    /// Dead ones count too, after a wait. It does not open the image.
    pub fn has_watchers(&self, id: &ImageId) -> CephResult<bool> {
        Ok(!self.watchers_of(&id.header_object())?.is_empty())
    }

    /// librados lists an object's watchers only as the receivers of a message, so they are sent one of no known kind.
    fn watchers_of(&self, object: &str) -> CephResult<Vec<ClientId>> {
        let message = Encoder::default().u32(u32::MAX).into_struct();
        match self.notify(object, message.as_bytes(), format_args!("list the watchers of {object}")) {
            (Err(cause), _) if cause.errno == Errno::NOENT => Ok(Vec::new()),
            (Err(cause), reply) if cause.errno != Errno::TIMEDOUT || reply.is_empty() => Err(cause),
            (_, reply) => decode_receivers(&reply).ok_or_else(|| damaged(format_args!("the watchers of {object}"))),
        }
    }

    /// Who holds the image's exclusive lock, alive or not.
    pub fn lock_owner(&self, id: &ImageId) -> CephResult<Option<ClientId>> {
        let object = c_string(&id.header_object())?;
        let (mut texts, mut lengths, mut exclusive) = ([[0_u8; 4096]; 4], [4096; 4], 0);
        let ([tag, clients, cookies, addresses], [l0, l1, l2, l3]) =
            (texts.each_mut().map(|text| text.as_mut_ptr().cast()), lengths.each_mut());
        // SAFETY: each buffer has the length that is passed with it.
        let count = unsafe {
            sys::rados_list_lockers(
                self.raw(),
                object.as_ptr(),
                c"rbd_lock".as_ptr(),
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
        if self.check(status, format_args!("read the lock of image {id}")).if_present()?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let number =
            || CStr::from_bytes_until_nul(&texts[1]).ok()?.to_str().ok()?.strip_prefix("client.")?.parse().ok();
        number().map(|number| Some(ClientId(number))).ok_or_else(|| damaged(format_args!("the lock of image {id}")))
    }

    /// Sends a write whose condition cannot hold, which the OSD looks at only after the user's caps.
    pub fn may_write(&self) -> CephResult<bool> {
        let op = WriteOp::new().assert_exists().assert_omap("rbd-csi.never", b"set")?.remove_omap(&[])?;
        match op.apply(self, DIRECTORY, "try a write") {
            Err(cause) if matches!(cause.errno, Errno::PERM | Errno::ACCESS) => Ok(false),
            Err(cause) if !matches!(cause.errno, Errno::NOENT | Errno::CANCELED) => Err(cause),
            _ => Ok(true),
        }
    }
}

/// Those that answered, each with a cookie and an answer, and then those that did not.
pub(super) fn decode_receivers(mut bytes: &[u8]) -> Option<Vec<ClientId>> {
    fn length(bytes: &mut &[u8]) -> Option<usize> {
        usize::try_from(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?)).ok()
    }
    let mut clients = Vec::new();
    for has_answer in [true, false] {
        for _ in 0..length(&mut bytes)? {
            clients.push(ClientId(decode_u64(bytes.split_off(..16)?)?));
            let answer = if has_answer { length(&mut bytes)? } else { 0 };
            bytes.split_off(..answer)?;
        }
    }
    Some(clients)
}
