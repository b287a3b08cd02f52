//! What all calls of a process share: the config, the KMS config, the instance's name and the connections.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::Session;
use crate::ceph::Connections;
use crate::config::{Access, Config, Credentials, Secrets};
use crate::error::{Kind, Result, ensure};
use crate::id::{ClusterId, InstanceId};
use crate::kms::{Encryption, KmsConfig, Provider};
use crate::parallel;
use crate::progress::{name_cluster, poll, step};

const CONNECTS_AT_ONCE: usize = 32;
const SECOND_CHANCE: Duration = Duration::from_secs(1);

pub struct Backend {
    pub config: Config,
    pub kms: KmsConfig,
    pub instance: InstanceId,
    /// For its sessions, which may have to follow a volume into another cluster.
    itself: Weak<Self>,
    connections: Connections,
    /// The credentials that each cluster last took, or else was first offered.
    accepted: Mutex<HashMap<ClusterId, Credentials>>,
    /// The clusters that did not answer the last call, and whether a listing is asking them again.
    silent: Mutex<HashMap<ClusterId, bool>>,
}

impl Backend {
    pub fn new(config: Config, kms: KmsConfig, instance: InstanceId) -> Arc<Self> {
        Arc::new_cyclic(|itself| Self {
            config,
            kms,
            instance,
            itself: itself.clone(),
            connections: Connections::default(),
            accepted: Mutex::default(),
            silent: Mutex::default(),
        })
    }

    pub fn connect(&self, cluster: &ClusterId, secrets: &Secrets) -> Result<Session> {
        Ok(Session { secrets: secrets.clone(), ..self.connect_with(self.config.access(cluster, secrets)?)? })
    }

    /// With secrets that were meant for another cluster. Where their user is unknown, the request counts as one that brings none.
    pub fn connect_beside(&self, cluster: &ClusterId, secrets: &Secrets) -> Result<Session> {
        match self.connect(cluster, secrets) {
            Err(error) if error.kind == Kind::Unauthenticated => self.connect(cluster, &secrets.without_ceph_user()),
            connected => connected,
        }
    }

    pub fn connect_with(&self, access: Access) -> Result<Session> {
        let id = access.cluster.id.clone();
        let session = self.open_session(access);
        if session.as_ref().is_err_and(|error| error.kind == Kind::Unavailable) {
            self.silent.lock().entry(id).or_default();
        } else {
            self.silent.lock().remove(&id);
        }
        session
    }

    fn open_session(&self, access: Access) -> Result<Session> {
        name_cluster(access.cluster.id.as_str());
        self.accepted.lock().entry(access.cluster.id.clone()).or_insert_with(|| access.credentials.clone());
        let cluster = self.connections.get(&access)?;
        self.accepted.lock().insert(access.cluster.id.clone(), access.credentials.clone());
        // librados hears of a renamed or new pool only when it asks.
        step("asking the monitors for the list of pools");
        cluster.refresh_pools()?;
        Ok(Session { cluster, access, secrets: Secrets::default(), backend: self.itself.clone() })
    }

    /// For work that no request asks for: the config's credentials, or else the latest request's.
    pub fn own_access(&self, cluster: &ClusterId) -> Result<Access> {
        let cluster = &self.config.cluster(cluster)?.id;
        self.config
            .access_with(cluster, None)
            .or_else(|_| self.config.access_with(cluster, self.accepted.lock().get(cluster).cloned()))
    }

    pub fn key_provider(&self, session: &Session, encryption: &Encryption) -> Result<Provider> {
        Provider::open(&self.kms, encryption, &|name| {
            self.config.key_secret(session.cluster.id(), &session.secrets, name)
        })
    }

    /// The clusters that there are credentials for. One that does not answer is left out, unless none does.
    pub fn sessions(&self, secrets: &Secrets, wanted: impl Fn(&ClusterId) -> bool) -> Result<Vec<Session>> {
        let (config, mut reachable) = (&self.config, Vec::new());
        let (clusters, secrets) = (config.cluster_ids(), &secrets.clone().for_listing());
        ensure!(!clusters.is_empty(), Unavailable, "the config lists no cluster");
        for cluster in clusters.iter().filter(|cluster| wanted(cluster)) {
            match config.access(cluster, secrets) {
                Err(error) if error.kind == Kind::Unauthenticated && clusters.len() > 1 => {
                    tracing::warn!("left out: {error}")
                }
                access => reachable.push(access?),
            }
        }
        let mut sessions = Vec::new();
        let mut silence = None;
        for session in parallel::map(self.without_silent(reachable), CONNECTS_AT_ONCE, |it| self.connect_with(it)) {
            match session {
                Err(error) if error.kind == Kind::Unavailable => {
                    tracing::warn!("left out: {error}");
                    silence = Some(error);
                }
                session => sessions.push(session?),
            }
        }
        silence.filter(|_| sessions.is_empty()).map_or(Ok(sessions), Err)
    }

    /// Gives those that were silent a moment to answer, and does not wait out their timeouts again.
    fn without_silent(&self, all: Vec<Access>) -> Vec<Access> {
        let is_silent = |access: &Access| self.silent.lock().contains_key(&access.cluster.id);
        if all.iter().all(is_silent) {
            return all;
        }
        let asked = Vec::from_iter(all.iter().filter(|access| self.ask_again(access)));
        let _ = poll(SECOND_CHANCE, || Result::<_>::Ok((!asked.iter().copied().any(is_silent)).then_some(())));
        let (silent, answering): (Vec<_>, Vec<_>) = all.into_iter().partition(is_silent);
        silent.iter().for_each(|access| tracing::warn!("left out: cluster \"{}\" does not answer", access.cluster.id));
        if answering.is_empty() { silent } else { answering }
    }

    /// Says whether it has begun to, on another thread.
    fn ask_again(&self, access: &Access) -> bool {
        let (mut silent, access) = (self.silent.lock(), access.clone());
        let Some(is_being_asked @ false) = silent.get_mut(&access.cluster.id) else { return false };
        let Some(backend) = self.itself.upgrade() else { return false };
        let ask = move || {
            let id = access.cluster.id.clone();
            drop(backend.connect_with(access));
            backend.silent.lock().entry(id).and_modify(|is_being_asked| *is_being_asked = false);
        };
        *is_being_asked = thread::Builder::new().spawn(ask).is_ok();
        *is_being_asked
    }
}
