//! Summarises one contender's runs of one benchmark.

use serde::Serialize;

use crate::meter::Turn;

#[derive(Serialize)]
pub struct Figure {
    pub work: String,
    pub contender: String,
    pub calls: usize,
    pub median_ms: f64,
    pub p99_ms: f64,
    pub per_second: f64,
    pub turn_seconds: f64,
    /// The MiB that the OSD has written for each call. The OSD operations and the CPU time are also for each call.
    pub written_mib: f64,
    pub osd_operations: f64,
    pub osd_operations_with_failed: f64,
    pub cpu_ms: Option<f64>,
    pub peak_mib: Option<f64>,
    /// The number of threads, not counting the threads of librados.
    pub threads: Option<usize>,
    pub failures: Vec<String>,
    /// The latencies of the calls, with one list for each run.
    pub latencies_ms: Vec<Vec<f64>>,
}

impl Figure {
    pub fn of(work: &str, contender: &str, turns: &[Turn]) -> Self {
        let latencies_ms: Vec<_> = turns.iter().map(|turn| turn.timing.latencies_ms.clone()).collect();
        let all = latencies_ms.concat();
        // The median leaves out a run that an unrelated periodic task has disturbed.
        let per_call = |total: fn(&Turn) -> f64| {
            percentile(turns.iter().map(|turn| total(turn) / turn.timing.latencies_ms.len() as f64).collect(), 50)
        };
        let usages = || turns.iter().filter_map(|turn| turn.usage);
        Self {
            work: work.to_owned(),
            contender: contender.to_owned(),
            calls: all.len(),
            median_ms: percentile(all.clone(), 50),
            p99_ms: percentile(all.clone(), 99),
            per_second: per_call(|turn| turn.timing.seconds).recip(),
            turn_seconds: percentile(turns.iter().map(|turn| turn.timing.seconds).collect(), 50),
            written_mib: per_call(|turn| turn.operations.bytes_written as f64 / f64::from(1 << 20)),
            threads: usages().map(|usage| usage.threads).max(),
            osd_operations: per_call(|turn| turn.operations.succeeded as f64),
            osd_operations_with_failed: per_call(|turn| turn.operations.received as f64),
            cpu_ms: usages().map(|usage| usage.cpu_ms / all.len() as f64).reduce(|sum, share| sum + share),
            peak_mib: usages().map(|usage| usage.peak_mib).reduce(f64::max),
            failures: turns.iter().flat_map(|turn| turn.timing.failures.clone()).collect(),
            latencies_ms,
        }
    }

    /// Returns whether this benchmark is judged by calls per second instead of by latency.
    pub fn is_burst(&self) -> bool {
        self.work.contains("-burst")
    }

    pub fn times_faster_than(&self, other: &Self) -> f64 {
        if self.is_burst() { self.per_second / other.per_second } else { other.median_ms / self.median_ms }
    }
}

pub fn find<'a>(figures: &'a [Figure], work: &str, contender: &str) -> Option<&'a Figure> {
    figures.iter().find(|figure| figure.work == work && figure.contender == contender)
}

/// Formats the value with about three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}

/// Returns the percentile by the nearest-rank method, so the result is always a value that was measured.
fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
}
