//! The config lookup: from a clusterID to monitors and credentials.

mod clusters;
mod credentials;
mod file;
mod monitor;
mod text;

use std::path::PathBuf;
use std::sync::Arc;

pub use clusters::{ClusterConfig, Fsid};
pub use credentials::{Credentials, Secrets};
pub use file::ConfigState;
pub use monitor::Monitors;

use crate::error::Result;
use crate::id::ClusterId;

/// Everything that it takes to reach one cluster.
#[derive(Clone)]
pub struct Access {
    pub cluster: Arc<ClusterConfig>,
    pub credentials: Credentials,
}

/// Reads its files on every use, so edits and ConfigMap swaps need no restart.
pub struct Config {
    file: file::ConfigFile,
    credentials_dir: Option<PathBuf>,
}

impl Config {
    pub fn new(file: PathBuf, credentials_dir: Option<PathBuf>) -> Self {
        Self { file: file::ConfigFile::new(file), credentials_dir }
    }

    fn cluster(&self, id: &ClusterId) -> Result<Arc<ClusterConfig>> {
        self.file.cluster(id)
    }

    pub fn state(&self) -> ConfigState {
        self.file.state()
    }

    pub fn cluster_ids(&self) -> Vec<ClusterId> {
        self.file.cluster_ids()
    }

    pub fn access(&self, id: &ClusterId, secrets: &Secrets) -> Result<Access> {
        self.access_with(id, secrets.credentials()?)
    }

    pub fn has_credentials(&self) -> bool {
        self.credentials_dir.is_some()
    }

    /// `None` stands for the directory's.
    pub fn access_with(&self, id: &ClusterId, credentials: Option<Credentials>) -> Result<Access> {
        let cluster = self.cluster(id)?;
        let credentials = match credentials {
            Some(credentials) => credentials,
            None => Credentials::from_directory(self.credentials_dir.as_deref(), id)?,
        };
        Ok(Access { cluster, credentials })
    }
}
