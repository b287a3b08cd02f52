//! The CSI services: thin adapters from messages to typed values and back.

mod calls;
mod controller;
mod identity;
mod node;
mod request;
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
use self::csi::identity_server::IdentityServer;
use self::csi::node_server::NodeServer;
use crate::error::{Context, Result, error};
use crate::node::Node;
use crate::volume::Volumes;

/// Within the 30 s that Kubernetes waits before it kills.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(20);

pub struct Services {
    pub driver_name: String,
    pub controller: Option<Volumes>,
    /// With the node's ID.
    pub node: Option<(Node, String)>,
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
    let node = services.node.map(|(node, id)| node::Service { calls: calls.clone(), node: Arc::new(node), id });
    let router = Server::builder()
        .add_service(IdentityServer::new(identity))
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
