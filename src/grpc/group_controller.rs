//! The GroupController service.

use tonic::Request;

use super::calls::{Job, Reply};
use super::controller::ControllerService;
use super::csi;
use super::csi::group_controller_server::GroupController;
use super::csi::group_controller_service_capability::{Rpc, Type, rpc};
use super::queues::Queue;
use super::request::{self, existing_id, non_empty};
use crate::config::Secrets;
use crate::error::Result;
use crate::id::{Reference, VolumeRef};
use crate::operations::{GroupRequest, create_group_snapshot, delete_group_snapshot, get_group_snapshot};
use crate::params::SnapshotClass;

#[tonic::async_trait]
impl GroupController for ControllerService {
    async fn group_controller_get_capabilities(
        &self,
        _: Request<csi::GroupControllerGetCapabilitiesRequest>,
    ) -> Reply<csi::GroupControllerGetCapabilitiesResponse> {
        let snapshots = Type::Rpc(Rpc { r#type: rpc::Type::CreateDeleteGetVolumeGroupSnapshot.into() });
        let capabilities = vec![csi::GroupControllerServiceCapability { r#type: Some(snapshots) }];
        self.calls
            .answer("GroupControllerGetCapabilities", csi::GroupControllerGetCapabilitiesResponse { capabilities })
    }

    async fn create_volume_group_snapshot(
        &self,
        request: Request<csi::CreateVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::CreateVolumeGroupSnapshotResponse> {
        let plan = |wire: csi::CreateVolumeGroupSnapshotRequest| {
            request::check_name(&wire.name)?;
            let sources =
                wire.source_volume_ids.iter().map(|id| existing_id("source_volume_ids", id, VolumeRef::parse));
            let sources = sources.collect::<Result<Vec<_>>>()?;
            let class = SnapshotClass::for_group(&wire.parameters)?;
            let subject = format!("group {}", wire.name);
            let cluster = sources.first().map(|id| id.cluster().clone());
            let request = GroupRequest { name: wire.name, sources, class, secrets: wire.secrets.into() };
            let job = self.job(subject, None, move |controller| {
                Ok(csi::CreateVolumeGroupSnapshotResponse {
                    group_snapshot: Some(create_group_snapshot(controller, &request)?.into()),
                })
            });
            Ok(Job { queue: Queue::of_snapshots(cluster.as_ref()), ..job })
        };
        self.calls.serve("CreateVolumeGroupSnapshot", request, plan).await
    }

    async fn delete_volume_group_snapshot(
        &self,
        request: Request<csi::DeleteVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::DeleteVolumeGroupSnapshotResponse> {
        let plan = |wire: csi::DeleteVolumeGroupSnapshotRequest| {
            let id = Reference::parse(non_empty("group_snapshot_id", &wire.group_snapshot_id)?)?;
            let cluster = id.as_ref().map(|id| id.cluster().clone());
            let secrets = Secrets::from(wire.secrets);
            Ok(self.job(wire.group_snapshot_id, cluster.as_ref(), move |controller| {
                request::delete_if_valid_id(id, |id| {
                    delete_group_snapshot(controller, &id, &wire.snapshot_ids, &secrets)
                })
            }))
        };
        self.calls.serve("DeleteVolumeGroupSnapshot", request, plan).await
    }

    async fn get_volume_group_snapshot(
        &self,
        request: Request<csi::GetVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::GetVolumeGroupSnapshotResponse> {
        let plan = |wire: csi::GetVolumeGroupSnapshotRequest| {
            let id = existing_id("group_snapshot_id", &wire.group_snapshot_id, Reference::parse)?;
            let secrets = Secrets::from(wire.secrets);
            Ok(self.query(wire.group_snapshot_id, Some(&id.cluster().clone()), move |controller| {
                let group = get_group_snapshot(controller, &id, &wire.snapshot_ids, &secrets)?;
                Ok(csi::GetVolumeGroupSnapshotResponse { group_snapshot: Some(group.into()) })
            }))
        };
        self.calls.serve("GetVolumeGroupSnapshot", request, plan).await
    }
}
