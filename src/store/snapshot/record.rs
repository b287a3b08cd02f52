//! A snapshot's record: the metadata key `rbd-csi/snapshot/<key>` of its volume's image.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::purpose::SnapshotPurpose;
use crate::ceph::{Image, MetadataChanges, RbdSnapshot, SnapshotKind};
use crate::error::Result;
use crate::fail_point;
use crate::id::{GroupSnapshotId, Handle, SnapshotId, SnapshotKey, VolumeId};
use crate::kms::Encryption;
use crate::params::Strings;
use crate::progress::step;
use crate::store::stored_value::{Container, StoredValue};
use crate::store::volume::image::VolumeImage;
use crate::store::volume::record::{Contents, VERSION, decode, encode};

const KEY_PREFIX: &str = "rbd-csi/snapshot/";

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    /// Nobody has been given the ID, so whatever exists of it may be removed.
    Pending,
    Live,
}

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotRecord {
    version: u64,
    /// It contains the volume's ID, by which an inherited record is told from the image's own.
    pub id: SnapshotId,
    /// What the orchestrator knows an adopted snapshot as, and its volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handle: Option<Handle>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Handle>,
    pub request_name: String,
    pub state: Phase,
    /// The name of the RBD snapshot. A group's member has none until it is live.
    pub name: String,
    /// The volume's, just after the snapshot was taken. A restored volume starts from it.
    pub contents: Contents,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupSnapshotId>,
    #[serde(default, skip_serializing_if = "Strings::is_empty")]
    pub owner: Strings,
    /// The keys that go with its LUKS header.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    #[serde(default, rename = "undo", skip_serializing_if = "SnapshotPurpose::is_default")]
    pub purpose: SnapshotPurpose,
    /// When it was taken, in nanoseconds since 1970, if its RBD snapshot is a later copy. Such a copy is in no RBD group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    taken_at: Option<u64>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
    /// What the key held when it was read, for compare-and-set.
    #[serde(skip)]
    stored_as: StoredValue,
}

impl SnapshotRecord {
    pub fn pending(id: SnapshotId, request_name: &str, name: String, owner: Strings) -> Self {
        Self {
            version: VERSION,
            id,
            handle: None,
            source: None,
            request_name: request_name.to_owned(),
            state: Phase::Pending,
            name,
            contents: Contents::Used,
            group: None,
            owner,
            encryption: None,
            purpose: SnapshotPurpose::Requested,
            taken_at: None,
            unknown: Map::new(),
            stored_as: StoredValue::default(),
        }
    }

    pub fn adopted(id: SnapshotId, request_name: &str, name: String, handle: &Handle, source: Option<Handle>) -> Self {
        Self {
            state: Phase::Live,
            contents: Contents::Unknown,
            handle: Some(handle.clone()),
            source,
            ..Self::pending(id, request_name, name, Strings::new())
        }
    }

    /// For a write together with the image's own record.
    pub fn as_change(&self) -> Result<MetadataChanges> {
        Ok([(self.metadata_key(), Some(encode(self)?))].into())
    }

    /// An adopted snapshot is an image of its own, whose record has the keys.
    pub fn encryption_on(&self, holder: &VolumeImage) -> Option<Encryption> {
        let of_holder = holder.encryption();
        let own = self.encryption.as_ref().or(of_holder)?.clone();
        Some(Encryption { kms: own.kms.clone().or_else(|| of_holder?.kms.clone()), ..own })
    }

    pub fn describes(&self, snapshot: &RbdSnapshot) -> bool {
        snapshot.name == self.name
            && snapshot.kind
                == if self.group.is_some() && self.taken_at.is_none() {
                    SnapshotKind::Group
                } else {
                    SnapshotKind::User
                }
    }

    /// `opened` has `snapshot`, which this describes.
    pub fn time(&self, opened: &Image, snapshot: &RbdSnapshot) -> Result<SystemTime> {
        match self.taken_at {
            Some(nanoseconds) => Ok(SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds)),
            None => Ok(opened.snapshot_time(snapshot)?),
        }
    }

    /// For a copy of the snapshot on another image.
    pub fn copied(self, time: SystemTime) -> Self {
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { taken_at: Some(since.as_nanos().try_into().unwrap_or(u64::MAX)), ..self }
    }

    fn metadata_key(&self) -> String {
        format!("{KEY_PREFIX}{}", self.id.key)
    }

    pub fn save(&mut self, holder: &VolumeImage) -> Result<()> {
        fail_point::named("snapshot.write_record");
        step(format_args!("writing a snapshot record of {holder}"));
        let key = self.metadata_key();
        let bytes = encode(self)?;
        self.stored_as.replace(Container::Image(holder), &key, Some(bytes))
    }

    pub fn erase(&self, holder: &VolumeImage) -> Result<()> {
        self.stored_as.clone().replace(Container::Image(holder), &self.metadata_key(), None)
    }
}

/// The records whose keys start with `stem`.
pub fn snapshot_records(image: &VolumeImage, stem: &str) -> Result<Vec<SnapshotRecord>> {
    let values = image.pool.metadata_under(&image.image_id, &format!("{KEY_PREFIX}{stem}"))?;
    values.into_values().filter_map(|bytes| decode_snapshot_record(image, bytes).transpose()).collect()
}

pub fn find_snapshot_record(image: &VolumeImage, key: &SnapshotKey) -> Result<Option<SnapshotRecord>> {
    decode_snapshot_record(image, image.metadata(&format!("{KEY_PREFIX}{key}"))?)
}

fn decode_snapshot_record(image: &VolumeImage, bytes: Vec<u8>) -> Result<Option<SnapshotRecord>> {
    let record: Option<SnapshotRecord> = decode(&bytes, format_args!("a snapshot record of {image}"))?;
    let is_own = |record: &SnapshotRecord| image.record.as_ref().is_some_and(|volume| volume.id == record.id.volume);
    Ok(record.filter(is_own).map(|record| SnapshotRecord { stored_as: bytes.into(), ..record }))
}

/// The records that came with a copy of the volume `source`, as they would be for the volume `id`.
pub fn inherited_snapshot_records(
    image: &VolumeImage,
    source: &VolumeId,
    id: &VolumeId,
) -> Result<Vec<SnapshotRecord>> {
    let mut records = Vec::new();
    for bytes in image.pool.metadata_under(&image.image_id, KEY_PREFIX)?.into_values() {
        let record: Option<SnapshotRecord> = decode(&bytes, format_args!("a snapshot record of {image}"))?;
        records.extend(record.filter(|record| record.id.volume == *source && record.state == Phase::Live));
    }
    let renamed = |record: SnapshotRecord| SnapshotRecord {
        id: SnapshotId { volume: id.clone(), key: record.id.key.clone() },
        handle: None,
        source: None,
        group: None,
        ..record
    };
    Ok(records.into_iter().map(|record| if source == id { record } else { renamed(record) }).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_golden_record_never_changes() {
        let golden = include_str!("../../../tests/golden/snapshot-record.json").trim();
        let found: SnapshotRecord = decode(golden.as_bytes(), "it").unwrap().unwrap();
        let mut made =
            SnapshotRecord::pending(found.id.clone(), "snap-1", format!("csi-snap-{}", found.id.key), Strings::new());
        made.state = Phase::Live;
        assert_eq!(made, found);
        assert_eq!(encode(&made).unwrap(), golden.as_bytes());
        assert!(include_str!("../../../docs/formats.md").contains(golden));
    }
}
