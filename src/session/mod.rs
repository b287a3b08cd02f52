//! From a clusterID and a request's secrets to a connection and its pools.
//!
//! This module owns the connections, and decides which credentials may be used in which pool. It knows nothing of images.
//! Whoever holds a [`Session`] may assume that its list of pools is no older than the call.

mod backend;
mod cluster_health;
mod secret_cache;
mod successor;
mod token_renewal;

use std::sync::{Arc, Weak};

pub use backend::Backend;
pub use cluster_health::{ClusterHealth, Workload};
pub use secret_cache::SecretCache;
pub use successor::{is_successor, successor_attribute};
pub use token_renewal::start_token_renewal;

use crate::ceph::{Cluster, Pool};
use crate::config::{Access, ClusterConfig, Secrets};
use crate::error::{Result, ensure, error};
use crate::id::{ClusterId, Namespace, PoolName, PoolNumber};

/// A connection, with the config entry and credentials that it was chosen by. Its view of the pools
/// is no older than the session.
#[derive(Clone)]
pub struct Session {
    pub access: Access,
    pub cluster: Arc<Cluster>,
    /// The request's, for its volume's keys.
    pub secrets: Secrets,
    backend: Weak<Backend>,
}

impl Session {
    /// The same connection, opening pools and mapping images in that namespace.
    pub fn within(&self, namespace: &Namespace) -> Self {
        let cluster = Arc::new(ClusterConfig { namespace: namespace.clone(), ..(*self.access.cluster).clone() });
        Self { access: Access { cluster, ..self.access.clone() }, ..self.clone() }
    }

    /// For the same request, in this cluster or in another.
    pub fn in_cluster(&self, cluster: &ClusterId) -> Result<Self> {
        if self.cluster.answers_to(cluster) {
            Ok(self.clone())
        } else {
            self.backend()?.connect_beside(cluster, &self.secrets)
        }
    }

    /// The entries of the config that `cluster-mapping.json` maps a clusterID to.
    pub fn mapped_clusters(&self, cluster: &ClusterId) -> Result<Vec<ClusterId>> {
        self.backend()?.config.mapped_clusters(cluster)
    }

    /// The clusterIDs that `cluster-mapping.json` maps a clusterID to, including clusterIDs that the config lacks.
    pub fn peers_in_mapping(&self, cluster: &ClusterId) -> Result<Vec<ClusterId>> {
        self.backend()?.config.peers_in_mapping(cluster)
    }

    /// Whether `cluster-mapping.json` says that `pool` stands for a pool of another site.
    pub fn is_pool_mapped(&self, (cluster, number): (&ClusterId, PoolNumber), pool: &Pool) -> Result<bool> {
        let mapped = self.backend()?.config.mapped_pools(cluster, number)?;
        Ok(mapped.contains(&(pool.cluster().id().clone(), pool.number())))
    }

    pub fn listed_clusters(&self) -> Result<Vec<ClusterId>> {
        Ok(self.backend()?.config.cluster_ids())
    }

    /// Whether the config has an entry for the clusterID, or maps it to an entry.
    pub fn can_resolve(&self, cluster: &ClusterId) -> bool {
        self.backend().is_ok_and(|backend| backend.config.cluster(cluster).is_ok())
    }

    /// Whether the config lacks the cluster, and the admin has declared it lost.
    pub fn is_lost(&self, cluster: &ClusterId) -> Result<bool> {
        self.backend()?.config.is_lost(cluster)
    }

    /// For a cluster that may hold a volume. A mapping does not show that the cluster is lost: it may only lack its entry.
    pub fn ensure_listed_or_lost(&self, cluster: &ClusterId) -> Result<()> {
        ensure!(
            self.listed_clusters()?.contains(cluster) || self.is_lost(cluster)?,
            Unavailable,
            "it may be in cluster \"{cluster}\", which is not in the config; add that cluster's entry or, if the cluster \
             is lost or retired, add {{\"lostClusterIDs\": [\"{cluster}\"]}} to the list in cluster-mapping.json"
        );
        Ok(())
    }

    /// Returns true if this process has promised to change nothing.
    pub fn is_read_only(&self) -> Result<bool> {
        Ok(self.backend()?.is_read_only())
    }

    fn backend(&self) -> Result<Arc<Backend>> {
        self.backend.upgrade().ok_or_else(|| error!(Unavailable, "the process is ending"))
    }

    /// One for each namespace that the config entry's images may be in.
    pub fn in_each_namespace(&self) -> impl Iterator<Item = Self> {
        self.access.cluster.namespaces.iter().map(|namespace| self.within(namespace))
    }

    /// The pool, in the session's namespace. `None` is certain.
    pub fn pool(&self, name: &PoolName) -> Result<Option<Pool>> {
        self.ensure_served(name.as_str())?;
        Ok(Pool::by_name(&self.cluster, name.as_str(), &self.access.cluster.namespace)?)
    }

    pub fn pool_numbered(&self, number: PoolNumber) -> Result<Option<Pool>> {
        let pool = Pool::by_number(&self.cluster, number, &self.access.cluster.namespace)?;
        Ok(self.only_served(pool.into_iter().collect())?.pop())
    }

    /// Of the pools that an ID may mean, those that the credentials may be used in. If that leaves
    /// none, it is an error, since nobody could say that the volume is gone.
    pub fn only_served(&self, pools: Vec<Pool>) -> Result<Vec<Pool>> {
        let (served, others): (Vec<_>, _) =
            pools.into_iter().partition(|pool| self.access.credentials.serve(pool.name()));
        others.first().filter(|_| served.is_empty()).map_or(Ok(()), |pool| self.ensure_served(pool.name()))?;
        Ok(served)
    }

    fn ensure_served(&self, pool: &str) -> Result<()> {
        ensure!(
            self.access.credentials.serve(pool),
            Denied,
            "the request has no secrets, and pool {pool:?} is not in the credentialsPools of clusterID \"{}\"; \
             send userID and userKey, or add the pool there",
            self.cluster.id()
        );
        Ok(())
    }

    /// Those that the credentials serve, by number, and each in all of the config entry's namespaces.
    pub fn all_pools(&self) -> Result<Vec<Pool>> {
        let mut pools = Vec::new();
        for name in self.cluster.pool_names()?.iter().filter(|name| self.access.credentials.serve(name)) {
            for namespace in &self.access.cluster.namespaces {
                pools.extend(Pool::by_name(&self.cluster, name, namespace)?);
            }
        }
        pools.sort_by_key(|pool| (pool.number(), pool.namespace().clone()));
        Ok(pools)
    }
}
