//! The parameters of VolumeSnapshotClasses and VolumeGroupSnapshotClasses.

use super::{Strings, keys, read, subset};
use crate::error::Result;
use crate::id::{ClusterId, NamePrefix, PoolName};

const DELETION_POLICY: &str = "deletionPolicy";

pub struct SnapshotClass {
    pub cluster: Option<ClusterId>,
    /// Where a group is kept. A snapshot is always with its volume.
    pub pool: Option<PoolName>,
    pub prefix: NamePrefix,
    /// The names of the orchestrator's objects.
    pub owner: Strings,
}

impl SnapshotClass {
    pub fn for_snapshot(strings: &Strings) -> Result<Self> {
        Self::parse(strings, "snapshotNamePrefix", "csi-snap-")
    }

    pub fn for_group(strings: &Strings) -> Result<Self> {
        Self::parse(strings, "volumeGroupNamePrefix", "csi-vol-group-")
    }

    fn parse(strings: &Strings, prefix_key: &str, default_prefix: &str) -> Result<Self> {
        // Kubernetes' storage tests repeat a class's policy here. Only `Retain` asks for a protection that would be missed.
        let harmless = strings.get(DELETION_POLICY).filter(|policy| *policy == "Delete").map(|_| DELETION_POLICY);
        let known = Vec::from_iter(["clusterID", "pool", prefix_key].into_iter().chain(harmless));
        keys::check_other_class(strings, &known)?;
        let is_owner = |key: &str| {
            key.starts_with("csi.storage.k8s.io/volume") && (key.ends_with("/name") || key.ends_with("/namespace"))
        };
        Ok(Self {
            cluster: read(strings, "clusterID", ClusterId::new)?,
            pool: read(strings, "pool", PoolName::new)?,
            prefix: read(strings, prefix_key, NamePrefix::new)?.map_or_else(|| NamePrefix::new(default_prefix), Ok)?,
            owner: subset(strings, is_owner),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_among_the_parameters_is_refused_unless_it_keeps_nothing() {
        for (policy, is_accepted) in [("Delete", true), ("Retain", false), ("", false)] {
            let strings = Strings::from([(DELETION_POLICY.to_owned(), policy.to_owned())]);
            assert_eq!(SnapshotClass::for_group(&strings).is_ok(), is_accepted, "{policy}");
            assert_eq!(SnapshotClass::for_snapshot(&strings).is_ok(), is_accepted, "{policy}");
        }
    }
}
