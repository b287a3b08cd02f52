//! Frees the space of deleted volumes in the background.
//!
//! The trash itself is the queue. What is kept here is only which pools to look at: those that
//! calls have touched, and all that the config's credentials reach.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tracing::{debug, info, warn};

use super::backend::{Backend, Session};
use super::record::State;
use super::stored::Stored;
use crate::ceph::{NameLock, Pool, TrashEntry};
use crate::config::{Access, Credentials, Secrets};
use crate::error::{Context, Kind, Result};
use crate::id::{ClusterId, PoolNumber};
use crate::progress::lock;

const PARALLEL_PURGES_PER_POOL: usize = 4;
const TICK: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const ROUND: Duration = Duration::from_secs(300);

/// One pool, or with `None` the search for a cluster's pools.
type Place = (ClusterId, Option<PoolNumber>);

struct Job {
    /// `None` stands for the config's.
    credentials: Option<Credentials>,
    due: Instant,
    retry: Duration,
    running: bool,
}

#[derive(Clone)]
pub struct Purger {
    backend: Arc<Backend>,
    jobs: Arc<Mutex<HashMap<Place, Job>>>,
}

impl Purger {
    pub fn start(backend: Arc<Backend>) -> Result<Self> {
        let purger = Self { backend, jobs: Arc::default() };
        let ticker = purger.clone();
        let tick = move || loop {
            for cluster in ticker.backend.config.cluster_ids() {
                ticker.schedule((cluster, None), None, false);
            }
            ticker.start_due_jobs();
            thread::sleep(TICK);
        };
        thread::Builder::new().name("purge-timer".to_owned()).spawn(tick).context("start the purger")?;
        Ok(purger)
    }

    /// Sweeps the pool now, and from time to time.
    pub fn purge(&self, session: &Session, pool: &Pool) {
        self.schedule_pool(session, pool, true);
    }

    /// Sweeps the pool from time to time, starting now if it is new to this process.
    pub fn look_after(&self, session: &Session, pool: &Pool) {
        self.schedule_pool(session, pool, false);
    }

    fn schedule_pool(&self, session: &Session, pool: &Pool, urgent: bool) {
        let place = (session.cluster.id().clone(), Some(pool.number()));
        self.schedule(place, Some(session.access.credentials.clone()), urgent);
        self.start_due_jobs();
    }

    fn schedule(&self, place: Place, credentials: Option<Credentials>, urgent: bool) {
        match lock(&self.jobs).entry(place) {
            Entry::Vacant(slot) => {
                slot.insert(Job { credentials, due: Instant::now(), retry: FIRST_RETRY, running: false });
            }
            Entry::Occupied(mut slot) if urgent => {
                let job = slot.get_mut();
                (job.credentials, job.due) = (credentials, Instant::now());
            }
            Entry::Occupied(_) => {}
        }
    }

    /// Each job has its own thread, so a dead cluster holds up no other.
    fn start_due_jobs(&self) {
        for (place, job) in lock(&self.jobs).iter_mut().filter(|(_, job)| !job.running && job.due <= Instant::now()) {
            let (purger, place, credentials) = (self.clone(), place.clone(), job.credentials.clone());
            let run = move || {
                let _span = tracing::info_span!("purge", cluster = %place.0).entered();
                purger.finish(&place, purger.run(&place, credentials));
                purger.start_due_jobs();
            };
            if thread::Builder::new().name("purge".to_owned()).spawn(run).is_ok() {
                (job.running, job.due) = (true, Instant::now() + ROUND);
            }
        }
    }

    fn finish(&self, place: &Place, outcome: Result<()>) {
        let mut jobs = lock(&self.jobs);
        let Some(job) = jobs.get_mut(place) else { return };
        job.running = false;
        let Err(error) = outcome else {
            job.retry = FIRST_RETRY;
            return;
        };
        // Having no credentials of its own, or none for some pool, is a normal way to run.
        if job.credentials.is_none() && matches!(error.kind, Kind::Unauthenticated | Kind::Denied) {
            debug!("{error}");
            if error.kind == Kind::Denied {
                return;
            }
        } else {
            warn!("{error}");
        }
        job.due = job.due.min(Instant::now() + job.retry);
        job.retry = (job.retry * 2).min(ROUND);
    }

    fn run(&self, (cluster, pool): &Place, credentials: Option<Credentials>) -> Result<()> {
        let config = &self.backend.config;
        let access = match credentials {
            Some(credentials) => Access { cluster: config.cluster(cluster)?, credentials },
            None => config.access(cluster, &Secrets::default())?,
        };
        let session = self.backend.connect_with(access)?;
        let namespace = &session.access.cluster.namespace;
        match pool {
            Some(number) => Pool::by_number(&session.cluster, *number, namespace)?.map_or(Ok(()), |pool| sweep(&pool)),
            None => self.find_pools(&session),
        }
    }

    fn find_pools(&self, session: &Session) -> Result<()> {
        for name in session.cluster.pool_names()? {
            if let Some(number) = session.cluster.pool_number(&name)? {
                self.schedule((session.cluster.id().clone(), Some(number)), None, false);
            }
        }
        Ok(())
    }
}

fn sweep(pool: &Pool) -> Result<()> {
    let queue = Mutex::new(pool.trash()?);
    let workers = PARALLEL_PURGES_PER_POOL.min(lock(&queue).len());
    let failure = Mutex::new(Ok(()));
    let span = tracing::Span::current();
    let work = || {
        let _span = span.enter();
        let next = || lock(&queue).pop();
        while let Some(entry) = next() {
            if let Err(error) = purge(pool, &entry) {
                *lock(&failure) = Err(error);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..workers {
            // A helper that does not start only makes it slower.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    NameLock::clear_expired(pool)?;
    lock(&failure).clone()
}

fn purge(pool: &Pool, entry: &TrashEntry) -> Result<()> {
    let is_ours = match Stored::read(pool, &entry.name, entry.id.clone())? {
        Some(stored) => matches!(stored.state(), Some(State::Deleted | State::Discarded)),
        // A purge removes the header after the data, so this is one that was cut short.
        None => entry.name.looks_derived(),
    };
    if is_ours {
        match pool.purge(entry) {
            Ok(()) => info!("purged image {pool}/{}", entry.name),
            Err(cause) if cause.errno == Errno::NOTEMPTY => debug!("image {} waits for its clones", entry.name),
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(())
}
