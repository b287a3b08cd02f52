//! A lock on an image's name, between all processes that use a pool, that Ceph itself enforces.
//!
//! A holder may stop for any time, and cannot tell. So whoever takes its place first blocklists its
//! Ceph client, after which the OSDs refuse all that it sends. Work under a lock therefore needs no
//! check before its steps, but must go through the lock's own connection.
//!
//! The lock is three attributes of `rbd_directory`, which are set in one operation. So it needs no
//! object of its own, works on a full pool, and runs on the OSD's clock.
//!
//! | Attribute | Says |
//! |---|---|
//! | The holder | Whom to blocklist. Only an unlock or a successor removes it. |
//! | The lease, a RADOS lock that expires | That the holder is still at work |
//! | The bar, a RADOS lock that does not | That a process which knows only this lock, and would blocklist nobody, must stay out |

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::io::Errno;

use super::census::if_readable;
use super::networks::split_address;
use crate::ceph::error::{Absent, CephError, CephResult};
use crate::ceph::ffi::LIBRADOS_LOCK_FLAG_MAY_RENEW;
use crate::ceph::pool::Pool;
use crate::ceph::rados::encoding::Encoder;
use crate::ceph::rados::object::WriteOp;
use crate::ceph::rbd::header::DIRECTORY;
use crate::ceph::{ClientId, Cluster, Watcher};
use crate::error::{Error, Kind, Result, bail, error};
use crate::id::{Generation, digest};
use crate::periodic::{NextRun, PeriodicTask, StopOnDrop};
use crate::progress::{poll, step};

/// How long a dead process keeps others waiting.
const LEASE_SECONDS: u32 = 15;
const RENEW_AFTER: Duration = Duration::from_secs(2);
const EXCLUSIVE: u8 = 1;
const FOR_EVER: u32 = 0;
const HOLDER_PREFIX: &str = "rbd-csi.holder.";
const LEASE_PREFIX: &str = "rbd-csi-lease.";
const BAR_PREFIX: &str = "rbd-csi.";
/// RADOS keeps each of its locks in the attribute of this name.
const LOCK_ATTRIBUTE: &str = "lock.";

/// It renews itself until it is dropped.
pub struct PoolLock {
    claim: Arc<Claim>,
    /// `None` until the lock has been taken.
    renewal: Option<StopOnDrop>,
}

/// One attempt to hold one lock.
struct Claim {
    pool: Pool,
    subject: String,
    /// Of the subject.
    digest: String,
    cookie: String,
    /// A request has been granted, or has had no answer.
    may_hold: AtomicBool,
}

impl PoolLock {
    /// How long a process that has died keeps its lock.
    pub const LEASE: Duration = Duration::from_secs(LEASE_SECONDS as u64);

    /// Takes the lock named `subject`. Fails with a `Busy` error if another process still holds it after `timeout`.
    pub fn take(timeout: Duration, pool: &Pool, subject: &str) -> Result<Self> {
        step(format_args!("locking the name {pool}/{subject}"));
        let Some(lock) = Self::acquire(timeout, pool, subject, digest_of(subject))? else {
            bail!(
                Busy,
                "another process is changing {pool}/{subject}; if it has died, its lock ends within {LEASE_SECONDS} s"
            )
        };
        Ok(lock)
    }

    /// `None` if another process holds it.
    fn acquire(timeout: Duration, pool: &Pool, subject: &str, digest: String) -> Result<Option<Self>> {
        let cookie = Generation::random()?.to_string();
        let claim =
            Arc::new(Claim { pool: pool.clone(), subject: subject.to_owned(), digest, cookie, may_hold: false.into() });
        // Made first, so that its drop also undoes a request whose answer was lost.
        let mut lock = Self { claim: claim.clone(), renewal: None };
        let taken = poll(timeout, || match claim.request() {
            Ok(()) => Ok(Some(())),
            Err(cause) if cause.errno == Errno::BUSY => Ok(None),
            Err(cause) if cause.errno == Errno::CANCELED => claim.succeed_holder(),
            Err(cause) if cause.errno == Errno::NOENT => create_directory(pool).map(|()| None),
            Err(cause) => Err(Error::from(cause)),
        })?;
        if taken.is_none() {
            return Ok(None);
        }
        let renewal = PeriodicTask::new("lease", RENEW_AFTER).delayed().spawn(move || {
            // The work learns of a lost lock from Ceph's refusals.
            let _ = claim.renew();
            NextRun::AfterInterval
        })?;
        lock.renewal = Some(renewal.stop_on_drop());
        Ok(Some(lock))
    }

    /// Whether a process is at work on it, or was a moment ago. It only reads.
    pub fn is_held(pool: &Pool, subject: &str) -> Result<bool> {
        let lease = format!("{LEASE_PREFIX}{}", digest_of(subject));
        Ok(pool.locker(DIRECTORY, &lease, &format!("the lock on {subject}"))?.is_some())
    }

    /// Those of `watchers` that hold a lock in any pool of the cluster, and so are processes of the driver.
    pub fn holders_among(cluster: &Arc<Cluster>, watchers: &[&Watcher]) -> Result<Vec<ClientId>> {
        let mut holders = BTreeSet::new();
        for name in cluster.pool_names()? {
            for pool in cluster.namespaces_of(&name)? {
                let attributes = if_readable(pool.xattrs(DIRECTORY, "list the name locks").if_present())?;
                let signatures = attributes.iter().flatten().filter(|(key, _)| key.starts_with(HOLDER_PREFIX));
                holders
                    .extend(signatures.filter_map(|(_, text)| split_address(address_in(str::from_utf8(text).ok()?))));
            }
        }
        let holds =
            |watcher: &&&Watcher| split_address(&watcher.address).is_some_and(|client| holders.contains(&client));
        Ok(watchers.iter().filter(holds).map(|watcher| watcher.client).collect())
    }

    pub fn pool(&self) -> &Pool {
        &self.claim.pool
    }

    /// Fails if the lock has been lost. It tells whether a step that Ceph cannot refuse, such as one
    /// in a KMS, was done in time. It promises nothing for the next step.
    pub fn confirm(&self) -> Result<()> {
        self.claim.renew().map_err(|cause| {
            if is_contested(&cause) {
                error!(Busy, "another process has taken over the lock on {}; retry", self.claim.subject)
            } else {
                cause.into()
            }
        })
    }

    /// Removes the locks of processes that died and whose calls were never retried. Says whether any are left.
    pub fn clear_expired(pool: &Pool) -> Result<bool> {
        let mut some_are_held = false;
        let attributes = pool.xattrs(DIRECTORY, "list the name locks").if_present()?.unwrap_or_default();
        // Every lock has its bar.
        for digest in attributes.keys().filter_map(|key| key.strip_prefix(LOCK_ATTRIBUTE)?.strip_prefix(BAR_PREFIX)) {
            some_are_held |= Self::acquire(Duration::ZERO, pool, "an abandoned name", digest.to_owned())?.is_none();
        }
        Ok(some_are_held)
    }
}

impl Drop for PoolLock {
    fn drop(&mut self) {
        if self.claim.may_hold.load(Ordering::Relaxed)
            && let Err(cause) = self.claim.release()
        {
            tracing::debug!("{cause}");
        }
    }
}

impl Claim {
    /// Fails with EBUSY while another is at work, and with ECANCELED if its lease has run out.
    fn request(&self) -> CephResult<()> {
        let op = self.lock(self.lease("")?, BAR_PREFIX, FOR_EVER);
        self.apply(op.set_xattr(&self.holder_key(), &self.signature())?, "lock")
    }

    /// `None` if another process was faster.
    fn succeed_holder(&self) -> Result<Option<()>> {
        let attributes = self.pool.xattrs(DIRECTORY, "read a lock's holder")?;
        let Some(holder) = attributes.get(&self.holder_key()).map(|bytes| String::from_utf8_lossy(bytes)) else {
            return Ok(None);
        };
        let unless_contested = |op| match self.apply(op, "take over") {
            Err(cause) if is_contested(&cause) => Ok(None),
            applied => applied.map(Some),
        };
        // With the lease taken, the holder can no longer renew it and so show that it was only slow.
        if unless_contested(self.lease(&holder)?)?.is_none() {
            return Ok(None);
        }
        let address = address_in(&holder);
        step(format_args!("fencing {address}, whose lock on {} has run out", self.subject));
        let fenced = self.pool.fence(address);
        fenced.map_err(|error| error.about(format_args!("the last holder of {} must be fenced", self.subject)))?;
        tracing::warn!("fenced the client at {address}, whose lock on {} had run out", self.subject);
        Ok(unless_contested(self.lease(&holder)?.set_xattr(&self.holder_key(), &self.signature())?)?)
    }

    /// Also after the lease has run out, as long as nobody has taken over.
    fn renew(&self) -> CephResult<()> {
        self.apply(self.lease(&self.signature())?, "renew")
    }

    fn release(&self) -> CephResult<()> {
        // A request that timed out may yet be applied, so then the next holder must fence this one.
        if !self.pool.cluster().has_lost_requests() {
            let op = WriteOp::new().assert_exists().assert_xattr(&self.holder_key(), &self.signature())?;
            let op = op.remove_xattr(&self.attribute(BAR_PREFIX))?.remove_xattr(&self.attribute(LEASE_PREFIX))?;
            match self.apply(op.remove_xattr(&self.holder_key())?, "unlock") {
                Err(cause) if cause.errno == Errno::CANCELED => {}
                released => return released,
            }
        }
        let input = Encoder::default().string(self.name(LEASE_PREFIX)).string(&self.cookie).into_struct();
        self.apply(WriteOp::new().assert_exists().call(c"lock", c"unlock", &input), "give up")
    }

    /// Takes or renews the lease, provided that the lock has this holder.
    fn lease(&self, holder: &str) -> CephResult<WriteOp> {
        self.lock(WriteOp::new().assert_exists(), LEASE_PREFIX, LEASE_SECONDS).assert_xattr(&self.holder_key(), holder)
    }

    fn lock(&self, op: WriteOp, prefix: &str, seconds: u32) -> WriteOp {
        let (tag, nanoseconds) = ("", 0);
        let input = Encoder::default().string(self.name(prefix)).byte(EXCLUSIVE).string(&self.cookie).string(tag);
        let input = input.string(&self.subject).u32(seconds).u32(nanoseconds).byte(LIBRADOS_LOCK_FLAG_MAY_RENEW);
        op.call(c"lock", c"lock", &input.into_struct())
    }

    fn apply(&self, op: WriteOp, verb: &str) -> CephResult<()> {
        let applied = op.apply(&self.pool, DIRECTORY, format_args!("{verb} the name {}", self.subject));
        self.may_hold.fetch_or(!applied.as_ref().is_err_and(is_contested), Ordering::Relaxed);
        applied
    }

    fn signature(&self) -> String {
        format!("{} {}", self.pool.cluster().address(), self.cookie)
    }

    fn holder_key(&self) -> String {
        self.name(HOLDER_PREFIX)
    }

    fn name(&self, prefix: &str) -> String {
        format!("{prefix}{}", self.digest)
    }

    fn attribute(&self, prefix: &str) -> String {
        format!("{LOCK_ATTRIBUTE}{}", self.name(prefix))
    }
}

fn address_in(signature: &str) -> &str {
    signature.split(' ').next().unwrap_or_default()
}

fn digest_of(subject: &str) -> String {
    hex::encode(digest::<16>(&[subject.as_bytes()]))
}

fn is_contested(cause: &CephError) -> bool {
    matches!(cause.errno, Errno::BUSY | Errno::CANCELED)
}

/// A pool that never had an image has no directory yet. A namespace gets one when it is made.
fn create_directory(pool: &Pool) -> Result<()> {
    if !pool.namespace().is_default() {
        bail!(Precondition, "RADOS namespace {pool} does not exist; make it with `rbd namespace create {pool}`");
    }
    WriteOp::new().create_with_omap().apply(pool, DIRECTORY, "create the image directory").map_err(|cause| match cause
        .errno
    {
        Errno::OPNOTSUPP => Error::from(cause)
            .with_kind(Kind::Invalid)
            .about(format_args!("pool {pool} is erasure coded; give it as dataPool, and a replicated one as pool")),
        _ => cause.into(),
    })
}
