//! The config lookup: from a clusterID to monitors and credentials.
//!
//! Others own the files, and may replace them at any time. So they are read on every call, and never written.

mod clusters;
mod credentials;
mod file;
mod mapping;
mod monitor;
mod own_credentials;
mod spelling;
pub mod text;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use clusters::{ClusterConfig, Fsid, SecretRef};
pub use credentials::{Credentials, KeyType, Secrets};
pub use file::ConfigState;
pub use monitor::Monitors;
pub use own_credentials::OwnCredentials;

use secrecy::SecretString;

use self::credentials::Caller;
use crate::error::{Result, ensure, error};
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
    own: OwnCredentials,
}

impl Config {
    pub fn new(file: PathBuf, own: OwnCredentials) -> Self {
        Self { mapping_file: file.with_file_name(mapping::FILE_NAME), file: file::ConfigFile::new(file), own }
    }

    /// The entry of that ID. For an ID of another site, it is the entry that this is mapped to.
    pub fn cluster(&self, id: &ClusterId) -> Result<Arc<ClusterConfig>> {
        let listed = self.cluster_ids();
        let entry = if listed.contains(id) { self.listed_cluster(id) } else { self.stand_in_for(id) }?;
        // A mapping that cannot be read fails only the calls that need it.
        let peers = mapping::peers_of(&entry.id, &self.mapping_file).unwrap_or_default();
        let others = peers.into_iter().map(|peer| peer.cluster).chain(entry.remote.clone());
        let aliases: Vec<_> = others.filter(|other| !listed.contains(other)).collect();
        Ok(if aliases.is_empty() { entry } else { Arc::new(ClusterConfig { aliases, ..(*entry).clone() }) })
    }

    /// With no mapping.
    pub fn listed_cluster(&self, id: &ClusterId) -> Result<Arc<ClusterConfig>> {
        self.file.cluster(id)
    }

    fn stand_in_for(&self, id: &ClusterId) -> Result<Arc<ClusterConfig>> {
        let mut local = BTreeSet::from_iter(self.mapped_clusters(id)?);
        local.extend(self.entries().filter(|entry| entry.remote.as_ref() == Some(id)).map(|entry| entry.id.clone()));
        ensure!(
            local.len() < 2,
            Unavailable,
            "clusterID \"{id}\" is mapped to several entries of the config; keep one"
        );
        // What cannot be read may be the ID's own entry.
        self.listed_cluster(local.first().filter(|_| self.faults().is_empty()).unwrap_or(id))
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn faults(&self) -> Vec<String> {
        self.file.faults()
    }

    pub fn misspelt_keys(&self) -> Vec<String> {
        spelling::misspelt_keys(&text::read(self.path()).ok().flatten().unwrap_or_default())
    }

    pub fn state(&self) -> ConfigState {
        self.file.state()
    }

    pub fn cluster_ids(&self) -> Vec<ClusterId> {
        self.file.cluster_ids()
    }

    pub fn access(&self, id: &ClusterId, secrets: &Secrets) -> Result<Access> {
        let given = secrets.credentials()?;
        if given.is_some() || secrets.caller == Caller::Driver {
            return self.access_with(id, given);
        }
        let cluster = self.cluster(id)?;
        let mut credentials = self.own.of(&cluster, secrets.caller)?;
        credentials.pools.clone_from(&cluster.credentials_pools);
        Ok(Access { cluster, credentials })
    }

    /// A secret for encryption: the request's, or else a file beside the cluster's credentials.
    /// Every byte counts, a line end too.
    pub fn key_secret(&self, cluster: &ClusterId, secrets: &Secrets, name: &str) -> Result<Option<SecretString>> {
        let text = match (secrets.get(name), &self.own.directory) {
            (Some(text), _) => text.to_owned(),
            (None, Some(root)) if !name.contains('/') && self.own.directory_serves(secrets.caller) => {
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

    /// Where else a volume that goes by names may be.
    pub fn mapped_clusters(&self, cluster: &ClusterId) -> Result<Vec<ClusterId>> {
        Ok(self.configured_peers(cluster)?.into_iter().map(|peer| peer.cluster).collect())
    }

    /// Also the clusterIDs that the config lacks.
    pub fn peers_in_mapping(&self, cluster: &ClusterId) -> Result<Vec<ClusterId>> {
        Ok(mapping::peers_of(cluster, &self.mapping_file)?.into_iter().map(|peer| peer.cluster).collect())
    }

    /// A cluster that has an entry is never lost.
    pub fn is_lost(&self, cluster: &ClusterId) -> Result<bool> {
        Ok(!self.cluster_ids().contains(cluster) && mapping::lost_clusters(&self.mapping_file)?.contains(cluster))
    }

    fn configured_peers(&self, cluster: &ClusterId) -> Result<Vec<mapping::Peer>> {
        let (mut peers, known) = (mapping::peers_of(cluster, &self.mapping_file)?, self.cluster_ids());
        peers.retain(|peer| known.contains(&peer.cluster));
        Ok(peers)
    }

    /// Whether the driver may have credentials of its own for any cluster.
    pub fn has_credentials(&self) -> bool {
        self.own.directory.is_some() || self.entries().any(|entry| self.own.exist_for(&entry))
    }

    pub fn has_credentials_for_all(&self) -> bool {
        self.has_credentials() && self.entries().all(|entry| self.own.exist_for(&entry))
    }

    /// Those that have no fault.
    fn entries(&self) -> impl Iterator<Item = Arc<ClusterConfig>> {
        self.cluster_ids().into_iter().filter_map(|id| self.file.cluster(&id).ok())
    }

    /// For the driver's own work, in any pool. `None` stands for its own credentials.
    pub fn access_with(&self, id: &ClusterId, credentials: Option<Credentials>) -> Result<Access> {
        let cluster = self.cluster(id)?;
        let mut credentials = match credentials {
            Some(credentials) => credentials,
            None => self.own.of(&cluster, Caller::Driver)?,
        };
        credentials.pools = None;
        Ok(Access { cluster, credentials })
    }
}

#[cfg(any(test, feature = "fuzz"))]
pub fn fuzz(bytes: &[u8]) {
    let Ok(text) = text::decode(bytes) else { return };
    let _ = (clusters::ClusterList::parse(&text), ClusterId::new("east").map(|id| mapping::parse(&id, &text)));
    let _ = mapping::parse_lost(&text);
    let _ = Secrets::from(std::collections::BTreeMap::from([("key".to_owned(), text.clone())])).credentials();
    if let Ok(monitors) = Monitors::parse([text.as_str()]) {
        assert!(!monitors.to_string().contains(char::is_whitespace));
    }
}
