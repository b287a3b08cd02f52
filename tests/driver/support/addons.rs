//! The gRPC calls of csi-addons, and helpers that send them to a driver.

use std::collections::BTreeMap;

use tonic::transport::Channel;

use super::driver::calls;
use super::{Answer, Call, Driver, Lab, strings};

mod wire {
    #![allow(dead_code, clippy::all, reason = "generated from proto/")]

    pub mod csi {
        pub use crate::support::csi as v1;
    }
    pub mod encryptionkeyrotation {
        tonic::include_proto!("encryptionkeyrotation");
    }
    pub mod fence {
        tonic::include_proto!("fence");
    }
    pub mod identity {
        tonic::include_proto!("identity");
    }
    pub mod reclaimspace {
        tonic::include_proto!("reclaimspace");
    }
    pub mod replication {
        tonic::include_proto!("replication");
    }
    pub mod volumegroup {
        tonic::include_proto!("volumegroup");
    }
}

use wire::encryptionkeyrotation::encryption_key_rotation_controller_client::EncryptionKeyRotationControllerClient as Rotation;
use wire::fence::fence_controller_client::FenceControllerClient as Fence;
use wire::identity::identity_client::IdentityClient as Identity;
use wire::reclaimspace::reclaim_space_controller_client::ReclaimSpaceControllerClient as Offline;
use wire::reclaimspace::reclaim_space_node_client::ReclaimSpaceNodeClient as Online;
use wire::replication::controller_client::ControllerClient as Replication;
use wire::volumegroup::controller_client::ControllerClient as Groups;
pub use wire::{encryptionkeyrotation::*, fence::*, identity::*, reclaimspace::*, replication::*, volumegroup::*};

calls! {
    is_addon = true;
    Identity.get_identity(GetIdentityRequest) -> GetIdentityResponse;
    Identity.get_capabilities(GetCapabilitiesRequest) -> GetCapabilitiesResponse;
    Replication.enable_volume_replication(EnableVolumeReplicationRequest) -> EnableVolumeReplicationResponse;
    Replication.disable_volume_replication(DisableVolumeReplicationRequest) -> DisableVolumeReplicationResponse;
    Replication.promote_volume(PromoteVolumeRequest) -> PromoteVolumeResponse;
    Replication.demote_volume(DemoteVolumeRequest) -> DemoteVolumeResponse;
    Replication.resync_volume(ResyncVolumeRequest) -> ResyncVolumeResponse;
    Replication.get_volume_replication_info(GetVolumeReplicationInfoRequest) -> GetVolumeReplicationInfoResponse;
    Replication.get_replication_destination_info(GetReplicationDestinationInfoRequest) -> GetReplicationDestinationInfoResponse;
    Groups.create_volume_group(CreateVolumeGroupRequest) -> CreateVolumeGroupResponse;
    Groups.modify_volume_group_membership(ModifyVolumeGroupMembershipRequest) -> ModifyVolumeGroupMembershipResponse;
    Groups.delete_volume_group(DeleteVolumeGroupRequest) -> DeleteVolumeGroupResponse;
    Groups.list_volume_groups(ListVolumeGroupsRequest) -> ListVolumeGroupsResponse;
    Groups.controller_get_volume_group(ControllerGetVolumeGroupRequest) -> ControllerGetVolumeGroupResponse;
    Fence.fence_cluster_network(FenceClusterNetworkRequest) -> FenceClusterNetworkResponse;
    Fence.unfence_cluster_network(UnfenceClusterNetworkRequest) -> UnfenceClusterNetworkResponse;
    Fence.list_cluster_fence(ListClusterFenceRequest) -> ListClusterFenceResponse;
    Fence.get_fence_clients(GetFenceClientsRequest) -> GetFenceClientsResponse;
    Offline.controller_reclaim_space(ControllerReclaimSpaceRequest) -> ControllerReclaimSpaceResponse;
    Online.node_reclaim_space(NodeReclaimSpaceRequest) -> NodeReclaimSpaceResponse;
    Rotation.encryption_key_rotate(EncryptionKeyRotateRequest) -> EncryptionKeyRotateResponse;
}

/// The volume or volume group that a replication call is about, with the other fields that a VolumeReplication object
/// sends.
#[derive(Clone)]
pub struct ReplicationTarget {
    pub id: String,
    is_group: bool,
    replication_id: String,
    parameters: BTreeMap<String, String>,
}

macro_rules! request {
    ($kind:ident, $subject:expr $(, $force:ident)?) => {
        $kind {
            replication_source: $subject.source(),
            replication_id: $subject.replication_id.clone(),
            parameters: $subject.parameters.clone(),
            $($force,)?
            ..Default::default()
        }
    };
}

impl ReplicationTarget {
    /// `id` is the ID of a volume or of a volume group.
    pub fn new(id: &str, replication_id: &str, parameters: &[(&str, &str)]) -> Self {
        Self {
            id: id.to_owned(),
            is_group: id.starts_with('g'),
            replication_id: replication_id.to_owned(),
            parameters: strings(parameters),
        }
    }

    pub fn group(handle: &str) -> Self {
        Self { is_group: true, ..Self::new(handle, "", &[]) }
    }

    fn source(&self) -> Option<ReplicationSource> {
        use replication_source::{Type, VolumeGroupSource, VolumeSource};
        let id = self.id.clone();
        let source = if self.is_group {
            Type::Volumegroup(VolumeGroupSource { volume_group_id: id })
        } else {
            Type::Volume(VolumeSource { volume_id: id })
        };
        Some(ReplicationSource { r#type: Some(source) })
    }
}

fn ids(group: Option<VolumeGroup>) -> Vec<String> {
    group.unwrap().volumes.into_iter().map(|volume| volume.volume_id).collect()
}

fn owned(ids: &[&str]) -> Vec<String> {
    ids.iter().map(ToString::to_string).collect()
}

impl Driver {
    pub fn enable(&self, subject: &ReplicationTarget) -> Answer<()> {
        self.call(request!(EnableVolumeReplicationRequest, subject)).map(drop)
    }

    pub fn disable(&self, subject: &ReplicationTarget) -> Answer<()> {
        self.call(request!(DisableVolumeReplicationRequest, subject)).map(drop)
    }

    pub fn promote(&self, subject: &ReplicationTarget, force: bool) -> Answer<()> {
        self.call(request!(PromoteVolumeRequest, subject, force)).map(drop)
    }

    pub fn demote(&self, subject: &ReplicationTarget, force: bool) -> Answer<()> {
        self.call(request!(DemoteVolumeRequest, subject, force)).map(drop)
    }

    pub fn resync(&self, subject: &ReplicationTarget, force: bool) -> Answer<bool> {
        self.call(request!(ResyncVolumeRequest, subject, force)).map(|response| response.ready)
    }

    pub fn sync_info(&self, subject: &ReplicationTarget) -> Answer<GetVolumeReplicationInfoResponse> {
        let (replication_source, replication_id) = (subject.source(), subject.replication_id.clone());
        self.call(GetVolumeReplicationInfoRequest { replication_source, replication_id, ..Default::default() })
    }

    pub fn destination(&self, subject: &ReplicationTarget) -> Answer<replication_destination::Type> {
        let request =
            GetReplicationDestinationInfoRequest { replication_source: subject.source(), ..Default::default() };
        self.call(request).map(|response| response.replication_destination.unwrap().r#type.unwrap())
    }

    pub fn create_group(&self, lab: &Lab, name: &str, volumes: &[&str]) -> Answer<String> {
        self.create_group_with(lab, name, volumes, &[("groupConsistency", "perVolume")])
    }

    pub fn create_group_with(&self, lab: &Lab, name: &str, volumes: &[&str], class: &[(&str, &str)]) -> Answer<String> {
        let parameters = strings(&[&[("clusterID", "east"), ("pool", &lab.pool)], class].concat());
        let request = CreateVolumeGroupRequest {
            name: name.to_owned(),
            parameters,
            volume_ids: owned(volumes),
            ..Default::default()
        };
        self.call(request).map(|response| response.volume_group.unwrap().volume_group_id)
    }

    pub fn set_members(&self, group: &str, volumes: &[&str]) -> Answer<Vec<String>> {
        let request = ModifyVolumeGroupMembershipRequest {
            volume_group_id: group.to_owned(),
            volume_ids: owned(volumes),
            ..Default::default()
        };
        self.call(request).map(|response| ids(response.volume_group))
    }

    pub fn members(&self, group: &str) -> Answer<Vec<String>> {
        let request = ControllerGetVolumeGroupRequest { volume_group_id: group.to_owned(), ..Default::default() };
        self.call(request).map(|response| ids(response.volume_group))
    }

    pub fn delete_group(&self, group: &str) -> Answer<()> {
        self.call(DeleteVolumeGroupRequest { volume_group_id: group.to_owned(), ..Default::default() }).map(drop)
    }

    pub fn rotate(&self, id: &str) -> Answer<()> {
        self.call(EncryptionKeyRotateRequest { volume_id: id.to_owned(), ..Default::default() }).map(drop)
    }

    /// Calls NodeReclaimSpace. Returns the bytes that were in use before the call and after it.
    pub fn trim(&self, id: &str, spot: &super::Spot) -> Answer<[i64; 2]> {
        let request = NodeReclaimSpaceRequest {
            volume_id: id.to_owned(),
            staging_target_path: super::text(&spot.staging),
            ..Default::default()
        };
        self.call(request)
            .map(|response| [response.pre_usage, response.post_usage].map(|usage| usage.unwrap().usage_bytes))
    }
}
