//! What the metrics call a staged volume. They are open to all, and an ID is all that it takes to
//! mount or delete a volume, so they name its claim and its image instead.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::config::Secrets;
use crate::error::{Kind, Result};
use crate::id::{ClusterId, Reference, VolumeRef, without_secret_part};
use crate::params::OWNER_KEYS;
use crate::periodic::{NextRun, PeriodicTask};
use crate::resolve::read_only::{self, AttemptedMoves, Unresolved};
use crate::session::Backend;
use crate::{node, parallel};

const TICK: Duration = Duration::from_secs(3);
const AFTER_FAILURE: Duration = Duration::from_secs(60);
const PARALLEL_CLUSTERS: usize = 8;

/// What is not known is empty.
#[derive(Clone, Default)]
struct Names {
    cluster: String,
    pool: String,
    image: String,
    claim_namespace: String,
    claim: String,
}

enum Lookup {
    Done(Names),
    Failed(Instant),
}

/// Reads each staged volume's names from Ceph once, in the background, so that no scrape waits.
#[derive(Clone)]
pub struct VolumeLabels {
    pub driver_name: String,
    by_handle: Arc<Mutex<HashMap<String, Lookup>>>,
}

impl VolumeLabels {
    pub fn start(backend: Arc<Backend>, driver_name: &str) -> Result<Self> {
        let labels = Self { driver_name: driver_name.to_owned(), by_handle: Arc::default() };
        let shared = labels.clone();
        PeriodicTask::new("labels", TICK).spawn(move || {
            if let Err(error) = shared.refresh(&backend) {
                tracing::debug!("cannot look for staged volumes: {error}");
            }
            NextRun::AfterInterval
        })?;
        Ok(labels)
    }

    pub fn of(&self, staging: &node::Staging) -> Vec<(&'static str, String)> {
        let Names { cluster, pool, image, claim_namespace, claim } =
            match self.by_handle.lock().get(staging.handle.as_str()) {
                Some(Lookup::Done(names)) => names.clone(),
                _ => Names::in_handle(staging.handle.as_str()),
            };
        vec![
            ("claim_namespace", claim_namespace),
            ("claim", claim),
            ("cluster_id", cluster),
            ("pool", pool),
            ("image", without_secret_part(&image)),
            // Images of several pools can have one name.
            ("device", staging.mapping.device.name().to_owned()),
        ]
    }

    fn refresh(&self, backend: &Backend) -> Result<()> {
        let handles: Vec<_> =
            node::stagings(&self.driver_name)?.iter().map(|staging| staging.handle.to_string()).collect();
        let mut known = self.by_handle.lock();
        known.retain(|handle, lookup| {
            handles.contains(handle) && !matches!(lookup, Lookup::Failed(time) if time.elapsed() > AFTER_FAILURE)
        });
        let mut wanted: BTreeMap<ClusterId, Vec<_>> = BTreeMap::new();
        for handle in handles.into_iter().filter(|handle| !known.contains_key(handle)) {
            if let Ok(Some(volume)) = VolumeRef::parse(&handle) {
                wanted.entry(volume.cluster().clone()).or_default().push((handle, volume));
            }
        }
        drop(known);
        parallel::map(wanted.into_values().collect(), PARALLEL_CLUSTERS, |volumes| self.look_up(backend, volumes));
        Ok(())
    }

    /// Takes the volumes of one cluster.
    fn look_up(&self, backend: &Backend, volumes: Vec<(String, VolumeRef)>) {
        let mut is_reachable = true;
        for (handle, volume) in volumes {
            let names = if is_reachable { Names::in_ceph(backend, &volume) } else { Ok(None) };
            if let Err(error) = &names {
                tracing::debug!("the metrics of {handle} lack its claim: {error}");
                is_reachable = error.kind() != Kind::Unavailable;
            }
            let lookup = names.ok().flatten().map_or_else(|| Lookup::Failed(Instant::now()), Lookup::Done);
            self.by_handle.lock().insert(handle, lookup);
        }
    }
}

impl Names {
    fn in_handle(handle: &str) -> Self {
        let (cluster, image) = match VolumeRef::parse(handle) {
            Ok(Some(Reference::Own(id))) => (id.cluster.to_string(), id.image.to_string()),
            Ok(Some(Reference::CephCsi(of_ceph_csi))) => {
                let image = of_ceph_csi.in_tree_image().map_or_else(|| of_ceph_csi.parts().1, ToString::to_string);
                (of_ceph_csi.cluster.to_string(), image)
            }
            Ok(None) => (String::new(), handle.to_owned()),
            Err(_) => Default::default(),
        };
        Self { cluster, image, ..Self::default() }
    }

    fn in_ceph(backend: &Backend, volume: &VolumeRef) -> Result<Option<Self>> {
        // Without --credentials, those of the latest request may do.
        let secrets = match backend.own_access(volume.cluster()) {
            Ok(access) if backend.config.access_with(volume.cluster(), None).is_err() => {
                Secrets::from(&access.credentials)
            }
            _ => Secrets::default(),
        };
        let found = match read_only::find_volume(backend, volume, None, &secrets, &AttemptedMoves::default()) {
            Ok(found) => found,
            // Metrics change nothing. The labels are looked up again later.
            Err(Unresolved::MoveUnfinished(unfinished)) => return Err(unfinished.to_error()),
            Err(Unresolved::Failed(error)) => return Err(error),
        };
        let Some(image) = found else { return Ok(None) };
        let [claim, claim_namespace, _] = OWNER_KEYS.map(|key| image.label(key).unwrap_or_default());
        Ok(Some(Self {
            cluster: if image.has_moved() { image.pool.cluster().id() } else { volume.cluster() }.to_string(),
            pool: image.pool.to_string(),
            image: image.name.to_string(),
            claim_namespace,
            claim,
        }))
    }
}
