//! Shares out the threads that calls block on, so that calls which hang on one thing hold up no others.
//!
//! Every lane may have a few threads. It gets more only while it leaves half as many free, and none while its calls time out.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::turns::{Turn, Turns};
use crate::id::ClusterId;
use crate::progress::Progress;

const OWN_THREADS: usize = 4;
const SHARED_THREADS: usize = 96;
const USUAL_WIDTH: usize = 32;
/// Ceph's monitors answer all snapshots of one second together, so many must be under way at once.
const SNAPSHOT_WIDTH: usize = 64;
/// A call that fails sooner has not held its thread for long.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Outlasts Ceph's timeouts. It must end by itself, since the lane's own threads may be busy for hours.
const PENALTY: Duration = Duration::from_secs(35);
const RECHECK: Duration = Duration::from_secs(1);

/// The calls that hang on the same thing.
pub struct Lane {
    name: String,
    width: usize,
    /// What the call needs before that, and how many may have it at once.
    source: Option<(String, usize)>,
}

impl Lane {
    pub fn new(work: &str, cluster: Option<&ClusterId>) -> Self {
        Self { name: format!("{work} {}", cluster.map_or("", ClusterId::as_str)), width: USUAL_WIDTH, source: None }
    }

    /// For calls that wait for the monitors, or for a source.
    pub fn of_snapshots(cluster: Option<&ClusterId>) -> Self {
        Self { width: SNAPSHOT_WIDTH, ..Self::new("snapshots", cluster) }
    }

    /// Calls that need two clusters hang on either, and may copy for hours.
    pub fn of_copies(from: &ClusterId, to: &ClusterId) -> Self {
        if from == to { Self::of_snapshots(Some(to)) } else { Self::new(&format!("copies from {from} to"), Some(to)) }
    }

    /// These may copy for hours also within a cluster, to give the volume keys of its own.
    pub fn of_encrypted_copies(from: &ClusterId, to: &ClusterId) -> Self {
        Self::new(&format!("encrypted copies from {from} to"), Some(to))
    }

    /// Beyond the first `places`, calls on this source wait without a thread.
    pub fn behind(self, source: impl Display, places: usize) -> Self {
        Self { source: Some((format!("{} {source}", self.name), places)), ..self }
    }
}

#[derive(Default)]
struct Load {
    threads: usize,
    /// When its last call ended, if that timed out.
    timed_out: Option<Instant>,
}

#[derive(Default)]
pub struct Lanes {
    loads: Mutex<HashMap<String, Load>>,
    sources: Turns,
    /// Only the first in each lane watches for a free thread.
    heads: Turns,
    freed: Notify,
}

/// The right to one thread, until it is dropped.
pub struct Seat {
    lanes: Arc<Lanes>,
    lane: String,
    taken: Instant,
    _source: Option<Turn>,
}

impl Lanes {
    pub async fn enter(self: &Arc<Self>, lane: Lane, progress: &Progress) -> Seat {
        let mut source = None;
        if let Some((name, places)) = &lane.source {
            let ticket = self.sources.ticket(name, *places);
            progress.set(format!("queueing behind calls with the same source (the last is {})", ticket.ahead()));
            source = Some(ticket.turn(progress).await);
        }
        let ticket = self.heads.ticket(&lane.name, 1);
        progress.set("queueing behind other calls to its cluster".to_owned());
        let _head = ticket.turn(progress).await;
        loop {
            let freed = self.freed.notified();
            if self.take_thread(&lane) {
                return Seat { lanes: self.clone(), lane: lane.name, taken: Instant::now(), _source: source };
            }
            drop(timeout(RECHECK, freed).await);
        }
    }

    fn take_thread(&self, lane: &Lane) -> bool {
        let mut loads = self.loads.lock();
        let shared: usize = loads.values().map(|load| load.threads.saturating_sub(OWN_THREADS)).sum();
        let load = loads.entry(lane.name.clone()).or_default();
        let has_room = match load.threads.checked_sub(OWN_THREADS) {
            None => true,
            Some(borrowed) => {
                load.timed_out.is_none_or(|then| then.elapsed() > PENALTY)
                    && load.threads < lane.width
                    && borrowed < 2 * SHARED_THREADS.saturating_sub(shared)
            }
        };
        load.threads += usize::from(has_room);
        has_room
    }
}

impl Seat {
    pub fn leave(self, was_unavailable: bool) {
        let timed_out = (was_unavailable && self.taken.elapsed() >= SHORTEST_TIMEOUT).then(Instant::now);
        self.lanes.loads.lock().entry(self.lane.clone()).and_modify(|load| load.timed_out = timed_out);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut loads = self.lanes.loads.lock();
        loads.entry(self.lane.clone()).and_modify(|load| load.threads -= 1);
        // Those that time out in one wave would all be forgotten before the next is let in.
        let is_awaited = |name: &str| self.lanes.heads.is_in_use(name);
        loads.retain(|name, load| load.threads > 0 || is_awaited(name));
        self.lanes.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(lanes: &Lanes, lane: &Lane) -> usize {
        std::iter::from_fn(|| lanes.take_thread(lane).then_some(())).count()
    }

    #[test]
    fn a_lane_alone_gets_its_width() {
        assert_eq!(fill(&Lanes::default(), &Lane::new("controller", None)), USUAL_WIDTH);
        assert_eq!(fill(&Lanes::default(), &Lane::of_snapshots(None)), SNAPSHOT_WIDTH);
    }

    #[test]
    fn lanes_that_hang_are_bounded_and_shut_out_nobody() {
        let lanes = Lanes::default();
        let taken = Vec::from_iter((0..50).map(|number| fill(&lanes, &Lane::new(&number.to_string(), None))));
        assert!(taken.iter().all(|threads| *threads >= OWN_THREADS), "{taken:?}");
        assert!(taken.iter().sum::<usize>() <= 50 * OWN_THREADS + SHARED_THREADS, "{taken:?}");
    }

    #[test]
    fn a_lane_that_times_out_borrows_nothing() {
        let (lanes, lane) = (Lanes::default(), Lane::new("controller", None));
        lanes.loads.lock().insert(lane.name.clone(), Load { threads: 0, timed_out: Some(Instant::now()) });
        assert_eq!(fill(&lanes, &lane), OWN_THREADS);
    }
}
