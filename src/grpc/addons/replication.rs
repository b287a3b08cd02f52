//! The replication service.

use super::wire::replication::controller_server::Controller;
use super::wire::replication::get_volume_replication_info_response::Status;
use super::wire::replication::replication_destination::{
    self as destination, VolumeDestination, VolumeGroupDestination,
};
use super::wire::replication::{self as wire, ReplicationSource, replication_source};
use crate::error::{Error, Kind, Result, bail};
use crate::grpc::calls::{Job, Reply};
use crate::grpc::controller::Service;
use crate::grpc::request::{existing, existing_volume, signed};
use crate::replication::{Health, Promotion, Request, Subject, SyncInfo, parse_group_id};
use crate::volume::{ReplicationClass, Strings, Volumes};

/// What the requests have in common.
#[derive(Default)]
struct Fields {
    volume_id: String,
    replication_source: Option<ReplicationSource>,
    replication_id: String,
    parameters: Strings,
    secrets: Strings,
    force: bool,
}

/// Takes the fields that every request has, and the ones that are named.
macro_rules! fields {
    ($wire:ident $(, $field:ident)*) => {{
        let mut fields = Fields { replication_source: $wire.replication_source, secrets: $wire.secrets, ..Fields::default() };
        $(fields.$field = $wire.$field;)*
        fields
    }};
}

impl Service {
    /// In a lane of its own, since forced promotions may all wait for one rbd-mirror.
    fn replication_job<T>(
        &self,
        fields: Fields,
        work: impl FnOnce(&Volumes, &Request) -> Result<T> + Send + 'static,
    ) -> Result<Job<T>> {
        let (subject, text) = match fields.replication_source.and_then(|source| source.r#type) {
            Some(replication_source::Type::Volumegroup(group)) => (
                Subject::Group(existing("volume_group_id", &group.volume_group_id, parse_group_id)?),
                group.volume_group_id,
            ),
            Some(replication_source::Type::Volume(volume)) => {
                (Subject::Volume(existing_volume(&volume.volume_id)?), volume.volume_id)
            }
            None => (Subject::Volume(existing_volume(&fields.volume_id)?), fields.volume_id),
        };
        let (lane, class) =
            (format!("replication {}", subject.cluster()), ReplicationClass::parse(&fields.parameters)?);
        let request = Request {
            subject,
            replication_id: fields.replication_id,
            class,
            force: fields.force,
            secrets: fields.secrets.into(),
        };
        Ok(Job { lane, ..self.job(text, None, move |volumes| work(volumes, &request)) })
    }
}

/// The caller answers FAILED_PRECONDITION with a forced promotion.
fn never_inviting_force(error: Error) -> Error {
    if error.kind == Kind::Precondition { error.with_kind(Kind::Invalid) } else { error }
}

impl From<SyncInfo> for wire::GetVolumeReplicationInfoResponse {
    fn from(info: SyncInfo) -> Self {
        let status = match info.health {
            Health::Healthy => Status::Healthy,
            Health::Unknown => Status::Unknown,
            Health::Degraded => Status::Degraded,
            Health::Error => Status::Error,
        };
        Self {
            last_sync_time: info.time.map(Into::into),
            last_sync_duration: info.duration.try_into().ok(),
            last_sync_bytes: signed(info.bytes),
            status: status.into(),
            status_message: info.message,
        }
    }
}

#[tonic::async_trait]
impl Controller for Service {
    async fn enable_volume_replication(
        &self,
        request: tonic::Request<wire::EnableVolumeReplicationRequest>,
    ) -> Reply<wire::EnableVolumeReplicationResponse> {
        let work =
            |volumes: &Volumes, request: &Request| volumes.enable_replication(request).map(|()| Default::default());
        self.calls
            .serve("EnableVolumeReplication", request, |wire| {
                self.replication_job(fields!(wire, volume_id, replication_id, parameters), work)
            })
            .await
    }

    async fn disable_volume_replication(
        &self,
        request: tonic::Request<wire::DisableVolumeReplicationRequest>,
    ) -> Reply<wire::DisableVolumeReplicationResponse> {
        let work =
            |volumes: &Volumes, request: &Request| volumes.disable_replication(request).map(|()| Default::default());
        self.calls
            .serve("DisableVolumeReplication", request, |wire| {
                self.replication_job(fields!(wire, volume_id, replication_id, parameters), work)
            })
            .await
    }

    async fn promote_volume(
        &self,
        request: tonic::Request<wire::PromoteVolumeRequest>,
    ) -> Reply<wire::PromoteVolumeResponse> {
        let work =
            |volumes: &Volumes, request: &Request| match volumes.promote(request).map_err(never_inviting_force)? {
                Promotion::Done => Ok(Default::default()),
                Promotion::NeedsForce(reason) => bail!(Precondition, "{reason}"),
            };
        let plan = |wire: wire::PromoteVolumeRequest| {
            self.replication_job(fields!(wire, volume_id, replication_id, parameters, force), work)
                .map_err(never_inviting_force)
        };
        self.calls.serve("PromoteVolume", request, plan).await
    }

    async fn demote_volume(
        &self,
        request: tonic::Request<wire::DemoteVolumeRequest>,
    ) -> Reply<wire::DemoteVolumeResponse> {
        let work = |volumes: &Volumes, request: &Request| volumes.demote(request).map(|()| Default::default());
        self.calls
            .serve("DemoteVolume", request, |wire| {
                self.replication_job(fields!(wire, volume_id, replication_id, parameters, force), work)
            })
            .await
    }

    async fn resync_volume(
        &self,
        request: tonic::Request<wire::ResyncVolumeRequest>,
    ) -> Reply<wire::ResyncVolumeResponse> {
        let work = |volumes: &Volumes, request: &Request| {
            volumes.resync(request).map(|ready| wire::ResyncVolumeResponse { ready })
        };
        self.calls
            .serve("ResyncVolume", request, |wire| {
                self.replication_job(fields!(wire, volume_id, replication_id, parameters, force), work)
            })
            .await
    }

    async fn get_volume_replication_info(
        &self,
        request: tonic::Request<wire::GetVolumeReplicationInfoRequest>,
    ) -> Reply<wire::GetVolumeReplicationInfoResponse> {
        let work = |volumes: &Volumes, request: &Request| volumes.sync_info(request).map(Into::into);
        self.calls
            .serve("GetVolumeReplicationInfo", request, |wire| {
                self.replication_job(fields!(wire, volume_id, replication_id), work)
            })
            .await
    }

    async fn get_replication_destination_info(
        &self,
        request: tonic::Request<wire::GetReplicationDestinationInfoRequest>,
    ) -> Reply<wire::GetReplicationDestinationInfoResponse> {
        let work = |volumes: &Volumes, request: &Request| {
            let volume_ids =
                volumes.replicated_volumes(request)?.iter().map(|id| (id.to_string(), id.to_string())).collect();
            let found = match &request.subject {
                Subject::Volume(id) => destination::Type::Volume(VolumeDestination { volume_id: id.to_string() }),
                Subject::Group(id) => destination::Type::Volumegroup(VolumeGroupDestination {
                    volume_group_id: id.to_string(),
                    volume_ids,
                }),
            };
            let replication_destination = Some(wire::ReplicationDestination { r#type: Some(found) });
            Ok(wire::GetReplicationDestinationInfoResponse { replication_destination })
        };
        let plan = |wire: wire::GetReplicationDestinationInfoRequest| {
            let fields =
                Fields { replication_source: wire.replication_source, secrets: wire.secrets, ..Fields::default() };
            Ok(Job { changes: None, ..self.replication_job(fields, work)? })
        };
        self.calls.serve("GetReplicationDestinationInfo", request, plan).await
    }
}
