//! When each piece of background work is due, and how many threads may be at it. It does no I/O.
//!
//! Work is sorted into lanes, by cluster, by kind and by the size of its image. A lane with work that is due always gets
//! a thread, so neither a dead cluster nor a huge image holds up the others. A lane with none has no thread.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use crate::ceph::{Header, ImageId};
use crate::config::Credentials;
use crate::id::{ClusterId, ImageName, Namespace, PoolNumber};

/// How often everything is looked at.
pub const ROUND: Duration = Duration::from_secs(300);
const FIRST_RETRY: Duration = Duration::from_secs(2);
/// Beyond the first of each lane, for all clusters together.
const MORE_WORKERS: usize = 32;

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Task {
    FindPools,
    /// Looks at a pool's trash, its queue of flattens and its locks.
    Survey(PoolNumber),
    /// Looks for tombstones, copies and keys that are left.
    Remains(PoolNumber),
    Purge(PoolNumber, Namespace, ImageId),
    Flatten(PoolNumber, Namespace, ImageId),
    /// A tombstone or a copy.
    Tend(PoolNumber, Namespace, ImageName),
}

/// Each is for images of up to 32 times as many objects as the one before.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct SizeClass(u32);

impl SizeClass {
    pub const ANY: Self = Self(3);

    pub fn of(header: &Header) -> Self {
        let objects = header.size.div_ceil(header.object_size);
        Self([1 << 10, 1 << 15, 1 << 20].into_iter().map(|limit| u32::from(objects > limit)).sum())
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Outcome {
    Done,
    /// There is nothing to do before then.
    After(Duration),
    /// It has not been begun, since it belongs in that lane.
    Larger(SizeClass),
    /// To be tried again, at the latest after that long.
    Failed(Duration),
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
enum Work {
    Look,
    Remains,
    Purge,
    Flatten,
    Tend,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Lane(pub ClusterId, Work, SizeClass);

impl Lane {
    fn of(cluster: &ClusterId, task: &Task, class: SizeClass) -> Self {
        let work = match task {
            Task::FindPools | Task::Survey(_) => Work::Look,
            Task::Remains(_) => Work::Remains,
            Task::Purge(..) => Work::Purge,
            Task::Flatten(..) => Work::Flatten,
            Task::Tend(..) => Work::Tend,
        };
        Self(cluster.clone(), work, class)
    }

    pub fn class(&self) -> SizeClass {
        self.2
    }

    fn width(&self) -> usize {
        match self {
            Self(_, Work::Purge, SizeClass(0)) => 8,
            Self(_, Work::Purge, _) => 4,
            _ => 2,
        }
    }
}

struct Job {
    /// `None` stands for the config's.
    credentials: Option<Credentials>,
    class: SizeClass,
    /// While it runs: when it has been asked to run again, if it has.
    due: Option<Instant>,
    is_running: bool,
    /// It was last seen to need nothing yet.
    is_parked: bool,
    retry: Duration,
}

#[derive(Default)]
struct Queue {
    waiting: BTreeSet<(Instant, Task)>,
    workers: usize,
    /// Those of the workers that have been started and have no job yet.
    starting: usize,
    /// Its cluster may be dead, and then all of its pools would keep workers from the others.
    is_failing: bool,
}

#[derive(Default)]
pub struct Schedule {
    jobs: HashMap<(ClusterId, Task), Job>,
    queues: HashMap<Lane, Queue>,
}

impl Schedule {
    /// A job that is known keeps its turn, and its credentials unless it has failed with them.
    pub fn add(&mut self, cluster: &ClusterId, task: Task, credentials: Option<&Credentials>) {
        match self.jobs.get_mut(&(cluster.clone(), task.clone())) {
            Some(job) if job.retry > FIRST_RETRY => job.credentials = credentials.cloned(),
            Some(_) => {}
            None => self.hasten(cluster, task, credentials, Instant::now()),
        }
    }

    /// Likewise, but it runs now.
    pub fn wake(&mut self, cluster: &ClusterId, task: Task, credentials: Option<&Credentials>) {
        self.add(cluster, task.clone(), credentials);
        let kept = self.jobs.get(&(cluster.clone(), task.clone())).and_then(|job| job.credentials.clone());
        self.hasten(cluster, task, kept.as_ref(), Instant::now());
    }

    /// The job runs by then, also if it is running now.
    pub fn hasten(&mut self, cluster: &ClusterId, task: Task, credentials: Option<&Credentials>, by: Instant) {
        let new = || Job {
            credentials: None,
            class: SizeClass::default(),
            due: None,
            is_running: false,
            is_parked: false,
            retry: FIRST_RETRY,
        };
        let job = self.jobs.entry((cluster.clone(), task.clone())).or_insert_with(new);
        let (before, due) = (job.due, job.due.map_or(by, |due| due.min(by)));
        (job.credentials, job.due) = (credentials.cloned(), Some(due));
        if !job.is_running {
            let waiting = &mut self.queues.entry(Lane::of(cluster, &task, job.class)).or_default().waiting;
            before.map(|before| waiting.remove(&(before, task.clone())));
            waiting.insert((due, task));
        }
    }

    /// The lanes that are to get one more worker each. These count as started.
    pub fn hire(&mut self) -> Vec<Lane> {
        let now = Instant::now();
        let mut more: usize = self.queues.values().map(|queue| queue.workers.saturating_sub(1)).sum();
        let mut hired = Vec::new();
        self.queues.retain(|_, queue| queue.workers > 0 || !queue.waiting.is_empty());
        for (lane, queue) in &mut self.queues {
            let due = queue.waiting.iter().take(lane.width()).take_while(|(due, _)| *due <= now).count();
            let width = if queue.is_failing { 1 } else { lane.width() };
            while queue.starting < due && queue.workers < width && (queue.workers == 0 || more < MORE_WORKERS) {
                more += usize::from(queue.workers > 0);
                (queue.workers, queue.starting) = (queue.workers + 1, queue.starting + 1);
                hired.push(lane.clone());
            }
        }
        hired
    }

    /// A worker's first word, or the last of one that could not be started.
    pub fn arrive(&mut self, lane: &Lane, has_started: bool) {
        let queue = self.queues.entry(lane.clone()).or_default();
        queue.starting -= 1;
        queue.workers -= usize::from(!has_started);
    }

    /// The longest overdue job. With `None`, the worker must end.
    pub fn next(&mut self, lane: &Lane) -> Option<(Task, Option<Credentials>)> {
        let queue = self.queues.get_mut(lane)?;
        let is_surplus = queue.is_failing && queue.workers > 1;
        if is_surplus || queue.waiting.first().is_none_or(|(due, _)| *due > Instant::now()) {
            queue.workers -= 1;
            return None;
        }
        let (_, task) = queue.waiting.pop_first()?;
        let job = self.jobs.get_mut(&(lane.0.clone(), task.clone()))?;
        (job.is_running, job.due) = (true, None);
        Some((task, job.credentials.clone()))
    }

    pub fn finish(&mut self, cluster: &ClusterId, task: Task, outcome: Outcome) {
        let (key, now) = ((cluster.clone(), task), Instant::now());
        let Some(job) = self.jobs.get_mut(&key) else { return };
        if let Task::Survey(_) | Task::Remains(_) = key.1 {
            let lane = self.queues.entry(Lane::of(cluster, &key.1, job.class));
            lane.and_modify(|queue| queue.is_failing = outcome == Outcome::Failed(ROUND));
        }
        let retry = std::mem::replace(&mut job.retry, FIRST_RETRY);
        let wait = match outcome {
            // A survey finds it again in time.
            Outcome::After(wait) if wait > ROUND => None,
            Outcome::Done => None,
            Outcome::After(wait) => Some(wait),
            Outcome::Larger(class) => {
                (job.class, job.retry) = (class, retry);
                Some(Duration::ZERO)
            }
            Outcome::Failed(longest) => {
                job.retry = (retry * 2).min(ROUND);
                Some(retry.min(longest))
            }
        };
        (job.is_running, job.is_parked) = (false, matches!(outcome, Outcome::After(_) | Outcome::Done));
        job.due = job.due.into_iter().chain(wait.map(|wait| now + wait)).min();
        match job.due {
            Some(due) => {
                self.queues.entry(Lane::of(cluster, &key.1, job.class)).or_default().waiting.insert((due, key.1));
            }
            None => _ = self.jobs.remove(&key),
        }
    }

    /// The jobs that are waiting for nothing but their turn or a retry.
    pub fn open_jobs(&self) -> impl Iterator<Item = &(ClusterId, Task)> {
        self.jobs.iter().filter(|(_, job)| !job.is_parked).map(|(key, _)| key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(number: usize) -> ClusterId {
        ClusterId::new(&format!("c{number}")).unwrap()
    }

    fn purge(number: usize) -> Task {
        Task::Purge(PoolNumber(1), Namespace::default(), ImageId::new(&number.to_string()))
    }

    /// Starts all workers that are due, and returns what each begins with.
    fn start(schedule: &mut Schedule) -> Vec<(Lane, Task)> {
        let begin = |lane: Lane, schedule: &mut Schedule| {
            schedule.arrive(&lane, true);
            schedule.next(&lane).map(|(task, _)| (lane, task))
        };
        schedule.hire().into_iter().filter_map(|lane| begin(lane, schedule)).collect()
    }

    #[test]
    fn every_cluster_gets_a_worker_and_all_together_few() {
        let mut schedule = Schedule::default();
        for (number, pool) in (0..50).flat_map(|number| (0..100).map(move |pool| (number, pool))) {
            schedule.add(&cluster(number), Task::Survey(PoolNumber(pool)), None);
        }
        let started = start(&mut schedule);
        assert_eq!(started.len(), 50 + MORE_WORKERS);
        assert_eq!(BTreeSet::from_iter(started.iter().map(|(lane, _)| &lane.0)).len(), 50);
        assert!(schedule.hire().is_empty());
    }

    #[test]
    fn a_cluster_whose_surveys_fail_keeps_one_worker_for_them() {
        let (mut schedule, east) = (Schedule::default(), cluster(0));
        (0..100).for_each(|pool| schedule.add(&east, Task::Survey(PoolNumber(pool)), None));
        let started = start(&mut schedule);
        let goes_on = |(lane, task)| {
            schedule.finish(&east, task, Outcome::Failed(ROUND));
            schedule.next(&lane).is_some()
        };
        assert_eq!(Vec::from_iter(started.into_iter().map(goes_on)), [false, true]);
        assert!(schedule.hire().is_empty());
    }

    #[test]
    fn huge_images_leave_the_lane_of_small_ones_free() {
        let (mut schedule, east) = (Schedule::default(), cluster(0));
        (0..8).for_each(|number| schedule.add(&east, purge(number), None));
        for (lane, task) in start(&mut schedule) {
            schedule.finish(&east, task, Outcome::Larger(SizeClass::ANY));
            assert!(schedule.next(&lane).is_none());
        }
        assert_eq!(start(&mut schedule).len(), 4);
        schedule.add(&east, purge(9), None);
        assert_eq!(Vec::from_iter(start(&mut schedule).into_iter().map(|(_, task)| task)), [purge(9)]);
    }

    #[test]
    fn a_job_that_is_hastened_while_it_runs_runs_again_but_not_twice_at_once() {
        let (mut schedule, east) = (Schedule::default(), cluster(0));
        schedule.add(&east, purge(0), None);
        let (lane, task) = start(&mut schedule).remove(0);
        schedule.hasten(&east, task.clone(), None, Instant::now());
        assert!(schedule.hire().is_empty());
        schedule.finish(&east, task.clone(), Outcome::Done);
        assert!(schedule.next(&lane).is_some());

        schedule.finish(&east, task.clone(), Outcome::After(ROUND));
        schedule.add(&east, task, None);
        assert!(schedule.next(&lane).is_none() && schedule.open_jobs().next().is_none());
    }
}
