//! The volume group service.

use tonic::Request;

use super::wire::volumegroup as wire;
use super::wire::volumegroup::controller_server::Controller;
use super::wire::volumegroup::list_volume_groups_response::Entry;
use crate::config::Secrets;
use crate::error::{Kind, Result};
use crate::grpc::calls::Reply;
use crate::grpc::controller::ControllerService;
use crate::grpc::request::{self, existing_id, non_empty};
use crate::id::{Reference, VolumeRef};
use crate::operations::{
    Page, PageRequest, VolumeGroup, create_group, delete_group, get_group, list_groups, modify_group,
};
use crate::params::{GroupClass, ReplicationClass};

impl From<VolumeGroup> for wire::VolumeGroup {
    fn from(group: VolumeGroup) -> Self {
        Self {
            volume_group_id: group.id.to_string(),
            volumes: group.volumes.into_iter().map(Into::into).collect(),
            ..Default::default()
        }
    }
}

/// Parses the IDs of a group's members. A bad ID is `Invalid`, because the caller would read `NotFound` as "the group
/// does not exist".
fn members(ids: &[String]) -> Result<Vec<VolumeRef>> {
    ids.iter()
        .map(|id| existing_id("volume_ids", id, VolumeRef::parse).map_err(|error| error.with_kind(Kind::Invalid)))
        .collect()
}

#[tonic::async_trait]
impl Controller for ControllerService {
    async fn create_volume_group(
        &self,
        request: Request<wire::CreateVolumeGroupRequest>,
    ) -> Reply<wire::CreateVolumeGroupResponse> {
        let plan = |wire: wire::CreateVolumeGroupRequest| {
            request::check_name(&wire.name)?;
            let replication = ReplicationClass::parse(&wire.parameters)?;
            let class = GroupClass::parse(&wire.parameters)?;
            let members = members(&wire.volume_ids)?;
            let secrets = Secrets::from(wire.secrets);
            Ok(self.job(format!("volume group {}", wire.name), Some(&class.cluster.clone()), move |controller| {
                let group = create_group(controller, &wire.name, &class, &members, &replication, &secrets)?;
                Ok(wire::CreateVolumeGroupResponse { volume_group: Some(group.into()) })
            }))
        };
        self.calls.serve("CreateVolumeGroup", request, plan).await
    }

    async fn modify_volume_group_membership(
        &self,
        request: Request<wire::ModifyVolumeGroupMembershipRequest>,
    ) -> Reply<wire::ModifyVolumeGroupMembershipResponse> {
        let plan = |wire: wire::ModifyVolumeGroupMembershipRequest| {
            let id = existing_id("volume_group_id", &wire.volume_group_id, Reference::parse)?;
            let class = ReplicationClass::parse(&wire.parameters)?;
            let members = members(&wire.volume_ids)?;
            let secrets = Secrets::from(wire.secrets);
            Ok(self.job(wire.volume_group_id, Some(&id.cluster().clone()), move |controller| {
                let group = modify_group(controller, &id, &members, &class, &secrets)?;
                Ok(wire::ModifyVolumeGroupMembershipResponse { volume_group: Some(group.into()) })
            }))
        };
        self.calls.serve("ModifyVolumeGroupMembership", request, plan).await
    }

    async fn delete_volume_group(
        &self,
        request: Request<wire::DeleteVolumeGroupRequest>,
    ) -> Reply<wire::DeleteVolumeGroupResponse> {
        let plan = |wire: wire::DeleteVolumeGroupRequest| {
            let id = Reference::parse(non_empty("volume_group_id", &wire.volume_group_id)?)?;
            let cluster = id.as_ref().map(|id| id.cluster().clone());
            let secrets = Secrets::from(wire.secrets);
            Ok(self.job(wire.volume_group_id, cluster.as_ref(), move |controller| {
                request::delete_if_valid_id(id, |id| delete_group(controller, &id, &secrets))
            }))
        };
        self.calls.serve("DeleteVolumeGroup", request, plan).await
    }

    async fn controller_get_volume_group(
        &self,
        request: Request<wire::ControllerGetVolumeGroupRequest>,
    ) -> Reply<wire::ControllerGetVolumeGroupResponse> {
        let plan = |wire: wire::ControllerGetVolumeGroupRequest| {
            let id = existing_id("volume_group_id", &wire.volume_group_id, Reference::parse)?;
            let secrets = Secrets::from(wire.secrets);
            Ok(self.query(wire.volume_group_id, Some(&id.cluster().clone()), move |controller| {
                Ok(wire::ControllerGetVolumeGroupResponse {
                    volume_group: Some(get_group(controller, &id, &secrets)?.into()),
                })
            }))
        };
        self.calls.serve("ControllerGetVolumeGroup", request, plan).await
    }

    async fn list_volume_groups(
        &self,
        request: Request<wire::ListVolumeGroupsRequest>,
    ) -> Reply<wire::ListVolumeGroupsResponse> {
        let plan = |wire: wire::ListVolumeGroupsRequest| {
            let page = PageRequest::new(wire.max_entries, &wire.starting_token)?;
            let secrets = Secrets::from(wire.secrets);
            Ok(self.query(String::new(), None, move |controller| {
                let Page { entries, next_token } = list_groups(controller, &page, &secrets)?;
                let entries = entries.into_iter().map(|group| Entry { volume_group: Some(group.into()) }).collect();
                Ok(wire::ListVolumeGroupsResponse { entries, next_token })
            }))
        };
        self.calls.serve("ListVolumeGroups", request, plan).await
    }
}
