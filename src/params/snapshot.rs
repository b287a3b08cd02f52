//! The parameters of VolumeSnapshotClasses and VolumeGroupSnapshotClasses.

use super::{Strings, keys, read, subset};
use crate::error::Result;
use crate::id::{ClusterId, NamePrefix, PoolName};

const DELETION_POLICY: &str = "deletionPolicy";

pub struct SnapshotClass {
    pub cluster: Option<ClusterId>,
    /// The pool for the RBD group of a group snapshot. A snapshot of a single volume is always in the volume's pool.
    pub pool: Option<PoolName>,
    pub prefix: NamePrefix,
    /// The names of the orchestrator's objects for the snapshot, such as the VolumeSnapshot.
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
        // The storage tests of Kubernetes repeat a class's deletion policy among its parameters. `Delete` is harmless.
        // `Retain` is refused, because it asks for a protection that a parameter cannot give.
        let mut known = vec!["clusterID", "pool", prefix_key];
        if strings.get(DELETION_POLICY).is_some_and(|policy| policy == "Delete") {
            known.push(DELETION_POLICY);
        }
        keys::check_other_class(strings, &known)?;

        let cluster = read(strings, "clusterID", ClusterId::new)?;
        let pool = read(strings, "pool", PoolName::new)?;
        let prefix = match read(strings, prefix_key, NamePrefix::new)? {
            Some(prefix) => prefix,
            None => NamePrefix::new(default_prefix)?,
        };
        Ok(Self { cluster, pool, prefix, owner: subset(strings, is_owner_key) })
    }
}

fn is_owner_key(key: &str) -> bool {
    key.starts_with("csi.storage.k8s.io/volume") && (key.ends_with("/name") || key.ends_with("/namespace"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deletion_policy_among_the_parameters_is_refused_unless_it_is_delete() {
        for (policy, is_accepted) in [("Delete", true), ("Retain", false), ("", false)] {
            let strings = Strings::from([(DELETION_POLICY.to_owned(), policy.to_owned())]);
            assert_eq!(SnapshotClass::for_group(&strings).is_ok(), is_accepted, "{policy}");
            assert_eq!(SnapshotClass::for_snapshot(&strings).is_ok(), is_accepted, "{policy}");
        }
    }
}
