//! Where this node is, by its labels: for CSI's topology, and for reading from nearby OSDs.

use std::sync::OnceLock;

use crate::config::ClusterConfig;
use crate::error::{Result, ensure, error};
use crate::kubernetes;
use crate::params::{Strings, label_name};

pub struct Location {
    pub node: String,
    /// Given on the command line, or else read from Kubernetes when they are first needed.
    labels: OnceLock<Strings>,
    /// For clusters whose config entry does not say.
    read_affinity: bool,
    crush_labels: Vec<String>,
}

impl Location {
    pub fn new(node: String, fixed_labels: Strings, read_affinity: bool, crush_labels: Vec<String>) -> Self {
        let labels = if fixed_labels.is_empty() { OnceLock::new() } else { OnceLock::from(fixed_labels) };
        Self { node, labels, read_affinity, crush_labels }
    }

    fn labels(&self) -> Result<&Strings> {
        match self.labels.get() {
            Some(labels) => Ok(labels),
            None => kubernetes::node_labels(&self.node).map(|labels| self.labels.get_or_init(|| labels)),
        }
    }

    /// With no `domain_labels`, every label from the command line is one.
    pub fn topology(&self, driver: &str, domain_labels: &[String]) -> Result<Strings> {
        let fixed: Vec<String> = self.labels.get().into_iter().flat_map(Strings::keys).cloned().collect();
        let mut topology = Strings::new();
        for label in if domain_labels.is_empty() { &fixed } else { domain_labels } {
            let value = self.labels()?.get(label);
            let value = value.ok_or_else(|| {
                error!(Precondition, "node {} has no label {label}, which --domainlabels names", self.node)
            })?;
            let earlier = topology.insert(format!("topology.{driver}/{}", label_name(label)), value.clone());
            ensure!(earlier.is_none(), Invalid, "two topology labels end in {:?}; keep one", label_name(label));
        }
        Ok(topology)
    }

    /// CRUSH bucket types and names. Empty if reads are to go to the primary OSD.
    pub fn crush_location(&self, cluster: &ClusterConfig) -> Result<Vec<(String, String)>> {
        if !cluster.read_affinity.unwrap_or(self.read_affinity) {
            return Ok(Vec::new());
        }
        let wanted = if cluster.crush_labels.is_empty() { &self.crush_labels } else { &cluster.crush_labels };
        let labels = self.labels()?;
        let bucket = |label: &String| {
            let kind = match label_name(label) {
                "hostname" => "host",
                other => other,
            };
            // As Rook names its buckets.
            labels.get(label).filter(|value| !value.is_empty()).map(|value| (kind.to_owned(), value.replace('.', "-")))
        };
        let location: Vec<_> = wanted.iter().filter_map(bucket).collect();
        ensure!(
            !location.is_empty(),
            Precondition,
            "node {} has none of the CRUSH location labels {wanted:?}",
            self.node
        );
        Ok(location)
    }
}
