//! Which of a cluster's clients still answer for some image.
//!
//! Only an admin may ask the monitors for their sessions, so this asks every image's watchers.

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

/// Well below the 30 s after which Ceph forgets a watcher.
const FRESH_FOR: Duration = Duration::from_secs(15);
const THREADS: usize = 16;

/// When it began, and who answered.
#[derive(Default)]
pub(in crate::ceph) struct Census(Mutex<Option<(Instant, BTreeSet<ClientId>)>>);

impl Cluster {
    /// Whether the client has answered within the last seconds, in any pool that this user can read.
    pub fn hears_from(self: &Arc<Self>, client: ClientId) -> CephResult<bool> {
        let (asked, mut latest) = (Instant::now(), self.census.0.lock());
        if latest.as_ref().is_none_or(|(began, _)| *began + FRESH_FOR < asked) {
            *latest = Some((Instant::now(), self.take_census()?));
        }
        Ok(latest.as_ref().is_some_and(|(_, answered)| answered.contains(&client)))
    }

    fn take_census(self: &Arc<Self>) -> CephResult<BTreeSet<ClientId>> {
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

    pub fn namespaces_of(self: &Arc<Self>, pool: &str) -> CephResult<Vec<Pool>> {
        let Some(whole) = Pool::by_name(self, pool, &Namespace::default())? else { return Ok(Vec::new()) };
        let listed = whole.read_omap_prefix("rbd_namespace", "name_", "list the namespaces").if_present();
        let listed = if_readable(listed)?.unwrap_or_default().into_keys().filter_map(|name| Namespace::new(&name).ok());
        // A user who is confined to a namespace cannot list them.
        let used: Vec<Namespace> = self.marked.lock().iter().map(|(_, namespace, _)| namespace.clone()).collect();
        let all: BTreeSet<Namespace> = listed.chain(used).chain([Namespace::default()]).collect();
        all.iter().filter_map(|namespace| Pool::by_number(self, whole.number(), namespace).transpose()).collect()
    }
}

/// A pool that is closed to this user, or is not for images, has none.
pub fn if_readable<T: Default>(read: CephResult<T>) -> CephResult<T> {
    match read {
        Err(cause) if matches!(cause.errno, Errno::PERM | Errno::ACCESS | Errno::OPNOTSUPP) => Ok(T::default()),
        other => other,
    }
}
