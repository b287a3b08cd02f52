//! Work that goes on after a reply: purging, flattening, and what deletes have left.
//!
//! The queues are in Ceph, so any controller can go on with them. This module owns only a schedule: of the pools that
//! calls have touched or the config's credentials reach, and of the work that it has found there. It must assume that
//! another controller is at the same work, and takes a lock for each image.

mod flatten;
pub mod leftovers;
pub mod purge;
mod purge_proof;
mod remains;
mod retire;
mod schedule;
mod tasks;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use flatten::flatten_now;
pub use purge::{is_due_for_purge, purge_now};
pub use remains::is_backup;
pub use retire::retire_image;

use self::schedule::{Lane, Outcome, ROUND, Schedule, SizeClass, Task};
use crate::ceph::{ImageId, Pool};
use crate::config::Credentials;
use crate::error::{Context, Result};
use crate::id::{ClusterId, PoolNumber};
use crate::session::{Backend, Session};
use crate::store::VolumeImage;
use crate::store::encryption::keys;

const TICK: Duration = Duration::from_millis(500);
/// All deletes of this long share one look at what else their pool has.
const SURVEY_DELAY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Work {
    Purge,
    Flatten,
}

/// How many images of a pool this process knows to be left.
#[derive(Clone)]
pub struct Backlog {
    pub work: Work,
    pub cluster: ClusterId,
    pub pool: String,
    pub images: usize,
}

#[derive(Clone)]
pub struct Upkeep {
    backend: Arc<Backend>,
    /// A command would end in the middle of a job.
    starts_jobs: bool,
    schedule: Arc<Mutex<Schedule>>,
    /// The names of those that have been surveyed.
    pools: Arc<Mutex<HashMap<(ClusterId, PoolNumber), String>>>,
}

impl Upkeep {
    /// For a command. What it leaves in the queues is a controller's to do.
    pub fn idle(backend: Arc<Backend>) -> Self {
        Self { backend, starts_jobs: false, schedule: Arc::default(), pools: Arc::default() }
    }

    pub fn start(backend: Arc<Backend>) -> Result<Self> {
        let upkeep = Self { starts_jobs: true, ..Self::idle(backend) };
        let timer = upkeep.clone();
        let tick = move || {
            loop {
                for cluster in timer.backend.config.cluster_ids() {
                    timer.schedule.lock().add(&cluster, Task::FindPools, None);
                }
                timer.start_workers();
                thread::sleep(TICK);
            }
        };
        thread::Builder::new().name("timer".to_owned()).spawn(tick).context("start the background work")?;
        Ok(upkeep)
    }

    pub fn backlogs(&self) -> Vec<Backlog> {
        let mut counts = HashMap::<_, usize>::new();
        for (cluster, task) in self.schedule.lock().open_jobs() {
            match task {
                Task::Purge(pool, ..) => *counts.entry((Work::Purge, cluster.clone(), *pool)).or_default() += 1,
                Task::Flatten(pool, ..) => *counts.entry((Work::Flatten, cluster.clone(), *pool)).or_default() += 1,
                Task::FindPools | Task::Survey(_) | Task::Remains(_) | Task::Tend(..) => {}
            }
        }
        let (clusters, mut backlogs) = (self.backend.config.cluster_ids(), Vec::new());
        for ((cluster, number), pool) in self.pools.lock().iter().filter(|((id, _), _)| clusters.contains(id)) {
            backlogs.extend([Work::Purge, Work::Flatten].map(|work| {
                let images = counts.get(&(work, cluster.clone(), *number)).copied().unwrap_or(0);
                Backlog { work, cluster: cluster.clone(), pool: pool.clone(), images }
            }));
        }
        backlogs
    }

    /// Purges an image that is in the trash now, or as soon as it can be.
    pub fn purge(&self, session: &Session, pool: &Pool, id: &ImageId) {
        self.hasten(session, Task::Survey(pool.number()), SURVEY_DELAY);
        self.hasten(session, Task::Purge(pool.number(), pool.namespace().clone(), id.clone()), Duration::ZERO);
    }

    /// Looks for what another process may have left in the pool's trash.
    pub fn survey(&self, session: &Session, pool: &Pool) {
        self.hasten(session, Task::Survey(pool.number()), Duration::ZERO);
    }

    pub fn clear_remains(&self, session: &Session, pool: &Pool) {
        self.hasten(session, Task::Remains(pool.number()), Duration::ZERO);
    }

    /// Frees on this thread whatever no snapshot of the tombstone needs.
    pub fn tend_now(&self, session: &Session, tombstone: &VolumeImage) -> Result<()> {
        remains::tend(self, session, &tombstone.pool, &tombstone.name, SizeClass::ANY).map(drop)
    }

    fn tend(&self, session: &Session, tombstone: &VolumeImage) {
        let VolumeImage { pool, name, .. } = tombstone;
        self.hasten(session, Task::Tend(pool.number(), pool.namespace().clone(), name.clone()), Duration::ZERO);
    }

    /// Tries again later if the KMS refuses.
    pub fn remove_keys(&self, session: &Session, image: &mut VolumeImage) -> Result<()> {
        if keys::remove(&self.backend, session, image)? {
            self.clear_remains(session, &image.pool);
        }
        Ok(())
    }

    pub fn flatten(&self, session: &Session, image: &VolumeImage) -> Result<()> {
        let VolumeImage { pool, image_id, .. } = image;
        pool.queue_flatten(image_id)?;
        self.hasten(session, Task::Flatten(pool.number(), pool.namespace().clone(), image_id.clone()), Duration::ZERO);
        Ok(())
    }

    /// Looks at the pool from time to time, starting now if it is new to this process.
    pub fn look_after(&self, session: &Session, pool: &Pool) {
        self.add_pool(session.cluster.id(), pool, Some(&session.access.credentials));
        self.start_workers();
    }

    fn add_pool(&self, cluster: &ClusterId, pool: &Pool, credentials: Option<&Credentials>) {
        for task in [Task::Survey(pool.number()), Task::Remains(pool.number())] {
            self.schedule.lock().add(cluster, task, credentials);
        }
    }

    fn hasten(&self, session: &Session, task: Task, within: Duration) {
        let credentials = Some(&session.access.credentials);
        self.schedule.lock().hasten(session.cluster.id(), task, credentials, Instant::now() + within);
        self.start_workers();
    }

    fn start_workers(&self) {
        let hired = if self.starts_jobs { self.schedule.lock().hire() } else { Vec::new() };
        for lane in hired {
            let (upkeep, own) = (self.clone(), lane.clone());
            if thread::Builder::new().name("background".to_owned()).spawn(move || upkeep.work(&own)).is_err() {
                self.schedule.lock().arrive(&lane, false);
            }
        }
    }

    fn work(&self, lane: &Lane) {
        let _span = tracing::info_span!("background", cluster = %lane.0).entered();
        self.schedule.lock().arrive(lane, true);
        let next = || self.schedule.lock().next(lane);
        while let Some((task, credentials)) = next() {
            // A lane that lost its workers would never get new ones.
            let outcome = catch_unwind(AssertUnwindSafe(|| tasks::run(self, lane, &task, credentials.as_ref())));
            self.schedule.lock().finish(&lane.0, task, outcome.unwrap_or(Outcome::Failed(ROUND)));
            self.start_workers();
        }
    }
}
