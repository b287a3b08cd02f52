//! Asks each cluster's monitors from time to time whether they are there.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Context, Result};
use crate::id::ClusterId;
use crate::session::Backend;

const TICK: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(10);

/// Has an entry for each cluster that a thread follows: `None` until there is an answer.
#[derive(Clone, Default)]
pub struct Reachability(Arc<Mutex<BTreeMap<ClusterId, Option<bool>>>>);

impl Reachability {
    pub fn start(backend: Arc<Backend>) -> Result<Self> {
        let reachability = Self::default();
        let shared = reachability.clone();
        let tick = move || {
            loop {
                backend.config.cluster_ids().into_iter().for_each(|cluster| shared.follow(&backend, cluster));
                thread::sleep(TICK);
            }
        };
        thread::Builder::new().name("reachability".to_owned()).spawn(tick).context("start probing the clusters")?;
        Ok(reachability)
    }

    /// Leaves out the clusters that there are no credentials for.
    pub fn by_cluster(&self) -> Vec<(ClusterId, bool)> {
        self.0.lock().iter().filter_map(|(cluster, answered)| Some((cluster.clone(), (*answered)?))).collect()
    }

    /// Each cluster has its own thread, so that a dead one hides no other.
    fn follow(&self, backend: &Arc<Backend>, cluster: ClusterId) {
        let mut followed = self.0.lock();
        if followed.contains_key(&cluster) || backend.own_access(&cluster).is_err() {
            return;
        }
        let (shared, backend, id) = (self.0.clone(), backend.clone(), cluster.clone());
        let probe = move || {
            while let Ok(access) = backend.own_access(&id) {
                let answer = backend.connect_with(access).and_then(|session| session.cluster.monitor_map());
                let before = shared.lock().insert(id.clone(), Some(answer.is_ok())).flatten();
                if let Err(error) = answer
                    && before != Some(false)
                {
                    tracing::warn!("cluster \"{id}\" is out of reach: {error}");
                }
                thread::sleep(INTERVAL);
            }
            shared.lock().remove(&id);
        };
        if thread::Builder::new().name("reachability".to_owned()).spawn(probe).is_ok() {
            followed.insert(cluster, None);
        }
    }
}
