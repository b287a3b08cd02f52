//! The config lookup: from a clusterID to monitors and credentials.

mod clusters;
mod credentials;
mod file;
mod mapping;
mod monitor;
pub mod text;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use clusters::{ClusterConfig, Fsid};
pub use credentials::{Credentials, Secrets};
pub use file::ConfigState;
pub use monitor::Monitors;

use secrecy::SecretString;

use crate::error::{Result, error};
use crate::id::{ClusterId, PoolNumber};

/// Everything that it takes to reach one cluster.
#[derive(Clone)]
pub struct Access {
    pub cluster: Arc<ClusterConfig>,
    pub credentials: Credentials,
}

/// Reads its files on every use, so edits and ConfigMap swaps need no restart.
pub struct Config {
    file: file::ConfigFile,
    mapping_file: PathBuf,
    credentials_dir: Option<PathBuf>,
}

impl Config {
    pub fn new(file: PathBuf, credentials_dir: Option<PathBuf>) -> Self {
        Self {
            mapping_file: file.with_file_name(mapping::FILE_NAME),
            file: file::ConfigFile::new(file),
            credentials_dir,
        }
    }

    pub fn cluster(&self, id: &ClusterId) -> Result<Arc<ClusterConfig>> {
        self.file.cluster(id)
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn faults(&self) -> Vec<String> {
        self.file.faults()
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

    /// A secret for encryption: the request's, or else a file beside the cluster's credentials.
    /// Every byte counts, a line end too.
    pub fn key_secret(&self, cluster: &ClusterId, secrets: &Secrets, name: &str) -> Result<Option<SecretString>> {
        let text = match (secrets.get(name), &self.credentials_dir) {
            (Some(text), _) => text.to_owned(),
            (None, Some(root)) if !name.contains('/') => {
                let path = root.join(cluster.as_str()).join(name);
                match std::fs::read_to_string(&path) {
                    Err(cause) if cause.kind() == ErrorKind::NotFound => String::new(),
                    read => read.map_err(|cause| error!(Precondition, "cannot read {}: {cause}", path.display()))?,
                }
            }
            (None, _) => String::new(),
        };
        Ok((!text.is_empty()).then(|| text.into()))
    }

    /// Where else a pool of ceph-csi's may be.
    pub fn mapped_pools(&self, cluster: &ClusterId, pool: PoolNumber) -> Result<Vec<(ClusterId, PoolNumber)>> {
        let peers = self.configured_peers(cluster)?;
        let pairs = peers.iter().flat_map(|peer| peer.pools.iter().map(move |pair| (peer, pair)));
        Ok(pairs.filter(|(_, (from, _))| *from == pool).map(|(peer, (_, to))| (peer.cluster.clone(), *to)).collect())
    }

    /// As in ceph-csi, a volume that goes by names is in the mapped cluster if there is one.
    pub fn static_cluster(&self, cluster: &ClusterId) -> Result<ClusterId> {
        Ok(self.configured_peers(cluster)?.into_iter().next().map_or_else(|| cluster.clone(), |peer| peer.cluster))
    }

    fn configured_peers(&self, cluster: &ClusterId) -> Result<Vec<mapping::Peer>> {
        let (mut peers, known) = (mapping::peers_of(cluster, &self.mapping_file)?, self.cluster_ids());
        peers.retain(|peer| known.contains(&peer.cluster));
        Ok(peers)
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

#[cfg(any(test, feature = "fuzz"))]
pub fn fuzz(bytes: &[u8]) {
    let Some(text) = text::decode(bytes) else { return };
    let _ = (clusters::ClusterList::parse(&text), ClusterId::new("east").map(|id| mapping::parse(&id, &text)));
    let _ = Secrets::from(std::collections::BTreeMap::from([("key".to_owned(), text.clone())])).credentials();
    if let Ok(monitors) = Monitors::parse([text.as_str()]) {
        assert!(!monitors.to_string().contains(char::is_whitespace));
    }
}
