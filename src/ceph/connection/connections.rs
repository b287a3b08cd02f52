//! Shares connections per cluster, user and key.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cluster::Cluster;
use crate::config::{Access, Fsid, Monitors};
use crate::error::Result;
use crate::id::ClusterId;
use crate::progress::step;

/// After this long unused, a connection is taken to belong to an old key or config.
const IDLE_LIMIT: Duration = Duration::from_secs(15 * 60);

#[derive(Eq, Hash, PartialEq)]
struct Key {
    cluster: ClusterId,
    aliases: Vec<ClusterId>,
    monitors: Monitors,
    fsid: Option<Fsid>,
    credentials: [u8; 32],
}

/// Those who come while it is under way share its outcome, so nobody waits out more than one.
type Attempt = Arc<OnceLock<Result<Arc<Cluster>>>>;

struct Entry {
    attempt: Attempt,
    last_used: Instant,
}

#[derive(Default)]
pub struct Connections(Mutex<HashMap<Key, Entry>>);

impl Connections {
    pub fn get(&self, access: &Access) -> Result<Arc<Cluster>> {
        step(format_args!("connecting to cluster \"{}\" at {}", access.cluster.id, access.cluster.monitors));
        self.attempt(access).get_or_init(|| Cluster::connect(access).map(Arc::new)).clone()
    }

    fn attempt(&self, access: &Access) -> Attempt {
        let key = Key {
            cluster: access.cluster.id.clone(),
            aliases: access.cluster.aliases.clone(),
            monitors: access.cluster.monitors.clone(),
            fsid: access.cluster.fsid.clone(),
            credentials: access.credentials.fingerprint(),
        };
        let mut entries = self.0.lock();
        let entry = entries.entry(key).or_insert_with(|| Entry { attempt: Arc::default(), last_used: Instant::now() });
        entry.last_used = Instant::now();
        let is_over =
            entry.attempt.get().is_some_and(|outcome| outcome.as_ref().map_or(true, |cluster| cluster.is_spent()));
        let _replaced = is_over.then(|| std::mem::take(&mut entry.attempt));
        let attempt = entry.attempt.clone();

        let idle: Vec<_> = entries.extract_if(|_, entry| entry.last_used.elapsed() > IDLE_LIMIT).collect();
        // Closing a connection to a dead cluster can block.
        drop(entries);
        if !idle.is_empty() {
            // If no thread starts, they close here.
            let _ = std::thread::Builder::new().spawn(move || drop(idle));
        }
        attempt
    }
}
