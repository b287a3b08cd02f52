//! Shares one connection among all callers that use the same cluster, user and key.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cluster::Cluster;
use crate::config::{ClusterAccess, Fsid, Monitors};
use crate::error::Result;
use crate::id::ClusterId;
use crate::progress::step;

/// A connection that has been unused for this long is closed, because it probably belongs to an old key or config.
const IDLE_LIMIT: Duration = Duration::from_secs(15 * 60);

#[derive(Eq, Hash, PartialEq)]
struct ConnectionKey {
    cluster: ClusterId,
    aliases: Vec<ClusterId>,
    monitors: Monitors,
    fsid: Option<Fsid>,
    credentials: [u8; 32],
}

/// One attempt to connect. Callers that arrive during an attempt share its outcome, so no caller waits for more than
/// one timeout.
type Attempt = Arc<OnceLock<Result<Arc<Cluster>>>>;

struct CachedConnection {
    attempt: Attempt,
    last_used: Instant,
}

#[derive(Default)]
pub struct Connections(Mutex<HashMap<ConnectionKey, CachedConnection>>);

impl Connections {
    /// Returns the shared connection. Connects first if there is no connection, or if the connection must be replaced.
    pub fn get(&self, access: &ClusterAccess) -> Result<Arc<Cluster>> {
        step(format_args!("connecting to cluster \"{}\" at {}", access.cluster.id, access.cluster.monitors));
        self.attempt(access).get_or_init(|| Cluster::connect(access).map(Arc::new)).clone()
    }

    fn attempt(&self, access: &ClusterAccess) -> Attempt {
        let key = ConnectionKey {
            cluster: access.cluster.id.clone(),
            aliases: access.cluster.aliases.clone(),
            monitors: access.cluster.monitors.clone(),
            fsid: access.cluster.fsid.clone(),
            credentials: access.credentials.fingerprint(),
        };
        let mut entries = self.0.lock();
        let entry = entries
            .entry(key)
            .or_insert_with(|| CachedConnection { attempt: Arc::default(), last_used: Instant::now() });
        entry.last_used = Instant::now();
        let must_replace = match entry.attempt.get() {
            Some(Ok(cluster)) => cluster.needs_reconnect(),
            Some(Err(_)) => true,
            None => false,
        };
        // The old attempt is kept until the function returns, so that its connection is not closed under the mutex.
        let _replaced = if must_replace { Some(std::mem::take(&mut entry.attempt)) } else { None };
        let attempt = entry.attempt.clone();

        let idle: Vec<_> = entries.extract_if(|_, entry| entry.last_used.elapsed() > IDLE_LIMIT).collect();
        // Closing a connection to a dead cluster can block, so the mutex is released first.
        drop(entries);
        if !idle.is_empty() {
            // If the thread cannot start, the connections are closed on this thread.
            let _ = std::thread::Builder::new().spawn(move || drop(idle));
        }
        attempt
    }
}
