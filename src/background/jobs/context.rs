//! What a running job has: the controller, a connection to its cluster, and a way to schedule other jobs.

use std::time::Duration;

use super::Job;
use crate::background::Scheduler;
use crate::ceph::Pool;
use crate::config::Credentials;
use crate::error::Result;
use crate::id::{ClusterId, Namespace, PoolNumber};
use crate::operations::Controller;
use crate::operations::cleanup::CleanupOutcome;
use crate::session::Session;

pub struct JobContext<'a> {
    pub scheduler: &'a Scheduler,
    /// To call an operation that takes secrets, pass `Secrets::from(&session.access.credentials)`.
    pub session: Session,
    /// `None` stands for the config's credentials. The jobs that this job schedules get the same credentials.
    credentials: Option<&'a Credentials>,
}

impl<'a> JobContext<'a> {
    pub fn connect(
        scheduler: &'a Scheduler,
        cluster: &ClusterId,
        credentials: Option<&'a Credentials>,
    ) -> Result<Self> {
        let backend = &scheduler.controller.backend;
        let access = backend.config.access_with(cluster, credentials.cloned())?;
        Ok(Self { scheduler, session: backend.connect_with(access)?, credentials })
    }

    pub fn controller(&self) -> &Controller {
        &self.scheduler.controller
    }

    pub fn cluster(&self) -> &ClusterId {
        self.session.cluster.id()
    }

    /// Adds a job to the schedule. A job that is already in the schedule keeps its due time.
    pub fn add(&self, job: Job) {
        self.scheduler.schedule.lock().add(self.cluster(), job, self.credentials);
    }

    pub fn schedule_now(&self, job: Job) {
        self.scheduler.schedule.lock().add_and_run_now(self.cluster(), job, self.credentials);
    }

    /// Returns `None` if the pool has been deleted, or if the namespace is not one of the config entry's namespaces.
    pub fn open_pool(&self, number: PoolNumber, namespace: &Namespace) -> Result<Option<(Session, Pool)>> {
        let session = self.session.within(namespace);
        let Some(pool) = session.pool_by_number(number)? else { return Ok(None) };
        // A clone's parent may belong to another tenant, whose own driver purges it.
        if !self.session.access.cluster.namespaces.contains(namespace) {
            return Ok(None);
        }
        Ok(Some((session, pool)))
    }

    /// Runs a pool job in each namespace of the config entry. `run` returns the time until it wants to run again.
    ///
    /// If the job fails in one namespace, it still runs in the other namespaces, and the first error is returned.
    pub fn in_each_namespace(
        &self,
        number: PoolNumber,
        run: impl Fn(&Session, &Pool) -> Result<Duration>,
    ) -> Result<CleanupOutcome> {
        let mut results = Vec::new();
        for (index, session) in self.session.in_each_namespace().enumerate() {
            let Some(pool) = session.pool_by_number(number)? else {
                self.scheduler.scanned_pools.lock().remove(&(self.cluster().clone(), number));
                return Ok(CleanupOutcome::Done);
            };
            // The Ceph user may be confined to the entry's own namespace, which comes first.
            if index == 0 || !pool.is_read_denied() {
                results.push(run(&session, &pool));
            }
        }
        let waits: Vec<Duration> = results.into_iter().collect::<Result<_>>()?;
        match waits.into_iter().min() {
            Some(shortest) => Ok(CleanupOutcome::RunAgainAfter(shortest)),
            None => Ok(CleanupOutcome::Done),
        }
    }
}
