//! The pools that a command looks at.

use indicatif::ProgressBar;
use rustix::io::Errno;

use crate::ceph::Pool;
use crate::config::Secrets;
use crate::error::{Result, ensure, error};
use crate::id::{ClusterId, PoolName};
use crate::volume::{Backend, Session};

pub struct Scope {
    /// All of the config's, if it is empty.
    pub clusters: Vec<ClusterId>,
    /// All that the credentials reach, if it is empty.
    pub pools: Vec<PoolName>,
    pub progress: ProgressBar,
}

impl Scope {
    pub fn clusters(&self, backend: &Backend) -> Result<Vec<ClusterId>> {
        if !self.clusters.is_empty() {
            return Ok(self.clusters.clone());
        }
        let (all, config) = (backend.config.cluster_ids(), &backend.config);
        ensure!(!all.is_empty(), Unavailable, "the config {} is {}", config.path().display(), config.state());
        Ok(all)
    }

    pub fn pools_in(&self, session: &Session) -> Result<Vec<Pool>> {
        let named = |name: &PoolName| {
            let missing = || error!(NotFound, "pool \"{name}\" does not exist in cluster \"{}\"", session.cluster.id());
            session.pool(name)?.ok_or_else(missing)
        };
        if !self.pools.is_empty() {
            return self.pools.iter().map(named).collect();
        }
        let mut pools = Vec::new();
        for pool in session.all_pools()? {
            match pool.images_after("") {
                Err(cause) if cause.errno == Errno::OPNOTSUPP => {}
                Err(cause) if matches!(cause.errno, Errno::PERM | Errno::ACCESS) => {
                    tracing::warn!("pool {pool} is left out, since the Ceph user may not read it")
                }
                listed => pools.push(listed.map(|_| pool)?),
            }
        }
        Ok(pools)
    }

    /// Works through `items`, which are what `what` names, under the progress bar.
    pub fn track<T>(&self, what: impl ToString, items: Vec<T>) -> impl Iterator<Item = T> {
        self.progress.reset();
        self.progress.set_length(items.len() as u64);
        self.progress.set_message(what.to_string());
        items.into_iter().inspect(|_| self.progress.inc(1))
    }

    pub fn all_pools(&self, backend: &Backend) -> Result<Vec<(Session, Pool)>> {
        let mut all = Vec::new();
        for cluster in self.clusters(backend)? {
            let session = backend.connect(&cluster, &Secrets::default())?;
            all.extend(self.pools_in(&session)?.into_iter().map(|pool| (session.clone(), pool)));
        }
        Ok(all)
    }
}
