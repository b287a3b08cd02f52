//! The ReclaimSpace services.

use tonic::Request;

use super::NodeService;
use super::wire::reclaimspace as wire;
use super::wire::reclaimspace::StorageConsumption;
use super::wire::reclaimspace::reclaim_space_controller_server::ReclaimSpaceController;
use super::wire::reclaimspace::reclaim_space_node_server::ReclaimSpaceNode;
use crate::config::Secrets;
use crate::error::ensure;
use crate::grpc::calls::{Job, Reply};
use crate::grpc::queues::Queue;
use crate::grpc::request::{self, existing_volume, signed};
use crate::grpc::{controller, node};
use crate::node::{Handle, NodePath, trim_volume};
use crate::operations::sparsify_volume;
use crate::params::AccessMode;
use crate::store::Reclaimed;

fn usage(reclaimed: Option<Reclaimed>) -> (Option<StorageConsumption>, Option<StorageConsumption>) {
    let wire = |bytes| StorageConsumption { usage_bytes: signed(bytes) };
    reclaimed.map(|Reclaimed { before, after }| (wire(before), wire(after))).unzip()
}

#[tonic::async_trait]
impl ReclaimSpaceController for controller::Service {
    async fn controller_reclaim_space(
        &self,
        request: Request<wire::ControllerReclaimSpaceRequest>,
    ) -> Reply<wire::ControllerReclaimSpaceResponse> {
        let plan = |wire: wire::ControllerReclaimSpaceRequest| {
            let (id, secrets) = (existing_volume(&wire.volume_id)?, Secrets::from(wire.secrets));
            let queue = Queue::new("reclaim", Some(id.cluster()));
            let job = self.job(wire.volume_id, None, move |controller| {
                let (pre_usage, post_usage) = usage(Some(sparsify_volume(controller, &id, &secrets)?));
                Ok(wire::ControllerReclaimSpaceResponse { pre_usage, post_usage })
            });
            Ok(Job { queue, ..job })
        };
        self.calls.serve("ControllerReclaimSpace", request, plan).await
    }
}

#[tonic::async_trait]
impl ReclaimSpaceNode for NodeService {
    async fn node_reclaim_space(
        &self,
        request: Request<wire::NodeReclaimSpaceRequest>,
    ) -> Reply<wire::NodeReclaimSpaceResponse> {
        let plan = |wire: wire::NodeReclaimSpaceRequest| {
            let handle = Handle::new(&wire.volume_id)?;
            let path = [&wire.staging_target_path, &wire.volume_path].into_iter().find(|path| !path.is_empty());
            let path = NodePath::new("staging_target_path or volume_path", path.map_or("", String::as_str))?;
            let mode =
                wire.volume_capability.as_ref().map(request::capability).transpose()?.map(|capability| capability.mode);
            ensure!(
                !matches!(mode, Some(AccessMode::Readers | AccessMode::Shared)),
                Unsupported,
                "a volume that nodes share cannot be trimmed"
            );
            let (node, secrets) = (self.node.clone(), Secrets::from(wire.secrets));
            let job = node::job("reclaim", handle, None, move |handle| {
                let (pre_usage, post_usage) = usage(trim_volume(&node, &path, handle, &secrets)?);
                Ok(wire::NodeReclaimSpaceResponse { pre_usage, post_usage })
            });
            // It may take long, and must not keep a pod from starting.
            Ok(Job { changes: Some("reclaim"), ..job })
        };
        self.calls.serve("NodeReclaimSpace", request, plan).await
    }
}
