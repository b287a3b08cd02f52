//! `topologyConstrainedPools`: which pool serves which zone.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{Strings, subset};
use crate::error::{Result, ensure, error};
use crate::id::PoolName;

pub const KEY: &str = "topologyConstrainedPools";
pub const MAX_BYTES: usize = 256 << 10;
const MAX_POOLS: usize = 256;
const MAX_SEGMENTS: usize = 16;
/// Kubernetes sends one for each node, if a label is the node's own.
const MAX_LOCATIONS: usize = 10_000;

#[derive(Clone, Debug)]
pub struct Placement {
    pub pool: PoolName,
    pub data_pool: Option<PoolName>,
    /// By the labels' short names. Empty for the class's plain `pool`.
    segments: Strings,
}

/// Where the orchestrator wants a new volume.
#[derive(Debug, Default)]
pub struct Requirement {
    pub preferred: Vec<Strings>,
    pub requisite: Vec<Strings>,
}

/// `zone`, of `topology.kubernetes.io/zone`.
pub fn label_name(label: &str) -> &str {
    label.rsplit_once('/').map_or(label, |(_, name)| name)
}

impl Placement {
    pub fn anywhere(pool: PoolName, data_pool: Option<PoolName>) -> Self {
        Self { pool, data_pool, segments: Strings::new() }
    }

    /// The part of `location` that this placement asks for, if it has all of that.
    fn within(&self, location: &Strings) -> Option<Strings> {
        let find = |(name, value): (&String, &String)| {
            location.iter().find(|(key, found)| label_name(key) == name && *found == value)
        };
        self.segments.iter().map(|segment| find(segment).map(|(key, value)| (key.clone(), value.clone()))).collect()
    }
}

impl Requirement {
    /// The placement for a new volume, and the topology that it can be used in.
    pub fn choose<'a>(&self, placements: &'a [Placement]) -> Result<(&'a Placement, Strings)> {
        let count = self.preferred.len().max(self.requisite.len());
        ensure!(
            count <= MAX_LOCATIONS,
            Invalid,
            "the request lists {count} topologies, and the limit is {MAX_LOCATIONS}"
        );
        let (plain, constrained): (Vec<_>, Vec<_>) =
            placements.iter().partition(|placement| placement.segments.is_empty());
        let mut locations = self.preferred.iter().chain(&self.requisite).peekable();
        if constrained.is_empty() || locations.peek().is_none() {
            let missing = || error!(Invalid, "the request names no topology, so parameter pool is required");
            return Ok((plain.first().ok_or_else(missing)?, Strings::new()));
        }
        // Only the labels that some entry asks for tell two locations apart.
        let labels = BTreeSet::from_iter(constrained.iter().flat_map(|it| it.segments.keys().map(String::as_str)));
        let mut tried = BTreeSet::new();
        let found = locations.find_map(|location| {
            let location = &subset(location, |key| labels.contains(label_name(key)));
            tried.insert(location.clone()).then_some(())?;
            constrained.iter().find_map(|placement| Some((*placement, placement.within(location)?)))
        });
        found.ok_or_else(|| {
            error!(
                Exhausted,
                "no entry of {KEY} is in the topology {:?}; add one",
                Vec::from_iter(self.preferred.iter().chain(&self.requisite).take(10))
            )
        })
    }

    pub fn admits(&self, topology: &Strings) -> bool {
        let contains = |location: &Strings| topology.iter().all(|(key, value)| location.get(key) == Some(value));
        self.requisite.is_empty() || self.requisite.iter().any(contains)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Entry {
    pool_name: String,
    #[serde(default)]
    data_pool: Option<String>,
    domain_segments: Vec<Segment>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Segment {
    domain_label: String,
    value: String,
}

pub fn parse(text: &str) -> Result<Vec<Placement>> {
    let entries: Vec<Entry> =
        serde_json::from_str(text).map_err(|cause| error!(Invalid, "not a JSON list of pools: {cause}"))?;
    ensure!(entries.len() <= MAX_POOLS, Invalid, "it lists {} pools, and the limit is {MAX_POOLS}", entries.len());
    let placement = |entry: Entry| {
        let count = entry.domain_segments.len();
        ensure!(count <= MAX_SEGMENTS, Invalid, "a pool has {count} domainSegments, and the limit is {MAX_SEGMENTS}");
        ensure!(!entry.domain_segments.is_empty(), Invalid, "pool {:?} has no domainSegments", entry.pool_name);
        Ok(Placement {
            pool: PoolName::new(&entry.pool_name)?,
            data_pool: entry.data_pool.filter(|name| !name.is_empty()).as_deref().map(PoolName::new).transpose()?,
            segments: entry
                .domain_segments
                .into_iter()
                .map(|segment| (label_name(&segment.domain_label).to_owned(), segment.value))
                .collect(),
        })
    };
    entries.into_iter().map(placement).collect()
}
