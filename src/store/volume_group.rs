//! A volume group's record: one key of the object `rbd_csi_groups`.
//!
//! RBD's own groups will not do. They are not mirrored, and keep their images out of group snapshots.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::volume::record::{VERSION, decode, encode};
use crate::ceph::Pool;
use crate::error::Result;
use crate::id::{GroupId, ImageName, VolumeRef};
use crate::params::ReplicationClass;
use crate::store::stored_value::{Container, StoredValue};

const OBJECT: &str = "rbd_csi_groups";

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Primary,
    Secondary,
}

/// What was last asked for on this site. It is what a new member gets, and the state of an empty group.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Protection {
    pub replication_id: String,
    pub role: Role,
    pub class: ReplicationClass,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Protection {
    /// Keeps the fields of later releases that `earlier` has.
    pub fn new(replication_id: String, role: Role, class: ReplicationClass, earlier: Option<Self>) -> Self {
        match earlier {
            Some(earlier) => Self { replication_id, role, class: class.replacing(earlier.class), ..earlier },
            None => Self { replication_id, role, class, unknown: Map::new() },
        }
    }
}

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupRecord {
    version: u64,
    pub id: GroupId,
    pub instance: String,
    /// A volume is listed before its record names the group, and until after that has ended.
    pub members: Vec<VolumeRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protection: Option<Protection>,
    /// Those that were taken out while they were secondaries, whose records still name the group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leavers: Vec<VolumeRef>,
    /// Its replication was ended here while it was the secondary, so it may live on at another site.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub elsewhere: bool,
    /// It has been deleted, and is remembered only so that it can come back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dormant: bool,
    /// It must fail over as of one instant, which Ceph gives only to a single volume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub one_instant: bool,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

pub struct VolumeGroupEntry {
    pub pool: Pool,
    pub record: GroupRecord,
    /// The value is unset until the group is saved.
    stored_as: StoredValue,
}

impl VolumeGroupEntry {
    pub fn new(pool: &Pool, id: GroupId, instance: &str, members: Vec<VolumeRef>) -> Self {
        let record = GroupRecord {
            version: VERSION,
            id,
            instance: instance.to_owned(),
            one_instant: members.len() < 2,
            members,
            protection: None,
            leavers: Vec::new(),
            elsewhere: false,
            dormant: false,
            unknown: Map::new(),
        };
        Self { pool: pool.clone(), record, stored_as: StoredValue::default() }
    }

    pub fn read(pool: &Pool, name: &ImageName) -> Result<Option<Self>> {
        Self::decode(pool, name.as_str(), StoredValue::read(Container::Object(pool, OBJECT), name.as_str())?)
    }

    /// None in a pool that this user cannot keep groups in.
    pub fn all(pool: &Pool) -> Result<Vec<Self>> {
        let notes = match pool.read_notes(OBJECT, "") {
            Err(cause) if matches!(cause.errno, Errno::PERM | Errno::ACCESS | Errno::OPNOTSUPP) => None,
            notes => notes?,
        };
        notes
            .into_iter()
            .flatten()
            .filter_map(|(name, text)| Self::decode(pool, &name, text.into_bytes().into()).transpose())
            .collect()
    }

    fn decode(pool: &Pool, name: &str, stored_as: StoredValue) -> Result<Option<Self>> {
        let record = stored_as.decode(format_args!("the record of group {pool}/{name}"))?;
        Ok(record.map(|record| Self { pool: pool.clone(), record, stored_as }))
    }

    pub fn save(&mut self) -> Result<()> {
        let bytes = encode(&self.record)?;
        if bytes == self.stored_as.bytes() {
            return Ok(());
        }
        self.stored_as.replace(Container::Object(&self.pool, OBJECT), self.record.id.name.as_str(), Some(bytes))
    }

    pub fn exists(&self) -> bool {
        self.stored_as.is_set() && !self.record.dormant
    }

    pub fn remove(&mut self) -> Result<()> {
        if self.record.elsewhere || !self.record.leavers.is_empty() {
            (self.record.dormant, self.record.members, self.record.protection) = (true, Vec::new(), None);
            return self.save();
        }
        if !self.stored_as.is_set() {
            return Ok(());
        }
        self.stored_as.replace(Container::Object(&self.pool, OBJECT), self.record.id.name.as_str(), None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_record_reads_and_is_written_the_same() {
        let line = include_str!("../../docs/formats.md").lines().find(|line| line.contains("\"protection\"")).unwrap();
        let record: GroupRecord = decode(line.as_bytes(), "it").unwrap().unwrap();
        assert_eq!(encode(&record).unwrap(), line.as_bytes());
    }
}
