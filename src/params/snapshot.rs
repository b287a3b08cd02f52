//! The parameters of VolumeSnapshotClasses and VolumeGroupSnapshotClasses.

use super::{Strings, keys, read, subset};
use crate::error::Result;
use crate::id::{ClusterId, NamePrefix, PoolName};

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
        keys::check_other_class(strings, &["clusterID", "pool", prefix_key])?;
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
