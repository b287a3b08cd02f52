//! The driver's own credentials: those in `--credentials`, or else the Secret that a config entry names.
//!
//! As with ceph-csi, that Secret never stands in for a class's. A tenant could otherwise gain it by naming an empty one.

use std::path::PathBuf;

use super::clusters::{ClusterConfig, SecretRef};
use super::credentials::{Caller, Credentials, Secrets};
use crate::error::{Kind, Result, ensure, error};

pub type SecretReader = Box<dyn Fn(&SecretRef) -> Result<Secrets> + Send + Sync>;

pub struct OwnCredentials {
    pub directory: Option<PathBuf>,
    /// Whether the directory stands in for secrets that a request could have carried.
    pub for_requests: bool,
    pub is_node: bool,
    pub read_secret: SecretReader,
}

impl OwnCredentials {
    pub(super) fn of(&self, cluster: &ClusterConfig, caller: Caller) -> Result<Credentials> {
        let directory_serves = self.directory_serves(caller);
        match self.secret_ref(cluster).filter(|_| caller != Caller::Request) {
            Some(reference) if !(directory_serves && self.directory_has(cluster)) => self.read(reference),
            _ => {
                ensure!(
                    directory_serves,
                    Unauthenticated,
                    "the request has no userID and userKey, and with --credentials-for-requests=false it must bring its own; \
                     put them into the Secret that the class or PV names for this call"
                );
                Credentials::from_directory(self.directory.as_deref(), &cluster.id)
            }
        }
    }

    pub(super) fn directory_serves(&self, caller: Caller) -> bool {
        self.for_requests || matches!(caller, Caller::Driver | Caller::Listing)
    }

    /// It asks nobody.
    pub(super) fn exist_for(&self, cluster: &ClusterConfig) -> bool {
        self.directory_has(cluster) || self.secret_ref(cluster).is_some()
    }

    fn directory_has(&self, cluster: &ClusterConfig) -> bool {
        self.directory.as_ref().is_some_and(|root| root.join(cluster.id.as_str()).join("userKey").exists())
    }

    fn secret_ref<'a>(&self, cluster: &'a ClusterConfig) -> Option<&'a SecretRef> {
        cluster.node_secret.as_ref().filter(|_| self.is_node).or(cluster.controller_secret.as_ref())
    }

    fn read(&self, reference: &SecretRef) -> Result<Credentials> {
        let found = (self.read_secret)(reference).and_then(|secrets| secrets.credentials());
        found.and_then(|found| found.ok_or_else(|| error!(Invalid, "it has no userID and userKey"))).map_err(|fault| {
            let kind = if fault.kind() == Kind::Unavailable { fault.kind() } else { Kind::Unauthenticated };
            fault.with_kind(kind).about(format_args!("the config's Secret {reference}"))
        })
    }
}
