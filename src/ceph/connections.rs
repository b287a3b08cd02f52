//! Shares connections per cluster, user and key.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::cluster::Cluster;
use crate::config::{Access, Fsid, Monitors};
use crate::error::{Error, Result};
use crate::id::ClusterId;
use crate::progress::{lock, step};

/// After this long unused, a connection is taken to belong to an old key or config.
const IDLE_LIMIT: Duration = Duration::from_secs(15 * 60);

#[derive(Eq, Hash, PartialEq)]
struct Key {
    cluster: ClusterId,
    monitors: Monitors,
    fsid: Option<Fsid>,
    credentials: [u8; 32],
}

#[derive(Default)]
enum Slot {
    #[default]
    Empty,
    Connected(Arc<Cluster>),
    Failed(Error, Instant),
}

struct Entry {
    /// Locked while connecting, which holds up the callers of this cluster only.
    slot: Arc<Mutex<Slot>>,
    last_used: Instant,
}

#[derive(Default)]
pub struct Connections(Mutex<HashMap<Key, Entry>>);

impl Connections {
    pub fn get(&self, access: &Access) -> Result<Arc<Cluster>> {
        let asked = Instant::now();
        step(format_args!("connecting to cluster \"{}\" at {}", access.cluster.id, access.cluster.monitors));
        let slot = self.slot(access);
        let mut slot = lock(&slot);
        match &*slot {
            Slot::Connected(cluster) if !cluster.is_spent() => return Ok(cluster.clone()),
            // Those who queued behind an attempt share its failure, and do not each wait it out.
            Slot::Failed(error, ended) if *ended > asked => return Err(error.clone()),
            _ => {}
        }
        let outcome = Cluster::connect(access).map(Arc::new);
        *slot = match &outcome {
            Ok(cluster) => Slot::Connected(cluster.clone()),
            Err(error) => Slot::Failed(error.clone(), Instant::now()),
        };
        outcome
    }

    fn slot(&self, access: &Access) -> Arc<Mutex<Slot>> {
        let key = Key {
            cluster: access.cluster.id.clone(),
            monitors: access.cluster.monitors.clone(),
            fsid: access.cluster.fsid.clone(),
            credentials: access.credentials.fingerprint(),
        };
        let mut entries = lock(&self.0);
        let entry = entries.entry(key).or_insert_with(|| Entry { slot: Arc::default(), last_used: Instant::now() });
        entry.last_used = Instant::now();
        let slot = entry.slot.clone();

        let idle: Vec<_> = entries.extract_if(|_, entry| entry.last_used.elapsed() > IDLE_LIMIT).collect();
        if !idle.is_empty() {
            // Closing a connection to a dead cluster can block. If no thread starts, it closes here.
            drop(entries);
            let _ = std::thread::Builder::new().spawn(move || drop(idle));
        }
        slot
    }
}
