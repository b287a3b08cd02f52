//! The pools that a command looks at.

use std::fmt::Display;

use crate::ceph::Pool;
use crate::config::Secrets;
use crate::error::{Result, ensure};
use crate::id::{ClusterId, PoolName};
use crate::operations::catalog;
use crate::operations::catalog::Membership;
use crate::session::{Backend, Session};
use crate::store::{Space, VolumeImage, measure_all};
use crate::{parallel, progress};

const ITEMS_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Scope {
    /// All of the config's, if it is empty.
    pub clusters: Vec<ClusterId>,
    /// All that the credentials reach, if it is empty.
    pub pools: Vec<PoolName>,
    pub membership: Membership,
}

impl Scope {
    pub fn clusters(&self, backend: &Backend) -> Result<Vec<ClusterId>> {
        if !self.clusters.is_empty() {
            return Ok(self.clusters.clone());
        }
        let (all, config) = (backend.config.cluster_ids(), &backend.config);
        let faults: String = config.faults().iter().map(|fault| format!(": {fault}")).collect();
        ensure!(!all.is_empty(), Unavailable, "the config {} is {}{faults}", config.path().display(), config.state());
        Ok(all)
    }

    pub fn pools_in(&self, session: &Session) -> Result<Vec<Pool>> {
        catalog::pools_in(session, &self.pools)
    }

    /// Yields `items`, and counts them in a stage that is named `what`.
    pub fn track<T>(&self, what: impl Display, items: Vec<T>) -> impl Iterator<Item = T> {
        progress::begin_stage(what, items.len() as u64);
        items.into_iter().inspect(|_| progress::advance(1))
    }

    /// The same, several at a time.
    pub fn in_parallel<T: Send, R: Send>(
        &self,
        what: impl Display,
        items: Vec<T>,
        work: impl Fn(T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        progress::begin_stage(what, items.len() as u64);
        parallel::map(items, ITEMS_AT_ONCE, |item| work(item).inspect(|_| progress::advance(1))).into_iter().collect()
    }

    pub fn measure(&self, images: &[&VolumeImage]) -> Result<Vec<Space>> {
        progress::begin_stage("measuring", images.len() as u64);
        measure_all(images, &|| progress::advance(1))
    }

    /// Each once, though several entries of the config may lead to it.
    pub fn distinct_pools(&self, backend: &Backend) -> Result<Vec<(Session, Pool)>> {
        catalog::distinct_pools(self.all_pools(backend)?)
    }

    pub fn all_pools(&self, backend: &Backend) -> Result<Vec<(Session, Pool)>> {
        catalog::open_pools(backend, &self.clusters, &self.pools, &Secrets::default())
    }
}
