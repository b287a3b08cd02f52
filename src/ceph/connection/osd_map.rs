//! Brings a connection's OSD map, and with it the list of pools, up to date.
//!
//! librados waits for the monitors without a timeout in this call. So one thread makes the call, and the callers wait
//! for that thread with a timeout.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ceph::rados as sys;
use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;

use super::cluster::Cluster;
use crate::ceph::error::{CephError, CephResult};

const TIMEOUT: Duration = Duration::from_secs(15);
const ACTION: &str = "get the latest OSD map from the monitors";

#[derive(Default)]
pub(in crate::ceph) struct MapRequests {
    counts: Mutex<Counts>,
    progressed: Condvar,
}

#[derive(Default)]
struct Counts {
    asked: u64,
    answered: u64,
    /// The status that librados returned for the last answer.
    status: i32,
    has_thread: bool,
}

impl Cluster {
    /// Waits until the connection has an OSD map that is at least as new as this call.
    pub fn refresh_pools(self: &Arc<Self>) -> CephResult<()> {
        let MapRequests { counts, progressed } = &self.map_requests;
        let mut counts = counts.lock();
        counts.asked += 1;
        let request_number = counts.asked;
        if !counts.has_thread {
            let cluster = self.clone();
            let started = thread::Builder::new().name("osd map".to_owned()).spawn(move || cluster.answer_requests());
            started.map_err(|_| CephError::new(Errno::AGAIN, ACTION))?;
            counts.has_thread = true;
        }
        progressed.wait_while_for(&mut counts, |counts| counts.answered < request_number, TIMEOUT);
        let status = if counts.answered < request_number { -libc::ETIMEDOUT } else { counts.status };
        self.check(status, ACTION)?;
        Ok(())
    }

    fn answer_requests(&self) {
        let MapRequests { counts: shared, progressed } = &self.map_requests;
        let mut counts = shared.lock();
        while counts.answered < counts.asked {
            let asked = counts.asked;
            drop(counts);
            // SAFETY: the handle is connected.
            let status = unsafe { sys::rados_wait_for_latest_osdmap(self.raw()) };
            counts = shared.lock();
            counts.answered = asked;
            counts.status = status;
            progressed.notify_all();
        }
        counts.has_thread = false;
    }
}
