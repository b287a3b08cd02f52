//! The strings by which an orchestrator names a volume or a snapshot: this driver's IDs and ceph-csi's handles.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{CephCsiHandle, ClusterId, GroupId, GroupSnapshotId, SnapshotId, VolumeId};
use crate::error::Result;

/// The name of a volume or a snapshot in a request or a reply. It is an ID of this driver or a ceph-csi handle.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Reference<Id> {
    Own(Id),
    CephCsi(CephCsiHandle),
}

pub type VolumeRef = Reference<VolumeId>;
pub type SnapshotRef = Reference<SnapshotId>;

/// An ID in one of this driver's own formats.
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
    /// Returns `None` if the text is neither an ID of this kind nor a ceph-csi handle.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        if let Some(handle) = CephCsiHandle::parse(text)? {
            return Ok(Some(Self::CephCsi(handle)));
        }
        Ok(Id::parse(text)?.map(Self::Own))
    }

    pub fn cluster(&self) -> &ClusterId {
        match self {
            Self::Own(id) => id.cluster(),
            Self::CephCsi(handle) => &handle.cluster,
        }
    }

    /// Returns the name that the orchestrator knows. A volume or snapshot that was adopted from ceph-csi keeps its
    /// handle in replies.
    pub fn as_issued(id: Id, handle: Option<&CephCsiHandle>) -> Self {
        match handle {
            Some(handle) => Self::CephCsi(handle.clone()),
            None => Self::Own(id),
        }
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

impl Serialize for CephCsiHandle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, Id: OwnId> Deserialize<'de> for Reference<Id> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_with(deserializer, Self::parse)
    }
}

impl<'de> Deserialize<'de> for CephCsiHandle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_with(deserializer, Self::parse)
    }
}

fn deserialize_with<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: fn(&str) -> Result<Option<T>>,
) -> Result<T, D::Error> {
    let text = String::deserialize(from)?;
    match parse(&text) {
        Ok(Some(id)) => Ok(id),
        _ => Err(serde::de::Error::custom(format_args!("{text:?} is not a valid ID"))),
    }
}
