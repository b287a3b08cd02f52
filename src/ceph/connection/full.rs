//! Finds out whether a pool is full, without a report on the whole cluster while it is not.
//!
//! librados has the flag in its OSD map, and shows it only by holding writes back. So a write that changes nothing is
//! sent, and the monitors are asked only if that is held.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::usage::PoolStatus;
use crate::ceph::error::CephResult;
use crate::ceph::pool::{Pool, WhenFull};
use crate::ceph::rados::object::WriteOp;
use crate::error::{Result, bail};
use crate::id::PoolNumber;

const HELD_AFTER: Duration = Duration::from_secs(1);

pub enum PoolState {
    Writable,
    /// With its name.
    Full(String),
    Deleted,
}

impl PoolState {
    pub fn among(statuses: &[PoolStatus], number: PoolNumber) -> Self {
        match statuses.iter().find(|status| status.number() == number) {
            Some(status) if status.is_full() => Self::Full(status.pool_name.clone()),
            Some(_) => Self::Writable,
            None => Self::Deleted,
        }
    }
}

impl Pool {
    /// Of this pool or another of its cluster.
    pub fn state_of(&self, number: PoolNumber) -> Result<PoolState> {
        let Some(pool) = Self::open(self.cluster(), number, self.namespace(), WhenFull::Wait)? else {
            return Ok(PoolState::Deleted);
        };
        let (sender, answer) = mpsc::channel();
        // It ends with the OSDs' timeout. If it cannot start, the monitors are asked.
        let _ = thread::Builder::new().spawn(move || sender.send(pool.write_nothing()));
        if answer.recv_timeout(HELD_AFTER).is_ok() {
            return Ok(PoolState::Writable);
        }
        Ok(PoolState::among(&self.cluster().pool_statuses()?, number))
    }

    fn write_nothing(&self) -> CephResult<()> {
        WriteOp::new().assert_exists().set_xattr("never", "")?.send(self, c"rbd-csi.never");
        Ok(())
    }

    /// For work that would hang on a full pool, or fail with another reason. In doubt, the work goes ahead.
    pub fn ensure_not_full(&self, data_pool: Option<PoolNumber>) -> Result<()> {
        for number in [self.number()].into_iter().chain(data_pool) {
            match self.state_of(number) {
                Ok(PoolState::Full(name)) => bail!(Exhausted, "pool {name} is full or has reached its quota"),
                Ok(_) => {}
                Err(error) => tracing::warn!("cannot tell whether a pool is full: {error}"),
            }
        }
        Ok(())
    }
}
