//! `--type=liveness`: ceph-csi's container that probes a driver and serves the gauge `csi_liveness`.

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

/// The driver starts beside this, and a first miss must not stand for a whole interval.
const RETRY: Duration = Duration::from_secs(2);

pub struct Settings {
    pub endpoint: Endpoint,
    pub address: ListenAddress,
    pub path: String,
    pub interval: Duration,
    pub patience: Duration,
}

/// Works in the background.
pub fn start(Settings { endpoint, address, path, interval, patience }: Settings) -> Result<()> {
    let (mut registry, alive) = (Registry::default(), Gauge::<i64>::default());
    registry.register("csi_liveness", "Whether the driver answered its last probe", alive.clone());
    let registry = Arc::new(registry);
    // Not a route: the path is the user's text, in which the router would see patterns.
    let answer = async move |uri: Uri| {
        if uri.path() == path { scrape(registry).await } else { StatusCode::NOT_FOUND.into_response() }
    };
    serve(&address, Router::new().fallback(answer))?;

    let runtime = tokio::runtime::Handle::current();
    PeriodicTask::new("liveness", interval).spawn(move || {
        match runtime.block_on(grpc::probe(&endpoint, patience)) {
            Ok(()) => {
                alive.set(1);
                NextRun::AfterInterval
            }
            Err(error) => {
                tracing::warn!("{error}");
                alive.set(0);
                NextRun::After(interval.min(RETRY))
            }
        }
    })?;
    Ok(())
}
