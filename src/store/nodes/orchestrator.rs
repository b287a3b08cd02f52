//! Identifies the Kubernetes or Nomad cluster that has published a volume.
//!
//! Several clusters can share one Ceph cluster, and their nodes can have equal names.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::params::Strings;

const UID_KEY: &str = "clusterUID";
const NAME_KEY: &str = "clusterName";

/// The identity of a Kubernetes or Nomad cluster. The default value stands for an unknown cluster.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Orchestrator {
    /// The UID of the namespace `kube-system`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// The value of `--clustername`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Orchestrator {
    pub fn is_unknown(&self) -> bool {
        self.uid.is_none() && self.name.is_none()
    }

    pub fn is_provably(&self, other: &Self) -> bool {
        self.compare(other) == Some(true)
    }

    pub fn is_provably_not(&self, other: &Self) -> bool {
        self.compare(other) == Some(false)
    }

    /// Returns whether both values are the same cluster, or `None` if that cannot be told. The UID decides if both
    /// sides have a UID, because an administrator can change or copy a name.
    fn compare(&self, other: &Self) -> Option<bool> {
        if let (Some(own), Some(theirs)) = (&self.uid, &other.uid) {
            return Some(own == theirs);
        }
        if let (Some(own), Some(theirs)) = (&self.name, &other.name) {
            return Some(own == theirs);
        }
        None
    }

    pub fn add_to_publish_context(&self, context: &mut Strings) {
        for (key, value) in [(UID_KEY, &self.uid), (NAME_KEY, &self.name)] {
            if let Some(value) = value {
                context.insert(key.to_owned(), value.clone());
            }
        }
    }

    pub fn from_publish_context(context: &Strings) -> Self {
        Self { uid: context.get(UID_KEY).cloned(), name: context.get(NAME_KEY).cloned() }
    }
}

impl fmt::Display for Orchestrator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.name, &self.uid) {
            (Some(name), _) => write!(f, "the cluster {name:?}"),
            (None, Some(uid)) => write!(f, "the cluster whose namespace kube-system has the UID {uid}"),
            (None, None) => f.write_str("an unknown cluster"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clusters_are_compared_by_uid_and_then_by_name() {
        let cluster = |uid: Option<&str>, name: Option<&str>| Orchestrator {
            uid: uid.map(str::to_owned),
            name: name.map(str::to_owned),
        };
        for (one, other, expected) in [
            (cluster(Some("1"), Some("a")), cluster(Some("1"), Some("renamed")), Some(true)),
            (cluster(Some("1"), Some("a")), cluster(Some("2"), Some("a")), Some(false)),
            (cluster(Some("1"), Some("a")), cluster(None, Some("a")), Some(true)),
            (cluster(None, Some("a")), cluster(None, Some("b")), Some(false)),
            (cluster(Some("1"), None), cluster(None, Some("a")), None),
            (cluster(None, None), cluster(None, None), None),
        ] {
            assert_eq!((one.compare(&other), other.compare(&one)), (expected, expected), "{one:?} {other:?}");
        }
    }
}
