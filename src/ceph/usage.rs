//! What the monitors know of the pools' fill.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::cluster::Cluster;
use super::pool::Pool;
use crate::error::{Result, bail};
use crate::id::PoolNumber;

#[derive(Deserialize)]
pub struct PoolStatus {
    pool_id: u32,
    pub pool_name: String,
    flags_names: String,
    /// Zero for none.
    pub quota_max_bytes: u64,
    pub quota_max_objects: u64,
    application_metadata: BTreeMap<String, IgnoredAny>,
}

impl PoolStatus {
    pub fn number(&self) -> PoolNumber {
        PoolNumber(self.pool_id)
    }

    pub fn is_full(&self) -> bool {
        self.flags_names.split(',').any(|flag| flag == "full")
    }

    pub fn is_for_rbd(&self) -> bool {
        self.application_metadata.contains_key("rbd")
    }
}

#[derive(Deserialize)]
pub struct PoolFill {
    /// Before replication or erasure coding, as `max_avail` is.
    pub stored: u64,
    pub objects: u64,
    pub max_avail: u64,
}

#[derive(Deserialize)]
struct Report {
    pools: Vec<FillEntry>,
}

#[derive(Deserialize)]
struct FillEntry {
    id: u32,
    stats: PoolFill,
}

impl Cluster {
    pub fn pool_statuses(&self) -> Result<Vec<PoolStatus>> {
        self.monitor_command(&json!({"prefix": "osd pool ls", "detail": "detail", "format": "json"}))
    }

    /// These figures come from the mgr, so they lag by seconds and lack a pool that it has not seen.
    pub fn pool_fills(&self) -> Result<BTreeMap<PoolNumber, PoolFill>> {
        let report: Report = self.monitor_command(&json!({"prefix": "df", "format": "json"}))?;
        Ok(report.pools.into_iter().map(|entry| (PoolNumber(entry.id), entry.stats)).collect())
    }
}

impl Pool {
    /// For work that would hang on a full pool, or fail with another reason.
    pub fn ensure_not_full(&self, data_pool: Option<PoolNumber>) -> Result<()> {
        let is_meant = |number| number == self.number() || Some(number) == data_pool;
        match self.cluster().pool_statuses()?.iter().find(|status| is_meant(status.number()) && status.is_full()) {
            Some(full) => bail!(Exhausted, "pool {} is full or has reached its quota", full.pool_name),
            None => Ok(()),
        }
    }
}
