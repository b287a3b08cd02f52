//! What an orchestrator calls a volume or a snapshot: an ID of ours, or a handle of ceph-csi's.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{ClusterId, GroupId, GroupSnapshotId, Handle, SnapshotId, VolumeId};
use crate::error::Result;

/// What the orchestrator calls a volume or a snapshot.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Reference<Id> {
    Own(Id),
    CephCsi(Handle),
}

pub type VolumeRef = Reference<VolumeId>;
pub type SnapshotRef = Reference<SnapshotId>;

pub trait OwnId: Sized {
    fn parse(text: &str) -> Result<Option<Self>>;
    fn cluster(&self) -> &ClusterId;
}

macro_rules! own_ids {
    ($($id:ty => $($field:ident).+),*) => {$(
        impl OwnId for $id {
            fn parse(text: &str) -> Result<Option<Self>> {
                Self::parse(text)
            }

            fn cluster(&self) -> &ClusterId {
                &self.$($field).+
            }
        }
    )*};
}
own_ids!(VolumeId => cluster, SnapshotId => volume.cluster, GroupSnapshotId => cluster, GroupId => cluster);

impl<Id: OwnId> Reference<Id> {
    /// `None` for a string that names nothing of any driver that this one replaces.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        Ok(match Handle::parse(text)? {
            Some(handle) => Some(Self::CephCsi(handle)),
            None => Id::parse(text)?.map(Self::Own),
        })
    }

    pub fn cluster(&self) -> &ClusterId {
        match self {
            Self::Own(id) => id.cluster(),
            Self::CephCsi(handle) => &handle.cluster,
        }
    }

    /// Replies repeat the handle of what was adopted.
    pub fn as_issued(id: Id, handle: Option<&Handle>) -> Self {
        handle.cloned().map_or(Self::Own(id), Self::CephCsi)
    }
}

impl<Id: fmt::Display> fmt::Display for Reference<Id> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(id) => id.fmt(f),
            Self::CephCsi(handle) => handle.fmt(f),
        }
    }
}

impl<Id: fmt::Display> Serialize for Reference<Id> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, Id: OwnId> Deserialize<'de> for Reference<Id> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_with(deserializer, Self::parse)
    }
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_with(deserializer, Self::parse)
    }
}

fn deserialize_with<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: fn(&str) -> Result<Option<T>>,
) -> Result<T, D::Error> {
    let text = String::deserialize(from)?;
    parse(&text).ok().flatten().ok_or_else(|| serde::de::Error::custom(format_args!("{text:?} is not a valid ID")))
}
