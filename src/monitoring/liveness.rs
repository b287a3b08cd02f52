//! Implements `--type=liveness`. Like ceph-csi's liveness container, it probes a driver and serves the gauge
//! `csi_liveness`.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;

use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::{ListenAddress, scrape, serve};
use crate::error::Result;
use crate::grpc::{self, Endpoint};
use crate::periodic::{NextRun, PeriodicTask};

/// How soon a failed probe is repeated. The driver starts at the same time as this container, and a first failure must
/// not be reported for a whole interval.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub struct LivenessSettings {
    pub endpoint: Endpoint,
    pub address: ListenAddress,
    pub path: String,
    pub interval: Duration,
    pub timeout: Duration,
}

/// Starts the probes and the HTTP server in the background.
pub fn start(settings: LivenessSettings) -> Result<()> {
    let LivenessSettings { endpoint, address, path, interval, timeout } = settings;
    let mut registry = Registry::default();
    let alive = Gauge::<i64>::default();
    registry.register("csi_liveness", "Whether the driver answered its last probe", alive.clone());
    let registry = Arc::new(registry);

    // The path is compared here and not by the router, which would read patterns into a path that the user has chosen.
    let answer = async move |uri: Uri| {
        if uri.path() == path { scrape(registry).await } else { StatusCode::NOT_FOUND.into_response() }
    };
    serve(&address, Router::new().fallback(answer))?;

    let runtime = tokio::runtime::Handle::current();
    PeriodicTask::new("liveness", interval).spawn(move || match runtime.block_on(grpc::probe(&endpoint, timeout)) {
        Ok(()) => {
            alive.set(1);
            NextRun::AfterInterval
        }
        Err(error) => {
            tracing::warn!("{error}");
            alive.set(0);
            NextRun::After(interval.min(RETRY_INTERVAL))
        }
    })?;
    Ok(())
}
