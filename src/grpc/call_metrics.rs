//! Counts and times the calls, and tracks the operations that are still running.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tonic::Code;

const BUCKET_SECONDS: [f64; 14] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0];

type Labels = Vec<(&'static str, String)>;

#[derive(Clone)]
pub struct CallMetrics {
    counts: Family<Labels, Counter>,
    by_cluster: Family<Labels, Counter>,
    durations: Family<Labels, Histogram>,
    /// The number of running operations, by the instant at which they began.
    running: Arc<Mutex<BTreeMap<Instant, usize>>>,
}

/// An operation counts as running until this guard is dropped, which may be long after its caller has left.
pub struct RunningOperation {
    running: Arc<Mutex<BTreeMap<Instant, usize>>>,
    started: Instant,
}

/// Adds one call to the metrics when it is dropped. The call counts as cancelled unless `code` has been set.
pub struct CallMeasurement<'a> {
    metrics: &'a CallMetrics,
    method: &'static str,
    started: Instant,
    pub code: Code,
    /// The ID of the first cluster that the call has connected to.
    pub cluster: Option<String>,
}

impl Default for CallMetrics {
    fn default() -> Self {
        Self {
            counts: Family::default(),
            by_cluster: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(BUCKET_SECONDS)),
            running: Arc::default(),
        }
    }
}

impl CallMetrics {
    pub fn register(&self, registry: &mut Registry) {
        registry.register("calls", "Calls that have ended", self.counts.clone());
        registry.register("cluster_calls", "Those of them that have turned to a cluster", self.by_cluster.clone());
        registry.register("call_duration_seconds", "Time from a call to its answer", self.durations.clone());
    }

    /// Returns the number of running operations, and the age of the oldest operation.
    pub fn running(&self) -> (usize, Duration) {
        let running = self.running.lock();
        let count = running.values().sum();
        let oldest_age = running.keys().next().map(Instant::elapsed).unwrap_or_default();
        (count, oldest_age)
    }

    pub(super) fn measure(&self, method: &'static str) -> CallMeasurement<'_> {
        CallMeasurement { metrics: self, method, started: Instant::now(), code: Code::Cancelled, cluster: None }
    }

    pub(super) fn begin(&self) -> RunningOperation {
        let started = Instant::now();
        *self.running.lock().entry(started).or_default() += 1;
        RunningOperation { running: self.running.clone(), started }
    }
}

impl Drop for RunningOperation {
    fn drop(&mut self) {
        let mut running = self.running.lock();
        if let Some(count) = running.remove(&self.started)
            && count > 1
        {
            running.insert(self.started, count - 1);
        }
    }
}

impl Drop for CallMeasurement<'_> {
    fn drop(&mut self) {
        // The codes are spelled as in the metrics of the CSI sidecars.
        let code = match self.code {
            Code::Ok => "OK".to_owned(),
            Code::Cancelled => "Canceled".to_owned(),
            other => format!("{other:?}"),
        };
        let method = ("method", self.method.to_owned());
        if let Some(cluster) = self.cluster.take() {
            self.metrics
                .by_cluster
                .get_or_create(&vec![("cluster_id", cluster), method.clone(), ("code", code.clone())])
                .inc();
        }
        self.metrics.counts.get_or_create(&vec![method.clone(), ("code", code)]).inc();
        self.metrics.durations.get_or_create(&vec![method]).observe(self.started.elapsed().as_secs_f64());
    }
}
