//! Runs one task of the schedule, and adds the tasks that it finds.

use std::time::Duration;

use tracing::{debug, warn};

use super::schedule::{Lane, Outcome, ROUND, Task};
use super::{Upkeep, flatten, purge, remains};
use crate::ceph::{ImageId, NameLock, Pool};
use crate::config::Credentials;
use crate::error::{Kind, Result};
use crate::id::{Namespace, PoolNumber};
use crate::session::Session;
use crate::store::markers::deletion;

/// Another process is at it, and may free a parent or die.
const BUSY_RETRY: Duration = Duration::from_secs(10);

struct Run<'a> {
    upkeep: &'a Upkeep,
    session: Session,
    /// `None` stands for the config's. What this task finds gets them too.
    credentials: Option<&'a Credentials>,
}

pub fn run(upkeep: &Upkeep, lane: &Lane, task: &Task, credentials: Option<&Credentials>) -> Outcome {
    let access = upkeep.backend.config.access_with(&lane.0, credentials.cloned());
    let session = access.and_then(|access| upkeep.backend.connect_with(access));
    session.and_then(|session| Run { upkeep, session, credentials }.task(lane, task)).unwrap_or_else(|error| {
        // Having no credentials of its own, or none for some pool, is a normal way to run.
        let is_refused = credentials.is_none() && matches!(error.kind(), Kind::Unauthenticated | Kind::Denied);
        if is_refused || error.kind() == Kind::Busy {
            debug!("{error}")
        } else {
            warn!("{error}")
        }
        match (error.kind(), task) {
            (Kind::Busy, _) => Outcome::Failed(BUSY_RETRY),
            // Elsewhere it may be the KMS that refuses, until its token is renewed.
            (Kind::Denied, Task::FindPools | Task::Survey(_)) if is_refused => Outcome::After(ROUND),
            _ => Outcome::Failed(ROUND),
        }
    })
}

impl Run<'_> {
    fn task(&self, lane: &Lane, task: &Task) -> Result<Outcome> {
        let (upkeep, class) = (self.upkeep, lane.class());
        let wake = |pool: &Pool, id: &ImageId| {
            self.hasten(Task::Purge(pool.number(), pool.namespace().clone(), id.clone()));
        };
        match task {
            Task::FindPools => self.find_pools(),
            Task::Survey(number) => self.in_each_namespace(*number, |_, pool| self.survey(pool)),
            Task::Remains(number) => self.in_each_namespace(*number, |session, pool| {
                let tend = |name| self.hasten(Task::Tend(*number, pool.namespace().clone(), name));
                let surveyed = remains::survey(upkeep, session, pool, tend);
                deletion::remove_expired(pool)?;
                surveyed.map(|()| ROUND)
            }),
            Task::Purge(number, namespace, id) => {
                self.within(*number, namespace, |session, pool| purge::purge(upkeep, session, pool, id, class, &wake))
            }
            Task::Flatten(number, namespace, id) => {
                self.within(*number, namespace, |_, pool| flatten::flatten_queued(pool, id, class, &wake))
            }
            Task::Tend(number, namespace, name) => {
                self.within(*number, namespace, |session, pool| remains::tend(upkeep, session, pool, name, class))
            }
        }
    }

    fn hasten(&self, task: Task) {
        self.upkeep.schedule.lock().wake(self.session.cluster.id(), task, self.credentials);
    }

    fn within(
        &self,
        number: PoolNumber,
        namespace: &Namespace,
        work: impl FnOnce(&Session, &Pool) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let session = self.session.within(namespace);
        // A clone's parent may be another tenant's, whose own driver sees to it.
        let is_own = self.session.access.cluster.namespaces.contains(namespace);
        session.pool_numbered(number)?.filter(|_| is_own).map_or(Ok(Outcome::Done), |pool| work(&session, &pool))
    }

    /// `look` says when to look again. One failure keeps no other namespace from its turn.
    fn in_each_namespace(
        &self,
        number: PoolNumber,
        look: impl Fn(&Session, &Pool) -> Result<Duration>,
    ) -> Result<Outcome> {
        let mut waits = Vec::new();
        for (index, session) in self.session.in_each_namespace().enumerate() {
            let Some(pool) = session.pool_numbered(number)? else {
                self.upkeep.pools.lock().remove(&(session.cluster.id().clone(), number));
                return Ok(Outcome::Done);
            };
            // A user may be confined to the entry's own namespace.
            if index == 0 || !pool.is_closed() {
                waits.push(look(&session, &pool));
            }
        }
        waits.into_iter().try_fold(ROUND, |least, wait| Ok(least.min(wait?))).map(Outcome::After)
    }

    fn find_pools(&self) -> Result<Outcome> {
        for pool in self.session.all_pools()?.iter().filter(|pool| !pool.is_closed()) {
            self.upkeep.add_pool(self.session.cluster.id(), pool, None);
        }
        Ok(Outcome::After(ROUND))
    }

    /// Entries that are known keep their turn, so the cost does not grow with what others have in the trash.
    fn survey(&self, pool: &Pool) -> Result<Duration> {
        pool.renew_fences()?;
        let (cluster, number, namespace) = (self.session.cluster.id(), pool.number(), pool.namespace());
        let due = pool.trash()?.into_iter().filter(|entry| purge::retention_left(entry) <= Some(ROUND));
        let purges = due.map(|entry| Task::Purge(number, namespace.clone(), entry.id));
        let flattens = pool.queued_flattens()?.into_iter().map(|id| Task::Flatten(number, namespace.clone(), id));
        for task in purges.chain(flattens) {
            self.upkeep.schedule.lock().add(cluster, task, self.credentials);
        }
        self.upkeep.pools.lock().insert((cluster.clone(), number), pool.name().to_owned());
        self.upkeep.start_workers();
        Ok(if NameLock::clear_expired(pool)? { NameLock::PATIENCE } else { ROUND })
    }
}
