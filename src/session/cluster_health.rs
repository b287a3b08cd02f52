//! What this process knows about whether each cluster answers. All code reports here and asks here. It does no I/O.
//!
//! Only a failure of Ceph itself counts against a cluster. A slow KMS, a Kubernetes outage or a broken config does not.
//! Three facts are kept apart, because a pool can be stuck while the monitors and all other pools answer.
//!
//! | Fact | Reported by | Used by |
//! |---|---|---|
//! | The monitors are silent | Every attempt to connect | Listings fail quickly, and background scans keep one thread. |
//! | The requests of one workload time out | Every call and background scan | That workload borrows no threads. |
//! | The monitors accept the driver's own key | The periodic probe | The metric `cluster_reachable` |

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Error, Result, System};
use crate::id::ClusterId;

/// A request that fails sooner has not held its thread for long.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a timeout counts, which is longer than any of Ceph's timeouts. It must expire by itself, because the
/// workload's reserved threads may be busy for hours and report nothing.
const TIMEOUT_MEMORY: Duration = Duration::from_secs(35);

/// One kind of work on one cluster. Its requests tend to hang together.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Workload {
    pub name: String,
    /// `None` for work on all clusters, or on a cluster that is not known in advance.
    pub cluster: Option<ClusterId>,
}

#[derive(Default)]
pub struct ClusterHealth {
    /// The clusters whose monitors did not answer the last attempt to connect, each with the error of that attempt.
    silent_monitors: Mutex<HashMap<ClusterId, Error>>,
    /// The workloads whose last request timed out, each with the time of that failure.
    timeouts: Mutex<HashMap<Workload, Instant>>,
    /// Whether the last probe of each cluster succeeded.
    probes: Mutex<BTreeMap<ClusterId, bool>>,
}

impl ClusterHealth {
    /// Records the outcome of an attempt to connect. A refusal is an answer, and so ends an outage.
    pub fn record_connection<T>(&self, cluster: &ClusterId, outcome: &Result<T>) {
        let mut silent_monitors = self.silent_monitors.lock();
        match outcome {
            Err(error) if error.is_outage_of(System::Ceph) => silent_monitors.insert(cluster.clone(), error.clone()),
            _ => silent_monitors.remove(cluster),
        };
    }

    /// Returns the error of the last attempt to connect, if the cluster's monitors did not answer that attempt.
    pub fn monitor_outage(&self, cluster: &ClusterId) -> Option<Error> {
        self.silent_monitors.lock().get(cluster).cloned()
    }

    /// Records the outcome of a call or a background job that has run for `duration`.
    pub fn record_request<T>(&self, workload: &Workload, duration: Duration, outcome: &Result<T>) {
        let is_ceph_outage = outcome.as_ref().is_err_and(|error| error.is_outage_of(System::Ceph));
        let mut timeouts = self.timeouts.lock();
        if !is_ceph_outage {
            timeouts.remove(workload);
        } else if duration >= SHORTEST_TIMEOUT {
            timeouts.retain(|_, failed_at| failed_at.elapsed() <= TIMEOUT_MEMORY);
            timeouts.insert(workload.clone(), Instant::now());
        }
    }

    /// Returns true if a request of the workload has recently timed out in Ceph, and Ceph has answered none since.
    pub fn is_timing_out(&self, workload: &Workload) -> bool {
        self.timeouts.lock().get(workload).is_some_and(|failed_at| failed_at.elapsed() <= TIMEOUT_MEMORY)
    }

    /// Records whether the monitors answered a probe with the driver's own key. Returns the result of the previous
    /// probe.
    pub fn record_probe(&self, cluster: &ClusterId, is_reachable: bool) -> Option<bool> {
        self.probes.lock().insert(cluster.clone(), is_reachable)
    }

    /// Forgets the probes of a cluster that has left the config or has lost its credentials.
    pub fn forget_probes(&self, cluster: &ClusterId) {
        self.probes.lock().remove(cluster);
    }

    /// Returns whether the last probe succeeded, for each cluster that has been probed.
    pub fn probe_results(&self) -> BTreeMap<ClusterId, bool> {
        self.probes.lock().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::error;

    const LONG: Duration = Duration::from_secs(30);

    fn east() -> ClusterId {
        ClusterId::new("east").unwrap()
    }

    fn workload(name: &str) -> Workload {
        Workload { name: name.to_owned(), cluster: Some(east()) }
    }

    fn outage_of(system: System) -> Result<()> {
        Err(error!(Unavailable, "no answer").caused_by(system))
    }

    #[test]
    fn a_slow_kms_or_kubernetes_does_not_count_as_a_ceph_timeout() {
        let health = ClusterHealth::default();
        let denial_after_write = Err(error!(Denied, "no caps").caused_by(System::Ceph).after_write());
        for outcome in [outage_of(System::Kms), outage_of(System::Kubernetes), denial_after_write] {
            health.record_request(&workload("controller"), LONG, &outcome);
            health.record_connection(&east(), &outcome);
            assert!(!health.is_timing_out(&workload("controller")), "{outcome:?}");
            assert_eq!(health.monitor_outage(&east()), None);
        }
    }

    #[test]
    fn a_ceph_timeout_counts_only_against_its_workload_until_a_request_succeeds() {
        let health = ClusterHealth::default();
        health.record_probe(&east(), true);
        health.record_request(&workload("controller"), LONG, &outage_of(System::Ceph).map_err(Error::after_write));
        assert!(health.is_timing_out(&workload("controller")));
        assert!(!health.is_timing_out(&workload("fence")));
        assert_eq!(health.monitor_outage(&east()), None);
        assert_eq!(health.probe_results(), BTreeMap::from([(east(), true)]));

        health.record_request(&workload("controller"), LONG, &Ok(()));
        assert!(!health.is_timing_out(&workload("controller")));
    }

    #[test]
    fn a_quick_failure_is_not_a_timeout() {
        let health = ClusterHealth::default();
        health.record_request(&workload("controller"), Duration::from_secs(1), &outage_of(System::Ceph));
        assert!(!health.is_timing_out(&workload("controller")));
    }

    #[test]
    fn a_refusal_by_the_monitors_ends_their_outage() {
        let health = ClusterHealth::default();
        health.record_connection(&east(), &outage_of(System::Ceph));
        assert!(health.monitor_outage(&east()).is_some());
        health.record_connection::<()>(&east(), &Err(error!(Unauthenticated, "wrong key")));
        assert_eq!(health.monitor_outage(&east()), None);
    }
}
