//! ListVolumes and ControllerGetVolume.

use std::collections::{BTreeSet, HashMap};

use super::{Page, PageRequest, State, Stored, Volume, Volumes};
use crate::ceph::{Features, PoolStatus};
use crate::config::Secrets;
use crate::error::Result;
use crate::legacy::VolumeRef;

pub struct Report {
    pub volume: Volume,
    /// What is wrong, if anything is.
    pub trouble: Option<String>,
    /// The nodes that have it staged. Only a report on one volume has them.
    pub nodes: BTreeSet<String>,
}

impl Volumes {
    pub fn list(&self, request: &PageRequest) -> Result<Page<Report>> {
        let mut pools = HashMap::new();
        self.page(request, &Secrets::default(), |session, stored| {
            if stored.state() != Some(State::Live) {
                return Ok(Vec::new());
            }
            let cluster = session.cluster.id();
            if !pools.contains_key(cluster) {
                pools.insert(cluster.clone(), session.cluster.pool_statuses()?);
            }
            let trouble = pools.get(cluster).and_then(|pools| trouble(stored, pools));
            Ok(vec![(String::new(), Report { volume: stored.volume()?, trouble, nodes: BTreeSet::new() })])
        })
    }

    pub fn report(&self, id: &VolumeRef) -> Result<Report> {
        let (session, stored) = self.backend.live_volume(id, None, &Secrets::default())?;
        let (volume, trouble) = (stored.volume()?, trouble(&stored, &session.cluster.pool_statuses()?));
        let nodes = stored.users(&stored.peek()?)?.into_iter().filter_map(|user| user.node).collect();
        Ok(Report { volume, trouble, nodes })
    }
}

fn trouble(stored: &Stored, pools: &[PoolStatus]) -> Option<String> {
    for number in [stored.pool.number()].into_iter().chain(stored.header.data_pool) {
        match pools.iter().find(|pool| pool.number() == number) {
            None => return Some(format!("its data pool, number {}, has been deleted", number.0)),
            Some(pool) if pool.is_full() => {
                return Some(format!("pool {} is full or at its quota, so writes wait", pool.pool_name));
            }
            Some(_) => {}
        }
    }
    if stored.header.features.contains(Features::NON_PRIMARY) {
        return Some(
            "it is the secondary copy of a mirrored image, and cannot be used until it is promoted".to_owned(),
        );
    }
    stored
        .header
        .bad_object_map
        .then(|| format!("its object map is invalid; run `rbd object-map rebuild {}/{}`", stored.pool, stored.name))
}
