//! The CSI services: thin adapters from messages to typed values and back.

mod calls;
mod controller;
mod group_controller;
mod identity;
mod messages;
mod node;
mod request;
mod snapshot_metadata;
mod socket;
mod status;
mod turns;

mod csi {
    #![allow(dead_code, clippy::all, reason = "generated from proto/")]
    tonic::include_proto!("csi.v1");
}

use std::sync::Arc;
use std::time::Duration;

pub use socket::Endpoint;
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::Server;
use tracing::{info, warn};

use self::csi::controller_server::ControllerServer;
use self::csi::group_controller_server::GroupControllerServer;
use self::csi::identity_server::IdentityServer;
use self::csi::node_server::NodeServer;
use self::csi::snapshot_metadata_server::SnapshotMetadataServer;
use crate::error::{Context, Result, error};
use crate::node::Node;
use crate::volume::{Strings, Volumes};

/// Within the 30 s that Kubernetes waits before it kills.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(20);

pub struct Services {
    pub driver_name: String,
    pub controller: Option<Volumes>,
    /// With the node's topology.
    pub node: Option<(Node, Strings)>,
    pub slow_call_interval: Option<Duration>,
}

/// Serves until SIGTERM or SIGINT, then lets running calls finish.
pub async fn serve(endpoint: &Endpoint, services: Services) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context("listen for SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("listen for SIGINT")?;
    let calls = Arc::new(calls::Calls::new(services.slow_call_interval));

    let identity = identity::Service { calls: calls.clone(), name: services.driver_name };
    let controller =
        services.controller.map(|volumes| controller::Service { calls: calls.clone(), volumes: Arc::new(volumes) });
    let node =
        services.node.map(|(node, topology)| node::Service { calls: calls.clone(), node: Arc::new(node), topology });
    let router = Server::builder()
        .add_service(IdentityServer::new(identity))
        .add_optional_service(controller.clone().map(GroupControllerServer::new))
        .add_optional_service(controller.clone().map(SnapshotMetadataServer::new))
        .add_optional_service(controller.map(ControllerServer::new))
        .add_optional_service(node.map(NodeServer::new));

    let (connections, _socket_file) = endpoint.listen()?;
    info!(version = env!("CARGO_PKG_VERSION"), "serving on {endpoint}");
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let mut server = std::pin::pin!(router.serve_with_incoming_shutdown(connections, async { drop(stopped.await) }));
    tokio::select! {
        outcome = &mut server => return outcome.map_err(|cause| error!(Internal, "the gRPC server failed: {cause}")),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    info!("shutting down");
    drop(stop);
    let drained = async {
        drop(server.await);
        calls.finished().await;
    };
    if tokio::time::timeout(SHUTDOWN_GRACE, drained).await.is_err() {
        warn!("leaving unfinished calls to their retries");
    }
    Ok(())
}
