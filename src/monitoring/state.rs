//! The metrics that are read at each scrape. None of them waits for Ceph.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};

use super::volume_conditions::Condition;
use super::{VolumeConditions, VolumeLabels};
use crate::background::{Backlog, BacklogKind, Scheduler};
use crate::ceph::fences_in;
use crate::config::ConfigState;
use crate::grpc::CallMetrics;
use crate::host::Traffic;
use crate::node;
use crate::session::Backend;

pub struct State {
    pub calls: CallMetrics,
    pub backend: Arc<Backend>,
    /// `None` unless the process serves a controller.
    pub scheduler: Option<Scheduler>,
    /// `None` unless it serves a node.
    pub staged: Option<(VolumeLabels, VolumeConditions)>,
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

        let clusters = self.backend.health.probe_results().into_iter();
        let clusters = clusters.map(|(id, answered)| (vec![("cluster_id", id.to_string())], f64::from(answered)));
        emit(out, Gauge, "cluster_reachable", "Whether the monitors answered and took the key", clusters)?;

        let fences = self
            .backend
            .config
            .cluster_ids()
            .into_iter()
            .map(|id| (vec![("cluster_id", id.to_string())], fences_in(&id) as f64));
        emit(out, Counter, "fences", "Clients and networks that this process has shut out", fences)?;
        if let Some(scheduler) = &self.scheduler {
            emit_backlogs(out, &scheduler.backlogs())?;
        }
        self.staged.iter().try_for_each(|(labels, conditions)| emit_volumes(out, labels, conditions))
    }
}

fn emit_backlogs(out: &mut DescriptorEncoder<'_>, backlogs: &[Backlog]) -> fmt::Result {
    let of = |kind| {
        backlogs.iter().filter(move |backlog| backlog.kind == kind).map(|backlog| {
            (vec![("cluster_id", backlog.cluster.to_string()), ("pool", backlog.pool.clone())], backlog.images as f64)
        })
    };
    emit(out, Gauge, "purge_backlog", "Deleted images whose space can be freed", of(BacklogKind::Purge))?;
    emit(out, Gauge, "flatten_backlog", "Images that are queued for flattening", of(BacklogKind::Flatten))
}

struct Staged {
    traffic: Traffic,
    is_served: bool,
    condition: Option<Condition>,
}

/// `None` leaves the volume out.
type Figure = fn(&Staged) -> Option<f64>;

const OF_VOLUMES: [(MetricType, &str, &str, Figure); 11] = [
    (Counter, "volume_reads", "Read requests since staging", |it| Some(it.traffic.reads as f64)),
    (Counter, "volume_writes", "Write requests since staging", |it| Some(it.traffic.writes as f64)),
    (Counter, "volume_read_bytes", "Bytes read since staging", |it| Some(it.traffic.read_bytes as f64)),
    (Counter, "volume_written_bytes", "Bytes written since staging", |it| Some(it.traffic.written_bytes as f64)),
    (Counter, "volume_read_seconds", "Time that the reads have taken", |it| Some(it.traffic.read_time.as_secs_f64())),
    (Counter, "volume_write_seconds", "Time that the writes have taken", |it| {
        Some(it.traffic.write_time.as_secs_f64())
    }),
    (Gauge, "volume_served", "0 while the volume's daemon is dead", |it| Some(it.is_served.into())),
    (Gauge, "volume_healthy", "0 while the volume's condition is abnormal", |it| {
        Some(it.condition?.trouble.is_none().into())
    }),
    (Gauge, "volume_fenced", "1 once this node has been shut out of the volume", |it| {
        Some(it.condition?.is_fenced.into())
    }),
    (Gauge, "volume_size_bytes", "The size of the filesystem or the device", |it| Some(it.condition?.size? as f64)),
    (Gauge, "volume_used_bytes", "What the filesystem has in use", |it| Some(it.condition?.used? as f64)),
];

fn emit_volumes(out: &mut DescriptorEncoder<'_>, labels: &VolumeLabels, conditions: &VolumeConditions) -> fmt::Result {
    let stagings =
        node::stagings(&labels.driver_name).inspect_err(|error| tracing::warn!("no metrics of volumes: {error}"));
    // A device that goes during the scrape is left out.
    let read = |staging: node::Staging| {
        let (traffic, is_served) = (staging.mapping.device.traffic().ok()??, staging.mapping.is_served().ok()?);
        Some((labels.of(&staging), Staged { traffic, is_served, condition: conditions.of(&staging) }))
    };
    let volumes: std::collections::BTreeMap<_, _> = stagings.into_iter().flatten().filter_map(read).collect();
    OF_VOLUMES.into_iter().try_for_each(|(kind, name, help, figure)| {
        emit(
            out,
            kind,
            name,
            help,
            volumes.iter().filter_map(|(labels, staged)| Some((labels.clone(), figure(staged)?))),
        )
    })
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
