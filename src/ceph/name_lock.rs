//! An expiring lock on an image name, between all processes that use a pool.
//!
//! It is a RADOS lock on `rbd_directory`, so it needs no object of its own, works on a full
//! pool, and runs on the OSD's clock.

use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::encoding::Encoder;
use super::error::{Absent, CephResult};
use super::ffi::LIBRADOS_LOCK_FLAG_MUST_RENEW;
use super::header::DIRECTORY;
use super::object::WriteOp;
use super::pool::Pool;
use crate::error::{Error, Kind, Result, bail, ensure, error};
use crate::id::{Generation, digest, hex};
use crate::progress::{self, poll, step};

/// How long a dead process keeps others waiting.
const LEASE_SECONDS: u32 = 15;
const RENEW_AFTER: Duration = Duration::from_secs(2);
/// Outlasts the lock of a dead process.
const PATIENCE: Duration = Duration::from_secs(LEASE_SECONDS as u64 + 1);
const EXCLUSIVE: u8 = 1;
const NAME_PREFIX: &str = "rbd-csi.";
const ATTRIBUTE_PREFIX: &str = "lock.";

pub struct NameLock {
    pool: Pool,
    subject: String,
    name: String,
    cookie: String,
    renewed: Mutex<Instant>,
}

impl NameLock {
    /// The name is an image's, or that of anything else that needs a lock in this pool.
    pub fn take(pool: &Pool, subject: &str) -> Result<Self> {
        Self::take_within(PATIENCE, pool, subject)
    }

    pub fn take_within(patience: Duration, pool: &Pool, subject: &str) -> Result<Self> {
        step(format_args!("locking the name {pool}/{subject}"));
        // Made first, so that its drop also undoes a request whose answer was lost.
        let lock = Self {
            pool: pool.clone(),
            subject: subject.to_owned(),
            name: format!("{NAME_PREFIX}{}", hex(&digest::<16>(&[subject.as_bytes()]))),
            cookie: Generation::random()?.to_string(),
            renewed: Mutex::new(Instant::now()),
        };
        let taken = poll(patience, || match lock.request(0) {
            Ok(()) => Ok(Some(())),
            Err(cause) if cause.errno == Errno::BUSY => Ok(None),
            Err(cause) if cause.errno == Errno::NOENT => create_directory(pool).map(|()| None),
            Err(cause) => Err(Error::from(cause)),
        })?;
        ensure!(
            taken.is_some(),
            Busy,
            "another process is changing {pool}/{subject}; if it has died, its lock ends within {LEASE_SECONDS} s"
        );
        Ok(lock)
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// For the moment before a step that works by name. Fails if the lock has been lost.
    pub fn confirm(&self) -> Result<()> {
        if progress::lock(&self.renewed).elapsed() > RENEW_AFTER {
            self.request(LIBRADOS_LOCK_FLAG_MUST_RENEW).map_err(|cause| match cause.errno {
                Errno::NOENT | Errno::BUSY => {
                    error!(Busy, "the lock on {} ran out while Ceph was slow; retry", self.subject)
                }
                _ => cause.into(),
            })?;
        }
        Ok(())
    }

    /// Renews `locks` for as long as `work` takes.
    pub fn hold_during<T>(locks: &[Self], work: impl FnOnce() -> T) -> T {
        let (done, waiting) = mpsc::channel::<()>();
        let renew = move || {
            while waiting.recv_timeout(RENEW_AFTER) == Err(mpsc::RecvTimeoutError::Timeout) {
                // The work learns of a lost lock by its own `confirm`.
                locks.iter().for_each(|lock| drop(lock.confirm()));
            }
        };
        std::thread::scope(|scope| {
            let _ = std::thread::Builder::new().spawn_scoped(scope, renew);
            let _done = done;
            work()
        })
    }

    /// Removes the locks of processes that died and whose calls were never retried.
    pub fn clear_expired(pool: &Pool) -> CephResult<()> {
        let attributes = pool.xattrs(DIRECTORY, "list the name locks").if_present()?.unwrap_or_default();
        let names = attributes.keys().filter_map(|attribute| attribute.strip_prefix(ATTRIBUTE_PREFIX));
        for name in names.filter(|name| name.starts_with(NAME_PREFIX)) {
            // Taking it fails while somebody holds it, and then nothing is removed.
            let take_and_drop = lock(name, "sweep", "", 0).remove_xattr(&format!("{ATTRIBUTE_PREFIX}{name}"))?;
            match take_and_drop.apply(pool, DIRECTORY, "clear an expired lock") {
                Err(cause) if cause.errno == Errno::BUSY => {}
                other => other?,
            }
        }
        Ok(())
    }

    fn request(&self, flags: u8) -> CephResult<()> {
        let sent = Instant::now();
        let op = lock(&self.name, &self.cookie, &self.subject, flags);
        op.apply(&self.pool, DIRECTORY, format_args!("lock the name {}", self.subject))?;
        *progress::lock(&self.renewed) = sent;
        Ok(())
    }
}

impl Drop for NameLock {
    fn drop(&mut self) {
        let input = Encoder::default().string(&self.name).string(&self.cookie).into_struct();
        let unlock = WriteOp::new().assert_exists().call(c"lock", c"unlock", &input);
        // Unlocking alone would leave an empty attribute behind for every name ever locked.
        let op = unlock.remove_xattr(&format!("{ATTRIBUTE_PREFIX}{}", self.name));
        if let Err(cause) = op.and_then(|op| op.apply(&self.pool, DIRECTORY, "unlock a name")) {
            tracing::debug!("{cause}");
        }
    }
}

fn lock(name: &str, cookie: &str, description: &str, flags: u8) -> WriteOp {
    let (tag, nanoseconds) = ("", 0);
    let input = Encoder::default().string(name).byte(EXCLUSIVE).string(cookie).string(tag).string(description);
    let input = input.u32(LEASE_SECONDS).u32(nanoseconds).byte(flags).into_struct();
    WriteOp::new().assert_exists().call(c"lock", c"lock", &input)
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
