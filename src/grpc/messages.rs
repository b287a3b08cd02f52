//! Whole messages of the controller's services, to typed values and back.

use super::csi;
use super::csi::validate_volume_capabilities_response::Confirmed;
use super::csi::volume_content_source::{SnapshotSource, Type as SourceType, VolumeSource};
use super::request::{self, existing, required, signed};
use crate::error::{Result, ensure};
use crate::health::{Impact, Trouble};
use crate::id::{SnapshotRef, VolumeRef};
use crate::operations::{CreateRequest, Expectation, GroupSnapshot, Volume};
use crate::params::{Capability, Class, Context, Limits, Requirement, Strings};
use crate::store::{ContentSource, Snapshot};

pub fn create_request(wire: csi::CreateVolumeRequest) -> Result<CreateRequest> {
    request::check_name(&wire.name)?;
    ensure!(!wire.volume_capabilities.is_empty(), Invalid, "volume_capabilities is required");
    let (class, wanted) = (Class::parse(&wire.parameters)?, wire.accessibility_requirements.unwrap_or_default());
    let locations = |topologies: Vec<csi::Topology>| topologies.into_iter().map(|topology| topology.segments).collect();
    Ok(CreateRequest {
        range: request::capacity_range(wire.capacity_range)?,
        capabilities: wire.volume_capabilities.iter().map(request::capability).collect::<Result<_>>()?,
        limits: class.limits.overridden_by(&Limits::parse(&wire.mutable_parameters)?)?,
        source: wire.volume_content_source.map(content_source).transpose()?,
        topology: Requirement { preferred: locations(wanted.preferred), requisite: locations(wanted.requisite) },
        class,
        name: wire.name,
        secrets: wire.secrets.into(),
    })
}

fn content_source(wire: csi::VolumeContentSource) -> Result<ContentSource> {
    match required("a snapshot or a volume in volume_content_source", wire.r#type)? {
        SourceType::Snapshot(source) => {
            existing("snapshot_id", &source.snapshot_id, SnapshotRef::parse).map(ContentSource::Snapshot)
        }
        SourceType::Volume(source) => {
            existing("volume_id", &source.volume_id, VolumeRef::parse).map(ContentSource::Volume)
        }
    }
}

/// Fails if no volume could be used as asked.
pub fn expectation(handle: &str, asked: &Confirmed) -> Result<Expectation> {
    let capabilities: Vec<_> = asked.volume_capabilities.iter().map(request::capability).collect::<Result<_>>()?;
    capabilities.iter().try_for_each(Capability::check_supported)?;
    let class = (!asked.parameters.is_empty()).then(|| Class::parse(&asked.parameters)).transpose()?;
    let (context, limits) =
        (Context::parse(handle, asked.volume_context.clone())?, Limits::parse(&asked.mutable_parameters)?);
    Ok(Expectation { capabilities, context, class, limits })
}

fn topology(segments: Strings) -> Option<csi::Topology> {
    (!segments.is_empty()).then_some(csi::Topology { segments })
}

pub fn condition(trouble: Option<Trouble>) -> csi::VolumeCondition {
    csi::VolumeCondition {
        abnormal: trouble.is_some(),
        message: trouble.map_or_else(|| "the volume is healthy".to_owned(), |trouble| trouble.message),
    }
}

pub fn health(volume_id: String, trouble: Option<Trouble>) -> csi::VolumeHealth {
    let entry = |Trouble { impact, reason, message }| {
        let status = match impact {
            Impact::Degraded => csi::VolumeHealthErrorType::Degraded,
            Impact::Inaccessible => csi::VolumeHealthErrorType::Inaccessible,
            Impact::DataLoss => csi::VolumeHealthErrorType::DataLoss,
        };
        csi::volume_health::VolumeHealthEntry { status: status.into(), reason: reason.to_owned(), message }
    };
    csi::VolumeHealth { volume_id, health_statuses: trouble.into_iter().map(entry).collect() }
}

impl From<Volume> for csi::Volume {
    fn from(volume: Volume) -> Self {
        let source = volume.source.map(|source| match source {
            ContentSource::Snapshot(id) => SourceType::Snapshot(SnapshotSource { snapshot_id: id.to_string() }),
            ContentSource::Volume(id) => SourceType::Volume(VolumeSource { volume_id: id.to_string() }),
        });
        Self {
            capacity_bytes: signed(volume.size),
            volume_id: volume.id.to_string(),
            volume_context: volume.context,
            content_source: source.map(|source| csi::VolumeContentSource { r#type: Some(source) }),
            accessible_topology: topology(volume.topology).into_iter().collect(),
        }
    }
}

impl From<Snapshot> for csi::Snapshot {
    fn from(snapshot: Snapshot) -> Self {
        Self {
            size_bytes: signed(snapshot.size),
            snapshot_id: snapshot.id.to_string(),
            source_volume_id: snapshot.source.to_string(),
            creation_time: Some(snapshot.time.into()),
            ready_to_use: true,
            // A member can be deleted by itself, which the snapshotter would never ask for if it knew of a group.
            group_snapshot_id: String::new(),
        }
    }
}

impl From<GroupSnapshot> for csi::VolumeGroupSnapshot {
    fn from(group: GroupSnapshot) -> Self {
        let member = |member: Snapshot| csi::Snapshot { group_snapshot_id: group.id.to_string(), ..member.into() };
        Self {
            group_snapshot_id: group.id.to_string(),
            creation_time: group.members.iter().map(|member| member.time).min().map(Into::into),
            snapshots: group.members.into_iter().map(member).collect(),
            ready_to_use: true,
        }
    }
}
