//! Decides when each background job is due, and how many workers each queue has. It does no I/O.
//!
//! There is a queue for each cluster, kind of job and size class. A queue with a job that is due always gets a worker,
//! so neither a dead cluster nor a huge image delays the other queues. A queue with no such job has no worker.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::jobs::{Job, QueueKind};
use crate::config::Credentials;
use crate::id::ClusterId;
use crate::limiter::{Borrowing, PoolPolicy, WorkerPermit, WorkerPool};
use crate::operations::cleanup::{CleanupOutcome, SCAN_INTERVAL, SizeClass};
use crate::session::{ClusterHealth, Workload};

/// The delay after a job's first failure. It doubles with each further failure.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = SCAN_INTERVAL;
/// A job that waits for a lock is retried often, because the lock's holder may soon free a parent image, or die.
const MAX_RETRY_DELAY_WHEN_BUSY: Duration = Duration::from_secs(10);
const WORKERS: PoolPolicy = PoolPolicy { reserved: 1, shared: 32, borrowing: Borrowing::AnyFree };

/// How one run of a job has ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum JobResult {
    Finished(CleanupOutcome),
    /// Another process holds a lock that the job needs.
    Busy,
    Failed,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct QueueId {
    pub cluster: ClusterId,
    kind: QueueKind,
    pub size: SizeClass,
}

impl QueueId {
    fn of(cluster: &ClusterId, job: &Job, size: SizeClass) -> Self {
        Self { cluster: cluster.clone(), kind: job.queue_kind(), size }
    }

    /// Returns the name under which the health tracker knows this queue's jobs.
    pub fn workload(&self) -> Workload {
        Workload { name: format!("background {:?}", self.kind), cluster: Some(self.cluster.clone()) }
    }

    /// Returns false if the cluster may be dead. Its jobs must then not use up the workers that all clusters share.
    fn may_borrow_workers(&self, health: &ClusterHealth) -> bool {
        health.monitor_outage(&self.cluster).is_none() && !health.is_timing_out(&self.workload())
    }
}

/// The right of one thread to run the jobs of one queue.
pub struct Worker {
    pub queue: QueueId,
    permit: WorkerPermit,
}

struct JobState {
    /// `None` stands for the config's credentials.
    credentials: Option<Credentials>,
    /// A job starts in the smallest class, and moves to another queue if it finds that its image is larger.
    size: SizeClass,
    /// When the job runs next. While the job is running, this is set only if another run has been requested.
    due: Option<Instant>,
    is_running: bool,
    /// The last run found nothing left to do for now.
    is_idle: bool,
    retry_delay: Duration,
}

impl JobState {
    fn new() -> Self {
        Self {
            credentials: None,
            size: SizeClass::Small,
            due: None,
            is_running: false,
            is_idle: false,
            retry_delay: FIRST_RETRY_DELAY,
        }
    }

    fn has_failed(&self) -> bool {
        self.retry_delay > FIRST_RETRY_DELAY
    }

    /// Makes the job due at `deadline`, unless it is due earlier. Returns the new due time.
    fn make_due_by(&mut self, deadline: Instant) -> Instant {
        let due = match self.due {
            Some(due) => due.min(deadline),
            None => deadline,
        };
        self.due = Some(due);
        due
    }

    /// Returns the delay before the next try, and doubles the delay for the try after that.
    fn back_off(&mut self) -> Duration {
        let delay = self.retry_delay;
        self.retry_delay = (delay * 2).min(MAX_RETRY_DELAY);
        delay
    }

    /// Records the end of a run. Returns the time until the next run, or `None` if the result calls for no further run.
    fn record_result(&mut self, job: &Job, result: JobResult) -> Option<Duration> {
        self.is_running = false;
        self.is_idle = matches!(result, JobResult::Finished(CleanupOutcome::Done | CleanupOutcome::RunAgainAfter(_)));
        if self.is_idle {
            self.retry_delay = FIRST_RETRY_DELAY;
        }
        match result {
            JobResult::Finished(CleanupOutcome::Done) => None,
            JobResult::Finished(CleanupOutcome::RunAgainAfter(delay)) => {
                // A scan finds the image again in time, so the schedule need not remember every retained image.
                let is_left_to_a_scan = matches!(job, Job::Image(..)) && delay > SCAN_INTERVAL;
                if is_left_to_a_scan { None } else { Some(delay) }
            }
            JobResult::Finished(CleanupOutcome::TooLarge(size)) => {
                self.size = size;
                Some(Duration::ZERO)
            }
            JobResult::Busy => Some(self.back_off().min(MAX_RETRY_DELAY_WHEN_BUSY)),
            JobResult::Failed => Some(self.back_off()),
        }
    }
}

#[derive(Default)]
struct Queue {
    waiting: BTreeSet<(Instant, Job)>,
    /// How many workers have been reserved whose threads have not started yet.
    starting: usize,
}

pub struct Schedule {
    jobs: HashMap<(ClusterId, Job), JobState>,
    queues: HashMap<QueueId, Queue>,
    workers: WorkerPool<QueueId>,
    health: Arc<ClusterHealth>,
}

impl Schedule {
    pub fn new(health: Arc<ClusterHealth>) -> Self {
        Self { jobs: HashMap::new(), queues: HashMap::new(), workers: WorkerPool::new(WORKERS), health }
    }

    /// Adds a job that is due now. A job that is already known keeps its due time, and keeps its credentials unless it
    /// has failed with them.
    pub fn add(&mut self, cluster: &ClusterId, job: Job, credentials: Option<&Credentials>) {
        let Some(state) = self.jobs.get_mut(&(cluster.clone(), job.clone())) else {
            return self.schedule_by(cluster, job, credentials, Instant::now());
        };
        if state.has_failed() {
            state.credentials = credentials.cloned();
        }
    }

    /// Works like [`Self::add`], but a job that is already known also becomes due now.
    pub fn add_and_run_now(&mut self, cluster: &ClusterId, job: Job, credentials: Option<&Credentials>) {
        self.add(cluster, job.clone(), credentials);
        if let Some(state) = self.jobs.get(&(cluster.clone(), job.clone())) {
            let kept_credentials = state.credentials.clone();
            self.schedule_by(cluster, job, kept_credentials.as_ref(), Instant::now());
        }
    }

    /// Makes the job due no later than `deadline`, with these credentials. A job that is running now will run again.
    pub fn schedule_by(&mut self, cluster: &ClusterId, job: Job, credentials: Option<&Credentials>, deadline: Instant) {
        let state = self.jobs.entry((cluster.clone(), job.clone())).or_insert_with(JobState::new);
        state.credentials = credentials.cloned();
        let old_due = state.due;
        let new_due = state.make_due_by(deadline);
        if state.is_running {
            return;
        }
        let queue = self.queues.entry(QueueId::of(cluster, &job, state.size)).or_default();
        if let Some(old_due) = old_due {
            queue.waiting.remove(&(old_due, job.clone()));
        }
        queue.waiting.insert((new_due, job));
    }

    /// Returns the workers that the caller must spawn. Each counts against the limits until it is dropped.
    pub fn reserve_workers(&mut self) -> Vec<Worker> {
        let now = Instant::now();
        self.queues.retain(|_, queue| queue.starting > 0 || !queue.waiting.is_empty());
        let mut reserved = Vec::new();
        for (id, queue) in &mut self.queues {
            let max_workers = id.kind.max_workers(id.size);
            let due_jobs = queue.waiting.iter().take(max_workers).take_while(|(due, _)| *due <= now).count();
            while queue.starting < due_jobs {
                let may_borrow = id.may_borrow_workers(&self.health);
                let Some(permit) = self.workers.try_acquire(id, max_workers, may_borrow) else { break };
                queue.starting += 1;
                reserved.push(Worker { queue: id.clone(), permit });
            }
        }
        reserved
    }

    /// Records that a worker's thread has started, or has failed to start.
    pub fn finish_starting_worker(&mut self, id: &QueueId) {
        if let Some(queue) = self.queues.get_mut(id) {
            queue.starting -= 1;
        }
    }

    /// Returns the worker with the job that has been due for the longest time, or `None` if the worker must end.
    ///
    /// A worker that must end is dropped here, under the schedule's lock, so that a new job finds its permit free.
    pub fn next_job(&mut self, worker: Worker) -> Option<(Worker, Job, Option<Credentials>)> {
        let id = &worker.queue;
        let queue = self.queues.get_mut(id)?;
        let has_due_job = queue.waiting.first().is_some_and(|(due, _)| *due <= Instant::now());
        let is_borrowing = worker.permit.workers_in_queue() > WORKERS.reserved;
        if !has_due_job || (is_borrowing && !id.may_borrow_workers(&self.health)) {
            return None;
        }
        let (_, job) = queue.waiting.pop_first()?;
        let state = self.jobs.get_mut(&(id.cluster.clone(), job.clone()))?;
        state.is_running = true;
        state.due = None;
        Some((worker, job, state.credentials.clone()))
    }

    /// Records the end of a run, and either queues the job again or forgets it.
    pub fn finish(&mut self, cluster: &ClusterId, job: Job, result: JobResult) {
        let key = (cluster.clone(), job.clone());
        let Some(state) = self.jobs.get_mut(&key) else { return };
        if let Some(delay) = state.record_result(&job, result) {
            state.make_due_by(Instant::now() + delay);
        }
        let Some(due) = state.due else {
            self.jobs.remove(&key);
            return;
        };
        self.queues.entry(QueueId::of(cluster, &job, state.size)).or_default().waiting.insert((due, job));
    }

    /// The jobs that are running, or that wait only for a worker or for a retry.
    pub fn unfinished_jobs(&self) -> impl Iterator<Item = &(ClusterId, Job)> {
        self.jobs.iter().filter(|(_, state)| !state.is_idle).map(|(key, _)| key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::background::jobs::{ImageJob, PoolJob};
    use crate::ceph::ImageId;
    use crate::error::{Result, System, error};
    use crate::id::{Namespace, PoolNumber};

    fn cluster(number: usize) -> ClusterId {
        ClusterId::new(&format!("c{number}")).unwrap()
    }

    fn purge(number: usize) -> Job {
        Job::Image(ImageJob::Purge(ImageId::new(&number.to_string())), PoolNumber(1), Namespace::default())
    }

    fn scan(pool: PoolNumber) -> Job {
        Job::Pool(PoolJob::ScanQueues, pool)
    }

    /// Starts every worker that is needed, and returns the first job of each.
    fn start_workers(schedule: &mut Schedule) -> Vec<(Worker, Job)> {
        let mut started = Vec::new();
        for worker in schedule.reserve_workers() {
            schedule.finish_starting_worker(&worker.queue);
            if let Some((worker, job, _)) = schedule.next_job(worker) {
                started.push((worker, job));
            }
        }
        started
    }

    #[test]
    fn every_cluster_gets_a_worker_and_extra_workers_are_limited() {
        let mut schedule = Schedule::new(Arc::default());
        for number in 0..50 {
            for pool in 0..100 {
                schedule.add(&cluster(number), scan(PoolNumber(pool)), None);
            }
        }
        let started = start_workers(&mut schedule);
        assert_eq!(started.len(), 50 + WORKERS.shared);
        assert_eq!(BTreeSet::from_iter(started.iter().map(|(worker, _)| &worker.queue.cluster)).len(), 50);
        assert!(schedule.reserve_workers().is_empty());
    }

    #[test]
    fn a_cluster_whose_scans_time_out_keeps_one_worker_for_scans() {
        let mut schedule = Schedule::new(Arc::default());
        let east = cluster(0);
        for pool in 0..100 {
            schedule.add(&east, scan(PoolNumber(pool)), None);
        }
        let timeout: Result<()> = Err(error!(Unavailable, "no answer").caused_by(System::Ceph));
        let mut next_jobs = Vec::new();
        for (worker, job) in start_workers(&mut schedule) {
            schedule.health.record_request(&worker.queue.workload(), Duration::from_secs(30), &timeout);
            schedule.finish(&east, job, JobResult::Failed);
            next_jobs.push(schedule.next_job(worker));
        }
        assert_eq!(Vec::from_iter(next_jobs.iter().map(Option::is_some)), [false, true]);
        assert!(schedule.reserve_workers().is_empty());
    }

    #[test]
    fn huge_images_leave_the_queue_of_small_images_free() {
        let mut schedule = Schedule::new(Arc::default());
        let east = cluster(0);
        for number in 0..8 {
            schedule.add(&east, purge(number), None);
        }
        for (worker, job) in start_workers(&mut schedule) {
            schedule.finish(&east, job, JobResult::Finished(CleanupOutcome::TooLarge(SizeClass::Unlimited)));
            assert!(schedule.next_job(worker).is_none());
        }
        let huge_purges = start_workers(&mut schedule);
        assert_eq!(huge_purges.len(), 4);
        schedule.add(&east, purge(9), None);
        assert_eq!(Vec::from_iter(start_workers(&mut schedule).into_iter().map(|(_, job)| job)), [purge(9)]);
    }

    #[test]
    fn a_job_that_is_scheduled_while_it_runs_runs_again_but_not_twice_at_once() {
        let mut schedule = Schedule::new(Arc::default());
        let east = cluster(0);
        schedule.add(&east, purge(0), None);
        let (worker, job) = start_workers(&mut schedule).remove(0);
        schedule.schedule_by(&east, job.clone(), None, Instant::now());
        assert!(schedule.reserve_workers().is_empty());
        schedule.finish(&east, job.clone(), JobResult::Finished(CleanupOutcome::Done));
        let (worker, ..) = schedule.next_job(worker).unwrap();

        schedule.finish(&east, job.clone(), JobResult::Finished(CleanupOutcome::RunAgainAfter(SCAN_INTERVAL)));
        schedule.add(&east, job, None);
        assert!(schedule.next_job(worker).is_none() && schedule.unfinished_jobs().next().is_none());
    }

    #[test]
    fn a_periodic_job_with_a_long_interval_does_not_run_early_when_it_is_added_again() {
        let mut schedule = Schedule::new(Arc::default());
        let east = cluster(0);
        schedule.add(&east, scan(PoolNumber(1)), None);
        let (worker, job) = start_workers(&mut schedule).remove(0);
        schedule.finish(&east, job.clone(), JobResult::Finished(CleanupOutcome::RunAgainAfter(SCAN_INTERVAL * 12)));
        schedule.add(&east, job, None);
        assert!(schedule.next_job(worker).is_none());
    }
}
