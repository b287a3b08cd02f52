//! Takes a lock of any kind in Ceph. Every guard type wraps a [`HeldLock`].

use std::sync::Arc;
use std::time::Duration;

use super::kind::LockKind;
use super::order::{Registration, assert_may_wait_for};
use crate::ceph::{ClientId, Cluster, Pool, PoolLock, Watcher};
use crate::error::Result;
use crate::store::markers::pool_marks;

/// How long a process waits for a lock. This is longer than the lease of a process that has died.
pub const LOCK_TIMEOUT: Duration = PoolLock::LEASE.saturating_add(Duration::from_secs(1));

pub struct HeldLock {
    lock: PoolLock,
    registration: Option<Registration>,
}

impl HeldLock {
    /// Waits for the lock. Fails with a `Busy` error if another process still holds it after [`LOCK_TIMEOUT`].
    pub fn take(kind: LockKind, pool: &Pool, key: &str) -> Result<Self> {
        assert_may_wait_for(kind);
        Self::take_within(LOCK_TIMEOUT, kind, pool, key)
    }

    /// Fails at once with a `Busy` error if another process holds the lock.
    pub fn try_take(kind: LockKind, pool: &Pool, key: &str) -> Result<Self> {
        Self::take_within(Duration::ZERO, kind, pool, key)
    }

    fn take_within(timeout: Duration, kind: LockKind, pool: &Pool, key: &str) -> Result<Self> {
        let lock = PoolLock::take(timeout, pool, &kind.subject(key))?;
        pool_marks::mark_as_served(pool);
        Ok(Self { lock, registration: Some(Registration::new(kind)) })
    }

    /// Whether any process holds the lock, or held it a moment ago.
    pub fn is_held(kind: LockKind, pool: &Pool, key: &str) -> Result<bool> {
        PoolLock::is_held(pool, &kind.subject(key))
    }

    pub fn in_ceph(&self) -> &PoolLock {
        &self.lock
    }

    /// Keeps the lock, but no longer counts it as held by the thread that took it.
    pub fn detach_from_thread(&mut self) {
        self.registration = None;
    }
}

/// Removes the locks of processes that have died. Returns true if the pool has locks that are still held.
pub fn clear_expired_locks(pool: &Pool) -> Result<bool> {
    PoolLock::clear_expired(pool)
}

/// Returns the watchers that hold a lock in any pool of the cluster, and are therefore processes of the driver.
pub fn lock_holders_among(cluster: &Arc<Cluster>, watchers: &[&Watcher]) -> Result<Vec<ClientId>> {
    PoolLock::holders_among(cluster, watchers)
}
