//! Shares threads between queues of work, so that a queue whose work hangs holds up no other queue.
//!
//! Each queue has a few reserved workers, and may borrow more from a shared number. The pool only gives out permits.
//! The holder of a permit starts the thread.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::{Limiter, Permit};

/// How often a waiter asks again whether its queue may borrow.
const RECHECK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct PoolPolicy {
    /// The workers that each queue can always have.
    pub reserved: usize,
    /// The workers that all queues together can borrow.
    pub shared: usize,
    pub borrowing: Borrowing,
}

#[derive(Clone, Copy)]
pub enum Borrowing {
    /// A queue may borrow any shared worker that is free.
    AnyFree,
    /// A queue may borrow only while it leaves half as many workers free as it has borrowed.
    LeaveHalfAsMany,
}

pub struct WorkerPool<K> {
    policy: PoolPolicy,
    workers: Limiter<K>,
    /// Makes counting the borrowed workers and borrowing another a single step.
    admission: Mutex<()>,
    /// Only the first waiter of each queue watches for a free worker.
    first_waiters: Limiter<K>,
    released: Arc<Notify>,
}

/// The right to run one thread.
pub struct WorkerPermit {
    permit: Permit,
    /// Fields are dropped in order, so the waiters wake after the permit has returned.
    _wake_waiters: NotifyOnDrop,
}

struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_waiters();
    }
}

impl WorkerPermit {
    /// Returns the number of workers that this permit's queue has, this worker included.
    pub fn workers_in_queue(&self) -> usize {
        self.permit.semaphore().held()
    }
}

impl<K: Clone + Eq + Hash> WorkerPool<K> {
    pub fn new(policy: PoolPolicy) -> Self {
        Self {
            policy,
            workers: Limiter::default(),
            admission: Mutex::default(),
            first_waiters: Limiter::default(),
            released: Arc::default(),
        }
    }

    /// Returns a permit if the queue has fewer than `max_workers`, and has a reserved worker free or can borrow a
    /// worker.
    pub fn try_acquire(&self, queue: &K, max_workers: usize, may_borrow: bool) -> Option<WorkerPermit> {
        let _admission = self.admission.lock();
        let workers = self.workers.semaphore(queue.clone(), max_workers);
        let held = workers.held();
        if held >= self.policy.reserved {
            let borrowed = held - self.policy.reserved;
            if !may_borrow || !self.can_lend_to(borrowed) {
                return None;
            }
        }
        let permit = workers.try_acquire()?;
        Some(WorkerPermit { permit, _wake_waiters: NotifyOnDrop(self.released.clone()) })
    }

    /// Waits for a permit without holding a thread. The waiters of one queue are served in order.
    pub async fn acquire(&self, queue: &K, max_workers: usize, may_borrow: impl Fn() -> bool) -> WorkerPermit {
        let _first = self.first_waiters.semaphore(queue.clone(), 1).acquire().await;
        loop {
            let released = self.released.notified();
            if let Some(permit) = self.try_acquire(queue, max_workers, may_borrow()) {
                return permit;
            }
            let _ = timeout(RECHECK, released).await;
        }
    }

    /// Returns true if a queue that has already borrowed `borrowed` workers can have another.
    fn can_lend_to(&self, borrowed: usize) -> bool {
        let mut free = self.policy.shared;
        for held in self.workers.held_per_key() {
            free = free.saturating_sub(held.saturating_sub(self.policy.reserved));
        }
        match self.policy.borrowing {
            Borrowing::AnyFree => free > 0,
            Borrowing::LeaveHalfAsMany => borrowed < 2 * free,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(pool: &WorkerPool<&'static str>, queue: &'static str) -> Vec<WorkerPermit> {
        std::iter::from_fn(|| pool.try_acquire(&queue, 100, true)).collect()
    }

    #[test]
    fn a_queue_keeps_its_reserved_workers_when_all_shared_workers_are_lent() {
        let pool = WorkerPool::new(PoolPolicy { reserved: 2, shared: 6, borrowing: Borrowing::AnyFree });
        let first = fill(&pool, "first");
        assert_eq!(first.len(), 8);
        assert_eq!(fill(&pool, "second").len(), 2);
        drop(first);
        assert_eq!(fill(&pool, "second").len(), 8);
    }

    #[test]
    fn a_queue_that_must_leave_workers_free_leaves_some_for_the_next_queue() {
        let pool = WorkerPool::new(PoolPolicy { reserved: 1, shared: 9, borrowing: Borrowing::LeaveHalfAsMany });
        let first = fill(&pool, "first");
        assert_eq!(first.len(), 1 + 6);
        assert_eq!(fill(&pool, "second").len(), 1 + 2);
    }
}
