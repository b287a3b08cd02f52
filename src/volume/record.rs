//! The image record: one RBD metadata key that says which volume an image is.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::capability::Access;
use super::parameters::{Limits, Strings};
use crate::crypt::Encryption;
use crate::error::{Result, ensure, error};
use crate::id::{GroupId, ImageName, VolumeId};
use crate::legacy::{Handle, SnapshotRef, VolumeRef};

pub const RECORD_KEY: &str = "rbd-csi/volume";
pub const VERSION: u64 = 1;

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Live,
    /// Goes back to live if the image turns out to be in use.
    Deleted,
    /// Not yet a volume: its data is being copied from a snapshot.
    Copying,
    /// No volume, unless it is undeleted: its creation was cut short, or it is kept only for its snapshots.
    Discarded,
}

/// Once used, always used.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Contents {
    Blank,
    /// The first mkfs has begun, and no workload has seen the volume.
    Formatting,
    Used,
    /// The image was adopted, and only its data can tell.
    Unknown,
}

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum ContentSource {
    Snapshot(SnapshotRef),
    Volume(VolumeRef),
}

/// Who has the say over a volume's mirroring.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Protector {
    /// Empty if the caller gave none.
    ReplicationId(String),
    Group(GroupId),
}

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub version: u64,
    /// Clones and copies inherit the record, and this tells that it is not theirs.
    pub image: String,
    pub id: VolumeId,
    /// What the orchestrator knows an adopted volume as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handle: Option<Handle>,
    pub request_name: String,
    pub instance: String,
    pub state: State,
    pub contents: Contents,
    pub parameters: Strings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<ContentSource>,
    /// While copying, the offset up to which the data is there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copied: Option<u64>,
    #[serde(default, skip_serializing_if = "Strings::is_empty")]
    pub topology: Strings,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    /// How the volume was asked for, so that its claim can be made again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    /// In seconds since 1970. Until then, a deleted volume can be undeleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retained_until: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protector: Option<Protector>,
    /// Fields of later releases, which a rewrite must keep.
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

impl Record {
    pub fn new(image: &ImageName, id: VolumeId, request_name: &str, instance: &str, parameters: Strings) -> Self {
        Self {
            version: VERSION,
            image: image.to_string(),
            id,
            handle: None,
            request_name: request_name.to_owned(),
            instance: instance.to_owned(),
            state: State::Live,
            contents: Contents::Blank,
            parameters,
            source: None,
            copied: None,
            topology: Strings::new(),
            limits: Limits::default(),
            access: None,
            retained_until: None,
            encryption: None,
            protector: None,
            unknown: Map::new(),
        }
    }

    /// What is left of a deleted volume's retention.
    pub fn retention_left(&self) -> Duration {
        Duration::from_secs(self.retained_until.unwrap_or(0).saturating_sub(unix_time()))
    }

    pub fn reference(&self) -> VolumeRef {
        VolumeRef::as_issued(self.id.clone(), self.handle.as_ref())
    }

    /// `None` if there is no record, or it is another image's. One that cannot be read is an
    /// error, since an image without a record may be rebuilt.
    pub fn decode(bytes: &[u8], image: &ImageName) -> Result<Option<Self>> {
        let record: Option<Self> = decode(bytes, format_args!("the record {RECORD_KEY} of image {image}"))?;
        // A tombstone gets its name first, and then a record that says so.
        let is_own = |record: &Self| {
            record.image == image.as_str()
                || (record.state == State::Discarded
                    && image.original().as_str() == record.image
                    && image.original().tombstone(record.id.token.generation) == *image)
        };
        Ok(record.filter(is_own))
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Any kind of record. `None` if there are no bytes.
pub fn decode<T: DeserializeOwned>(bytes: &[u8], what: impl Display) -> Result<Option<T>> {
    if bytes.is_empty() {
        return Ok(None);
    }
    let damaged = |cause| error!(Precondition, "{what} is damaged: {cause}");
    let value: Value = serde_json::from_slice(bytes).map_err(damaged)?;
    let version = &value["version"];
    ensure!(
        version.as_u64().is_none_or(|version| version <= VERSION),
        Precondition,
        "{what} has version {version}; upgrade the driver"
    );
    T::deserialize(value).map(Some).map_err(damaged)
}

pub fn encode(record: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(record).map_err(|cause| error!(Internal, "cannot encode a record: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::strings;

    const GOLDEN: &str = include_str!("../../tests/golden/volume-record.json").trim_ascii_end();

    fn image() -> ImageName {
        ImageName::new("csi-vol-79551f9bd6f6423287af2197bc2df72c").unwrap()
    }

    #[test]
    fn the_golden_record_never_changes() {
        let id = format!("v1:rook-ceph:AAAAAnJVE-OwobLD7Nv6:{}", image()).try_into().unwrap();
        let record = Record::new(&image(), id, "pvc-1", "default", strings(&[("imageFeatures", "layering")]));
        assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), GOLDEN);
        assert_eq!(Record::decode(GOLDEN.as_bytes(), &image()), Ok(Some(record)));
        assert!(include_str!("../../docs/formats.md").contains(GOLDEN));
    }

    #[test]
    fn an_inherited_record_counts_as_none() {
        assert_eq!(Record::decode(GOLDEN.as_bytes(), &ImageName::new("clone").unwrap()), Ok(None));
    }

    #[test]
    fn a_rewrite_keeps_fields_of_later_releases() {
        let extended = GOLDEN.replace("}}", r#"},"later":[1]}"#);
        assert_eq!(
            encode(&Record::decode(extended.as_bytes(), &image()).unwrap().unwrap()).unwrap(),
            extended.as_bytes()
        );
    }

    #[test]
    fn an_unreadable_record_is_an_error() {
        for (text, cause) in [
            (&GOLDEN[..40], "damaged"),
            ("[]", "damaged"),
            (&GOLDEN.replace("blank", "empty"), "damaged"),
            (r#"{"version":2}"#, "upgrade"),
        ] {
            assert!(Record::decode(text.as_bytes(), &image()).unwrap_err().message.contains(cause), "{text}");
        }
    }
}
