//! The pools that a command looks at.

use std::collections::HashSet;
use std::fmt::Display;

use rustix::io::Errno;

use crate::ceph::Pool;
use crate::commands::Membership;
use crate::config::Secrets;
use crate::error::{Result, ensure, error};
use crate::id::{ClusterId, PoolName};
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
        let named = |session: &Session, name: &PoolName| {
            let missing = || error!(NotFound, "pool \"{name}\" does not exist in cluster \"{}\"", session.cluster.id());
            session.pool(name)?.ok_or_else(missing)
        };
        if !self.pools.is_empty() {
            let everywhere = |name| session.in_each_namespace().map(move |session| named(&session, name));
            return self.pools.iter().flat_map(everywhere).collect();
        }
        let mut pools = Vec::new();
        for pool in session.all_pools()? {
            match pool.images_after("") {
                Err(cause) if cause.errno == Errno::OPNOTSUPP => {}
                Err(cause) if cause.is_denial() => {
                    tracing::warn!("pool {pool} is left out, since the Ceph user may not read it")
                }
                listed => pools.push(listed.map(|_| pool)?),
            }
        }
        Ok(pools)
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
        let (mut distinct, mut seen) = (Vec::new(), HashSet::new());
        for (session, pool) in self.all_pools(backend)? {
            if seen.insert((session.cluster.fsid()?, pool.to_string())) {
                distinct.push((session.within(pool.namespace()), pool));
            }
        }
        Ok(distinct)
    }

    pub fn all_pools(&self, backend: &Backend) -> Result<Vec<(Session, Pool)>> {
        let clusters = if self.clusters.is_empty() { backend.all_clusters()? } else { self.clusters.clone() };
        let mut all = Vec::new();
        for cluster in clusters {
            let session = backend.connect(&cluster, &Secrets::default())?;
            all.extend(self.pools_in(&session)?.into_iter().map(|pool| (session.clone(), pool)));
        }
        Ok(all)
    }
}
