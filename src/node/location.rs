//! Where this node is, by its labels: for CSI's topology, and for reading from nearby OSDs.

use parking_lot::Mutex;

use crate::config::ClusterConfig;
use crate::error::{Result, ensure, error};
use crate::kubernetes;
use crate::params::{Strings, label_name};

pub struct Location {
    pub node: String,
    /// From the command line. If there are any, Kubernetes is never asked.
    fixed_labels: Strings,
    /// The last answer of Kubernetes.
    cached_labels: Mutex<Option<Strings>>,
    /// For clusters whose config entry does not say.
    read_affinity: bool,
    crush_labels: Vec<String>,
}

impl Location {
    pub fn new(node: String, fixed_labels: Strings, read_affinity: bool, crush_labels: Vec<String>) -> Self {
        Self { node, fixed_labels, cached_labels: Mutex::default(), read_affinity, crush_labels }
    }

    /// Whether the labels come from the API server, which may be down at any time.
    pub fn asks_kubernetes(&self) -> bool {
        self.fixed_labels.is_empty() && kubernetes::is_in_pod()
    }

    fn current_labels(&self) -> Result<Strings> {
        if !self.fixed_labels.is_empty() {
            return Ok(self.fixed_labels.clone());
        }
        let labels = kubernetes::node_labels(&self.node)?;
        *self.cached_labels.lock() = Some(labels.clone());
        Ok(labels)
    }

    fn labels(&self) -> Result<Strings> {
        let cached = self.cached_labels.lock().clone();
        match cached {
            Some(labels) => Ok(labels),
            None => self.current_labels(),
        }
    }

    /// With no `domain_labels`, every label from the command line is a domain. Each call reads the labels anew, so that
    /// a retry finds a label that has been added meanwhile.
    pub fn topology(&self, driver: &str, domain_labels: &[String]) -> Result<Strings> {
        let (labels, domains): (_, Vec<&String>) = if domain_labels.is_empty() {
            (self.fixed_labels.clone(), self.fixed_labels.keys().collect())
        } else {
            (self.current_labels()?, domain_labels.iter().collect())
        };
        let mut topology = Strings::new();
        for label in domains {
            let value = labels.get(label).ok_or_else(|| {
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
