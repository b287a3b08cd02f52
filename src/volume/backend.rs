//! From a clusterID and a request's secrets to a connection.

use std::sync::Arc;

use crate::ceph::{Cluster, Connections, Pool};
use crate::config::{Access, Config, Secrets};
use crate::error::Result;
use crate::id::{ClusterId, PoolName};
use crate::progress::step;

pub struct Backend {
    pub config: Config,
    connections: Connections,
}

/// A connection, with the config entry and credentials that it was chosen by.
#[derive(Clone)]
pub struct Session {
    pub access: Access,
    pub cluster: Arc<Cluster>,
}

impl Backend {
    pub fn new(config: Config) -> Self {
        Self { config, connections: Connections::default() }
    }

    pub fn connect(&self, cluster: &ClusterId, secrets: &Secrets) -> Result<Session> {
        self.connect_with(self.config.access(cluster, secrets)?)
    }

    pub fn connect_with(&self, access: Access) -> Result<Session> {
        Ok(Session { cluster: self.connections.get(&access)?, access })
    }
}

impl Session {
    /// The pool, in the config's namespace. `None` is certain.
    pub fn pool(&self, name: &PoolName) -> Result<Option<Pool>> {
        let open = || Pool::by_name(&self.cluster, name.as_str(), &self.access.cluster.namespace);
        if let Some(pool) = open()? {
            return Ok(Some(pool));
        }
        step(format_args!("asking the monitors for pool {name}"));
        self.cluster.refresh_pools()?;
        Ok(open()?)
    }
}
