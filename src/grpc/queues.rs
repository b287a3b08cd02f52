//! The queues in which calls wait for a thread, so that calls which hang on one thing hold up no other calls.
//!
//! There is a queue for each cluster and kind of call. Each queue has a few reserved threads. It borrows more only
//! while it leaves half as many free, and borrows none while its calls time out in Ceph.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::error::Result;
use crate::id::ClusterId;
use crate::limiter::{Borrowing, Limiter, Permit, PoolPolicy, Semaphore, WorkerPermit, WorkerPool};
use crate::progress::Progress;
use crate::session::{ClusterHealth, Workload};

const THREADS: PoolPolicy = PoolPolicy { reserved: 4, shared: 96, borrowing: Borrowing::LeaveHalfAsMany };
const MAX_THREADS: usize = 32;
/// Ceph's monitors answer all snapshots of one second together, so many must be under way at once.
const MAX_SNAPSHOT_THREADS: usize = 64;

/// Names the queue that a call waits in.
pub struct Queue {
    workload: Workload,
    max_threads: usize,
    source: Option<SourceLimit>,
}

/// Limits how many calls of a queue work on one source volume or snapshot at once.
struct SourceLimit {
    source: String,
    calls: usize,
}

impl Queue {
    pub fn new(name: &str, cluster: Option<&ClusterId>) -> Self {
        let workload = Workload { name: name.to_owned(), cluster: cluster.cloned() };
        Self { workload, max_threads: MAX_THREADS, source: None }
    }

    /// Returns the queue for calls that wait for the monitors, or for a source.
    pub fn of_snapshots(cluster: Option<&ClusterId>) -> Self {
        Self { max_threads: MAX_SNAPSHOT_THREADS, ..Self::new("snapshots", cluster) }
    }

    /// Returns the queue for clones and restores. A call that needs two clusters can hang on either, and may copy for
    /// hours.
    pub fn of_copies(from: &ClusterId, to: &ClusterId) -> Self {
        if from == to { Self::of_snapshots(Some(to)) } else { Self::new(&format!("copies from {from}"), Some(to)) }
    }

    /// Returns the queue for encrypted clones and restores. They may copy for hours even within one cluster, to give
    /// the new volume its own keys.
    pub fn of_encrypted_copies(from: &ClusterId, to: &ClusterId) -> Self {
        Self::new(&format!("encrypted copies from {from}"), Some(to))
    }

    /// Lets only `calls` calls on this source run at once. Further calls wait without a thread.
    pub fn limit_per_source(self, source: impl Display, calls: usize) -> Self {
        Self { source: Some(SourceLimit { source: source.to_string(), calls }), ..self }
    }
}

/// The progress of the call that last got a permit. A waiting call reports it as the reason for its wait.
#[derive(Default)]
pub struct LatestCall(Mutex<Option<Progress>>);

impl LatestCall {
    /// Waits for a permit, and then makes the call with `progress` the latest call.
    pub async fn acquire(semaphore: &Arc<Semaphore<Self>>, progress: &Progress) -> Permit<Self> {
        let permit = semaphore.acquire().await;
        *semaphore.state.0.lock() = Some(progress.clone());
        permit
    }

    /// Says what the call is doing, and for how long it has been doing that.
    pub fn activity(&self) -> String {
        match &*self.0.lock() {
            Some(progress) => progress.to_string(),
            None => "starting".to_owned(),
        }
    }
}

pub struct Queues {
    threads: WorkerPool<Workload>,
    sources: Limiter<(Workload, String), LatestCall>,
    health: Arc<ClusterHealth>,
}

/// The right of one call to block a thread.
pub struct CallPermit {
    workload: Workload,
    health: Arc<ClusterHealth>,
    acquired_at: Instant,
    _thread: WorkerPermit,
    _source: Option<Permit<LatestCall>>,
}

impl Queues {
    pub fn new(health: Arc<ClusterHealth>) -> Self {
        Self { threads: WorkerPool::new(THREADS), sources: Limiter::default(), health }
    }

    pub async fn acquire(&self, queue: Queue, progress: &Progress) -> CallPermit {
        let Queue { workload, max_threads, source } = queue;
        let mut source_permit = None;
        if let Some(SourceLimit { source, calls }) = source {
            let semaphore = self.sources.semaphore((workload.clone(), source), calls);
            let ahead = semaphore.state.activity();
            progress.set(format!("queueing behind calls with the same source (the last is {ahead})"));
            source_permit = Some(LatestCall::acquire(&semaphore, progress).await);
        }
        progress.set("queueing behind other calls to its cluster".to_owned());
        let may_borrow = || !self.health.is_timing_out(&workload);
        let thread = self.threads.acquire(&workload, max_threads, may_borrow).await;
        let health = self.health.clone();
        CallPermit { workload, health, acquired_at: Instant::now(), _thread: thread, _source: source_permit }
    }
}

impl CallPermit {
    /// Reports the outcome of the call to the health tracker, and then frees the thread.
    pub fn finish<T>(self, outcome: &Result<T>) {
        self.health.record_request(&self.workload, self.acquired_at.elapsed(), outcome);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::error::{System, error};

    /// Takes permits until a call would have to wait.
    async fn fill(queues: &Queues, queue: impl Fn() -> Queue) -> Vec<CallPermit> {
        let progress = Progress::new("starting");
        let mut permits = Vec::new();
        loop {
            let acquire = tokio::task::unconstrained(queues.acquire(queue(), &progress));
            match tokio::time::timeout(Duration::ZERO, acquire).await {
                Ok(permit) => permits.push(permit),
                Err(_) => return permits,
            }
        }
    }

    fn controller() -> Queue {
        Queue::new("controller", None)
    }

    /// Returns how many threads a queue gets after a call in that queue has waited in vain for `system`.
    async fn threads_after_timeout_in(system: System) -> usize {
        let queues = Queues::new(Arc::default());
        let mut permit = queues.acquire(controller(), &Progress::new("starting")).await;
        permit.acquired_at -= Duration::from_secs(10);
        permit.finish::<()>(&Err(error!(Unavailable, "no answer").caused_by(system)));
        fill(&queues, controller).await.len()
    }

    #[tokio::test]
    async fn a_queue_that_is_alone_gets_its_maximum_of_threads() {
        let queues = Queues::new(Arc::default());
        assert_eq!(fill(&queues, controller).await.len(), MAX_THREADS);
        assert_eq!(fill(&queues, || Queue::of_snapshots(None)).await.len(), MAX_SNAPSHOT_THREADS);
        assert_eq!(fill(&queues, || controller().limit_per_source("a", 8)).await.len(), 8);
    }

    #[tokio::test]
    async fn queues_that_hang_are_bounded_and_leave_each_queue_its_reserved_threads() {
        let queues = Queues::new(Arc::default());
        let mut held = Vec::new();
        for number in 0..50 {
            let permits = fill(&queues, || Queue::new(&number.to_string(), None)).await;
            assert!(permits.len() >= THREADS.reserved);
            held.extend(permits);
        }
        assert!(held.len() <= 50 * THREADS.reserved + THREADS.shared, "{}", held.len());
    }

    #[tokio::test]
    async fn a_queue_whose_calls_time_out_in_ceph_borrows_no_threads() {
        assert_eq!(threads_after_timeout_in(System::Ceph).await, THREADS.reserved);
    }

    #[tokio::test]
    async fn a_queue_whose_calls_time_out_in_a_kms_still_borrows_threads() {
        assert_eq!(threads_after_timeout_in(System::Kms).await, MAX_THREADS);
    }
}
