//! Serves the driver's metrics to Prometheus and its health to the kubelet, over HTTP.
//!
//! This module owns the names of the metrics. The endpoints need no authentication, so they never show a volume ID. No
//! scrape waits for Ceph.

mod address;
pub mod liveness;
mod reachability;
mod state;
mod volume_conditions;
mod volume_labels;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use prometheus_client::registry::Registry;

pub use address::ListenAddress;
pub use reachability::start_probes;
pub use state::MetricsCollector;
pub use volume_conditions::VolumeConditions;
pub use volume_labels::VolumeLabels;

use crate::error::Result;
use crate::grpc::{self, Endpoint};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves `/metrics` and `/healthz` in the background.
pub fn start(address: &ListenAddress, endpoint: Endpoint, state: MetricsCollector) -> Result<()> {
    let mut registry = Registry::with_prefix("rbd_csi");
    state.calls.register(&mut registry);
    registry.register_collector(Box::new(state));
    let registry = Arc::new(registry);

    let health = async move || match grpc::probe(&endpoint, PROBE_TIMEOUT).await {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
    };
    serve(address, Router::new().route("/metrics", get(move || scrape(registry))).route("/healthz", get(health)))
}

fn serve(address: &ListenAddress, router: Router) -> Result<()> {
    let listener = address.listen()?;
    tracing::info!("serving metrics on {address}");
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(())
}

async fn scrape(registry: Arc<Registry>) -> Response {
    // Some metrics are read from files, so the encoding runs on a thread that may block.
    let encode = move || -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)?;
        Ok(text)
    };
    match tokio::task::spawn_blocking(encode).await {
        Ok(Ok(text)) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response(),
        _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
