//! From a clusterID and a request's secrets to a connection.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use crate::ceph::{CephError, Cluster, Connections, Pool};
use crate::config::{Access, Config, Credentials, Secrets};
use crate::crypt::KmsConfig;
use crate::error::Result;
use crate::id::{ClusterId, InstanceId, PoolName, PoolNumber};
use crate::progress::{lock, step};

pub struct Backend {
    pub config: Config,
    pub kms: KmsConfig,
    pub instance: InstanceId,
    connections: Connections,
    /// The credentials that each cluster last took, or else was first offered.
    accepted: Mutex<HashMap<ClusterId, Credentials>>,
}

/// A connection, with the config entry and credentials that it was chosen by.
#[derive(Clone)]
pub struct Session {
    pub access: Access,
    pub cluster: Arc<Cluster>,
    /// The request's, for its volume's keys.
    pub secrets: Secrets,
}

impl Backend {
    pub fn new(config: Config, kms: KmsConfig, instance: InstanceId) -> Self {
        Self { config, kms, instance, connections: Connections::default(), accepted: Mutex::default() }
    }

    pub fn connect(&self, cluster: &ClusterId, secrets: &Secrets) -> Result<Session> {
        Ok(Session { secrets: secrets.clone(), ..self.connect_with(self.config.access(cluster, secrets)?)? })
    }

    pub fn connect_with(&self, access: Access) -> Result<Session> {
        lock(&self.accepted).entry(access.cluster.id.clone()).or_insert_with(|| access.credentials.clone());
        let cluster = self.connections.get(&access)?;
        lock(&self.accepted).insert(access.cluster.id.clone(), access.credentials.clone());
        Ok(Session { cluster, access, secrets: Secrets::default() })
    }

    /// For work that no request asks for: the config's credentials, or else the latest request's.
    pub fn own_access(&self, cluster: &ClusterId) -> Result<Access> {
        self.config
            .access_with(cluster, None)
            .or_else(|_| self.config.access_with(cluster, lock(&self.accepted).get(cluster).cloned()))
    }
}

impl Session {
    /// The pool, in the config's namespace. `None` is certain.
    pub fn pool(&self, name: &PoolName) -> Result<Option<Pool>> {
        self.open_pool(name, || Pool::by_name(&self.cluster, name.as_str(), &self.access.cluster.namespace))
    }

    pub fn pool_numbered(&self, number: PoolNumber) -> Result<Option<Pool>> {
        self.open_pool(number.0, || Pool::by_number(&self.cluster, number, &self.access.cluster.namespace))
    }

    fn open_pool(
        &self,
        pool: impl Display,
        open: impl Fn() -> Result<Option<Pool>, CephError>,
    ) -> Result<Option<Pool>> {
        if let Some(pool) = open()? {
            return Ok(Some(pool));
        }
        step(format_args!("asking the monitors for pool {pool}"));
        self.cluster.refresh_pools()?;
        Ok(open()?)
    }
}
