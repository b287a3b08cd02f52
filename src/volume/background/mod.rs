//! Work that goes on after a reply: purging and flattening.
//!
//! Both have their queues in Ceph. What is kept here is only which pools to look at: those that
//! calls have touched, and all that the config's credentials reach.

mod flatten;
mod purge;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use tracing::{debug, warn};

use super::Stored;
use super::backend::{Backend, Session};
use crate::ceph::{ImageId, Pool};
use crate::config::Credentials;
use crate::error::{Context, Kind, Result};
use crate::id::{ClusterId, PoolNumber};
use crate::parallel;
use crate::progress::lock;

const TICK: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const BUSY_RETRY: Duration = Duration::from_secs(10);
/// A parent's last clone may be purged by another process, which cannot say so.
const PARENT_RECHECK: Duration = Duration::from_secs(40);
const ROUND: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Task {
    FindPools,
    Purge(PoolNumber),
    Flatten(PoolNumber),
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Work {
    Purge,
    Flatten,
}

/// How many images of a pool were left when this process last looked.
#[derive(Clone)]
pub struct Backlog {
    pub work: Work,
    pub cluster: ClusterId,
    pub pool: String,
    pub images: usize,
}

type Place = (ClusterId, Task);

struct Job {
    /// `None` stands for the config's.
    credentials: Option<Credentials>,
    due: Instant,
    retry: Duration,
    running: bool,
    /// Trashed images that were last seen to have clones. They are passed over until a clone
    /// somewhere has let go of its parent, or some time has passed.
    waiting: Arc<Mutex<HashSet<ImageId>>>,
    waiting_since: Instant,
}

#[derive(Clone)]
pub struct Background {
    backend: Arc<Backend>,
    jobs: Arc<Mutex<HashMap<Place, Job>>>,
    backlogs: Arc<Mutex<HashMap<Place, Backlog>>>,
}

impl Background {
    pub fn start(backend: Arc<Backend>) -> Result<Self> {
        let background = Self { backend, jobs: Arc::default(), backlogs: Arc::default() };
        let timer = background.clone();
        let tick = move || {
            loop {
                for cluster in timer.backend.config.cluster_ids() {
                    timer.schedule((cluster, Task::FindPools), None, false);
                }
                timer.start_due_jobs();
                thread::sleep(TICK);
            }
        };
        thread::Builder::new().name("timer".to_owned()).spawn(tick).context("start the background work")?;
        Ok(background)
    }

    pub fn backlogs(&self) -> Vec<Backlog> {
        let clusters = self.backend.config.cluster_ids();
        lock(&self.backlogs).values().filter(|backlog| clusters.contains(&backlog.cluster)).cloned().collect()
    }

    /// Purges the pool's trash now, and from time to time.
    pub fn purge(&self, session: &Session, pool: &Pool) {
        self.schedule_for(session, Task::Purge(pool.number()), true);
    }

    pub fn flatten(&self, session: &Session, image: &Stored) -> Result<()> {
        image.pool.queue_flatten(&image.image_id)?;
        self.schedule_for(session, Task::Flatten(image.pool.number()), true);
        Ok(())
    }

    /// Looks at the pool from time to time, starting now if it is new to this process.
    pub fn look_after(&self, session: &Session, pool: &Pool) {
        self.schedule_for(session, Task::Purge(pool.number()), false);
        self.schedule_for(session, Task::Flatten(pool.number()), false);
    }

    fn schedule_for(&self, session: &Session, task: Task, urgent: bool) {
        self.schedule((session.cluster.id().clone(), task), Some(&session.access.credentials), urgent);
        self.start_due_jobs();
    }

    fn schedule(&self, place: Place, credentials: Option<&Credentials>, urgent: bool) {
        let (mut jobs, now) = (lock(&self.jobs), Instant::now());
        let new = || Job {
            credentials: credentials.cloned(),
            due: now,
            retry: FIRST_RETRY,
            running: false,
            waiting: Arc::default(),
            waiting_since: now,
        };
        let job = jobs.entry(place).or_insert_with(new);
        if urgent {
            (job.credentials, job.due) = (credentials.cloned(), now);
        }
    }

    /// Each job has its own thread, so a dead cluster or pool holds up no other.
    fn start_due_jobs(&self) {
        for (place, job) in lock(&self.jobs).iter_mut().filter(|(_, job)| !job.running && job.due <= Instant::now()) {
            if job.waiting_since.elapsed() >= PARENT_RECHECK {
                (job.waiting, job.waiting_since) = (Arc::default(), Instant::now());
            }
            let (background, place, credentials, waiting) =
                (self.clone(), place.clone(), job.credentials.clone(), job.waiting.clone());
            let run = move || {
                let _span = tracing::info_span!("background", cluster = %place.0).entered();
                background.finish(&place, background.run(&place, credentials, &waiting));
                background.start_due_jobs();
            };
            if thread::Builder::new().name("background".to_owned()).spawn(run).is_ok() {
                (job.running, job.due) = (true, Instant::now() + ROUND);
            }
        }
    }

    fn finish(&self, place: &Place, outcome: Result<()>) {
        let mut jobs = lock(&self.jobs);
        let Some(job) = jobs.get_mut(place) else { return };
        job.running = false;
        if !lock(&job.waiting).is_empty() {
            job.due = job.due.min(Instant::now() + PARENT_RECHECK);
        }
        match outcome {
            Ok(()) => job.retry = FIRST_RETRY,
            // Having no credentials of its own, or none for some pool, is a normal way to run.
            Err(error) if job.credentials.is_none() && matches!(error.kind, Kind::Unauthenticated | Kind::Denied) => {
                debug!("{error}");
                if error.kind == Kind::Unauthenticated {
                    job.back_off();
                }
            }
            Err(error) => {
                if error.kind != Kind::Busy {
                    warn!("{error}");
                } else {
                    debug!("{error}");
                    // Another process is at it, and may free a parent or die.
                    (job.waiting, job.retry) = (Arc::default(), job.retry.min(BUSY_RETRY));
                }
                job.back_off();
            }
        }
    }

    /// A clone has let go of its parent, which may be in any pool's trash.
    fn wake_parents(&self, cluster: &ClusterId) {
        for ((_, task), job) in lock(&self.jobs).iter_mut().filter(|((id, _), _)| id == cluster) {
            // One that is running may be about to note a parent that it saw a moment too early.
            if matches!(task, Task::Purge(_)) && (job.running || !lock(&job.waiting).is_empty()) {
                (job.waiting, job.due) = (Arc::default(), Instant::now());
            }
        }
    }

    fn run(
        &self,
        (cluster, task): &Place,
        credentials: Option<Credentials>,
        waiting: &Mutex<HashSet<ImageId>>,
    ) -> Result<()> {
        let session = self.backend.connect_with(self.backend.config.access_with(cluster, credentials.clone())?)?;
        let (work, number) = match *task {
            Task::FindPools => return self.find_pools(&session),
            Task::Purge(number) => (Work::Purge, number),
            Task::Flatten(number) => (Work::Flatten, number),
        };
        let place = (cluster.clone(), *task);
        let Some(pool) = Pool::by_number(&session.cluster, number, &session.access.cluster.namespace)? else {
            lock(&self.backlogs).remove(&place);
            return Ok(());
        };
        let report = |images| {
            let backlog = Backlog { work, cluster: cluster.clone(), pool: pool.name().to_owned(), images };
            lock(&self.backlogs).insert(place.clone(), backlog);
        };
        let on_detach = |parent_pool| {
            self.schedule((cluster.clone(), Task::Purge(parent_pool)), credentials.as_ref(), false);
            self.wake_parents(cluster);
        };
        let wake_at = |time: SystemTime| {
            let wait = time.duration_since(SystemTime::now()).unwrap_or_default().min(ROUND);
            lock(&self.jobs).entry(place.clone()).and_modify(|job| job.due = job.due.min(Instant::now() + wait));
        };
        match work {
            Work::Purge => purge::sweep(
                &pool,
                waiting,
                &on_detach,
                &|stored| self.backend.remove_keys(&session, stored),
                &report,
                wake_at,
            ),
            Work::Flatten => flatten::sweep(&pool, &on_detach, &report),
        }
    }

    fn find_pools(&self, session: &Session) -> Result<()> {
        for name in session.cluster.pool_names()? {
            for task in session
                .cluster
                .pool_number(&name)?
                .into_iter()
                .flat_map(|pool| [Task::Purge(pool), Task::Flatten(pool)])
            {
                self.schedule((session.cluster.id().clone(), task), None, false);
            }
        }
        Ok(())
    }
}

impl Job {
    fn back_off(&mut self) {
        self.due = self.due.min(Instant::now() + self.retry);
        self.retry = (self.retry * 2).min(ROUND);
    }
}

/// Is told how many items are not done yet.
type Report<'a> = &'a (dyn Fn(usize) + Sync);

/// Works through all items, a few at a time, and returns one of the errors.
fn for_each_in_parallel<T: Send>(
    items: Vec<T>,
    threads: usize,
    report: Report<'_>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let left = Mutex::new(items.len());
    report(items.len());
    let counted = |item| {
        work(item).inspect(|()| {
            let mut left = lock(&left);
            *left -= 1;
            report(*left);
        })
    };
    parallel::map(items, threads, counted).into_iter().collect()
}
