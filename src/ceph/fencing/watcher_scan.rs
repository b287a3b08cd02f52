//! Finds out which clients of a cluster still answer as the watcher of some image.
//!
//! Only an administrator may ask the monitors for their sessions, so this module notifies the watchers of every image.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;

use crate::ceph::connection::cluster::{ClientId, Cluster};
use crate::ceph::error::{Absent, CephResult};
use crate::ceph::pool::Pool;
use crate::id::Namespace;
use crate::parallel;

/// How long the result of a scan is reused. This is well below the 30 s after which Ceph forgets a watcher.
const FRESH_FOR: Duration = Duration::from_secs(15);
const THREADS: usize = 16;

/// The start time of the latest scan, and the clients that answered during that scan.
#[derive(Default)]
pub(in crate::ceph) struct WatcherScan(Mutex<Option<(Instant, BTreeSet<ClientId>)>>);

impl Cluster {
    /// Returns true if the client has recently answered as the watcher of an image, in any pool that this user can
    /// read.
    pub fn is_client_answering(self: &Arc<Self>, client: ClientId) -> CephResult<bool> {
        let asked_at = Instant::now();
        let mut latest = self.watcher_scan.0.lock();
        if let Some((started_at, answered)) = &*latest
            && *started_at + FRESH_FOR >= asked_at
        {
            return Ok(answered.contains(&client));
        }

        let started_at = Instant::now();
        let answered = self.scan_watchers()?;
        let has_answered = answered.contains(&client);
        *latest = Some((started_at, answered));
        Ok(has_answered)
    }

    fn scan_watchers(self: &Arc<Self>) -> CephResult<BTreeSet<ClientId>> {
        let mut answered = BTreeSet::new();
        for name in self.pool_names()? {
            for pool in self.namespaces_of(&name)? {
                let images = if_readable(pool.images().collect::<CephResult<Vec<_>>>())?;
                for clients in parallel::map(images, THREADS, |(_, id)| pool.answering_watchers(&id)) {
                    answered.extend(if_readable(clients)?);
                }
            }
        }
        Ok(answered)
    }

    /// Opens each known RADOS namespace of a pool, including the default namespace.
    pub fn namespaces_of(self: &Arc<Self>, pool: &str) -> CephResult<Vec<Pool>> {
        let Some(whole) = Pool::by_name(self, pool, &Namespace::default())? else { return Ok(Vec::new()) };
        let listed = whole.read_omap_prefix("rbd_namespace", "name_", "list the namespaces").if_present();
        let mut namespaces = BTreeSet::from([Namespace::default()]);
        for name in if_readable(listed)?.unwrap_or_default().keys() {
            if let Ok(namespace) = Namespace::new(name) {
                namespaces.insert(namespace);
            }
        }
        // A user who is confined to a namespace cannot list namespaces, so add those that this connection has used.
        for (_, namespace, _) in self.trash_attributes_set.lock().iter() {
            namespaces.insert(namespace.clone());
        }

        let mut pools = Vec::new();
        for namespace in &namespaces {
            if let Some(pool) = Pool::by_number(self, whole.number(), namespace)? {
                pools.push(pool);
            }
        }
        Ok(pools)
    }
}

/// Turns a failed read into an empty result if this user may not read the pool, or if the pool cannot hold images.
pub fn if_readable<T: Default>(read: CephResult<T>) -> CephResult<T> {
    match read {
        Err(cause) if matches!(cause.errno, Errno::PERM | Errno::ACCESS | Errno::OPNOTSUPP) => Ok(T::default()),
        other => other,
    }
}
