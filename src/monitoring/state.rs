//! The metrics that are read at each scrape. None of them waits for Ceph.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};

use crate::config::ConfigState;
use crate::grpc::CallMetrics;
use crate::host::Traffic;
use crate::node;
use crate::volume::{Backend, Backlog, Reachability, Volumes, Work};

pub struct State {
    pub calls: CallMetrics,
    pub backend: Arc<Backend>,
    pub reachability: Reachability,
    pub controller: Option<Arc<Volumes>>,
    /// The driver's name, if it serves a node.
    pub node_of: Option<String>,
}

type Sample = (Vec<(&'static str, String)>, f64);

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("State")
    }
}

impl Collector for State {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let out = &mut out;
        let version = vec![("version", env!("CARGO_PKG_VERSION").to_owned())];
        emit(out, Gauge, "build_info", "The driver's version", [(version, 1.0)])?;

        let (count, age) = self.calls.running();
        emit(out, Gauge, "running_operations", "Calls at work, abandoned ones too", [(Vec::new(), count as f64)])?;
        emit(out, Gauge, "oldest_operation_age_seconds", "Age of the oldest", [(Vec::new(), age.as_secs_f64())])?;

        let present = self.backend.config.state();
        let states = ConfigState::ALL.map(|state| (vec![("state", state.to_string())], f64::from(state == present)));
        emit(out, Gauge, "config_state", "The state of the config file", states)?;

        let clusters = self.reachability.by_cluster().into_iter();
        let clusters = clusters.map(|(id, answered)| (vec![("cluster_id", id.to_string())], f64::from(answered)));
        emit(out, Gauge, "cluster_reachable", "Whether the monitors answered and took the key", clusters)?;

        self.controller.iter().try_for_each(|volumes| emit_backlogs(out, &volumes.backlogs()))?;
        self.node_of.iter().try_for_each(|driver| emit_volumes(out, driver))
    }
}

fn emit_backlogs(out: &mut DescriptorEncoder<'_>, backlogs: &[Backlog]) -> fmt::Result {
    let of = |work| {
        backlogs.iter().filter(move |backlog| backlog.work == work).map(|backlog| {
            (vec![("cluster_id", backlog.cluster.to_string()), ("pool", backlog.pool.clone())], backlog.images as f64)
        })
    };
    emit(out, Gauge, "purge_backlog", "Deleted images whose space can be freed", of(Work::Purge))?;
    emit(out, Gauge, "flatten_backlog", "Images that are queued for flattening", of(Work::Flatten))
}

fn emit_volumes(out: &mut DescriptorEncoder<'_>, driver: &str) -> fmt::Result {
    let stagings = node::stagings(driver).inspect_err(|error| tracing::warn!("no metrics of volumes: {error}"));
    // A device that goes during the scrape is left out.
    let read = |staging: node::Staging| {
        let mapping = staging.mapping;
        Some((staging.handle.to_string(), (mapping.device.traffic().ok()??, mapping.is_served().ok()?)))
    };
    let volumes: std::collections::BTreeMap<_, _> = stagings.into_iter().flatten().filter_map(read).collect();
    let each = |figure: fn(&Traffic, bool) -> u64| {
        volumes
            .iter()
            .map(move |(id, (traffic, served))| (vec![("volume_id", id.clone())], figure(traffic, *served) as f64))
    };
    emit(out, Counter, "volume_reads", "Read requests since staging", each(|traffic, _| traffic.reads))?;
    emit(out, Counter, "volume_writes", "Write requests since staging", each(|traffic, _| traffic.writes))?;
    emit(out, Counter, "volume_read_bytes", "Bytes read since staging", each(|traffic, _| traffic.read_bytes))?;
    emit(
        out,
        Counter,
        "volume_written_bytes",
        "Bytes written since staging",
        each(|traffic, _| traffic.written_bytes),
    )?;
    emit(out, Gauge, "volume_served", "0 while the volume's daemon is dead", each(|_, served| served.into()))
}

fn emit(
    out: &mut DescriptorEncoder<'_>,
    kind: MetricType,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = Sample>,
) -> fmt::Result {
    let mut family = out.encode_descriptor(name, help, None, kind)?;
    for (labels, value) in samples {
        let mut series = family.encode_family(&labels)?;
        match kind {
            Counter => series.encode_counter::<prometheus_client::encoding::NoLabelSet, _, f64>(&value, None)?,
            _ => series.encode_gauge(&value)?,
        }
    }
    Ok(())
}
