//! Finds the labels that identify a staged volume in the metrics. Anybody can read the metrics, and a volume ID is
//! enough to mount or delete the volume, so the labels name the PersistentVolumeClaim and the image instead of the ID.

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

/// How often the node is searched for newly staged volumes.
const SCAN_INTERVAL: Duration = Duration::from_secs(3);
/// How long it takes until a failed lookup is repeated.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
const PARALLEL_CLUSTERS: usize = 8;

/// The values of a volume's labels. An unknown value is an empty string.
#[derive(Clone, Default)]
struct LabelValues {
    cluster: String,
    pool: String,
    image: String,
    claim_namespace: String,
    claim: String,
}

enum Lookup {
    Done(LabelValues),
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
        PeriodicTask::new("labels", SCAN_INTERVAL).spawn(move || {
            if let Err(error) = shared.refresh(&backend) {
                tracing::debug!("cannot look for staged volumes: {error}");
            }
            NextRun::AfterInterval
        })?;
        Ok(labels)
    }

    /// Returns the volume's labels. Until a lookup has succeeded, they contain only what the volume handle reveals.
    pub fn of(&self, staging: &node::StagedVolume) -> Vec<(&'static str, String)> {
        let names = match self.by_handle.lock().get(staging.handle.as_str()) {
            Some(Lookup::Done(names)) => names.clone(),
            _ => LabelValues::in_handle(staging.handle.as_str()),
        };
        let LabelValues { cluster, pool, image, claim_namespace, claim } = names;
        vec![
            ("claim_namespace", claim_namespace),
            ("claim", claim),
            ("cluster_id", cluster),
            ("pool", pool),
            ("image", without_secret_part(&image)),
            // The device keeps two volumes apart if their images have the same name in different pools.
            ("device", staging.mapping.device.name().to_owned()),
        ]
    }

    fn refresh(&self, backend: &Backend) -> Result<()> {
        let handles: Vec<_> =
            node::staged_volumes(&self.driver_name)?.iter().map(|staging| staging.handle.to_string()).collect();
        let mut known = self.by_handle.lock();
        known.retain(|handle, lookup| {
            let is_due_for_retry = matches!(lookup, Lookup::Failed(time) if time.elapsed() > RETRY_INTERVAL);
            handles.contains(handle) && !is_due_for_retry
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

    /// Looks up the labels of volumes that are all in one cluster. If the cluster is unreachable, the remaining lookups
    /// are recorded as failed without being tried.
    fn look_up(&self, backend: &Backend, volumes: Vec<(String, VolumeRef)>) {
        let mut is_reachable = true;
        for (handle, volume) in volumes {
            let mut found = None;
            if is_reachable {
                match LabelValues::in_ceph(backend, &volume) {
                    Ok(names) => found = names,
                    Err(error) => {
                        tracing::debug!("the metrics of {handle} lack its claim: {error}");
                        is_reachable = error.kind() != Kind::Unavailable;
                    }
                }
            }
            let lookup = match found {
                Some(names) => Lookup::Done(names),
                None => Lookup::Failed(Instant::now()),
            };
            self.by_handle.lock().insert(handle, lookup);
        }
    }
}

impl LabelValues {
    fn in_handle(handle: &str) -> Self {
        let (cluster, image) = match VolumeRef::parse(handle) {
            Ok(Some(Reference::Own(id))) => (id.cluster.to_string(), id.image.to_string()),
            Ok(Some(Reference::CephCsi(of_ceph_csi))) => {
                let image = match of_ceph_csi.in_tree_image() {
                    Some(image) => image.to_string(),
                    None => of_ceph_csi.parts().1,
                };
                (of_ceph_csi.cluster.to_string(), image)
            }
            Ok(None) => (String::new(), handle.to_owned()),
            Err(_) => Default::default(),
        };
        Self { cluster, image, ..Self::default() }
    }

    fn in_ceph(backend: &Backend, volume: &VolumeRef) -> Result<Option<Self>> {
        // Without --credentials, the credentials of the latest request may work.
        let secrets = match backend.own_access(volume.cluster()) {
            Ok(access) if backend.config.access_with(volume.cluster(), None).is_err() => {
                Secrets::from(&access.credentials)
            }
            _ => Secrets::default(),
        };
        let found = match read_only::find_volume(backend, volume, None, &secrets, &AttemptedMoves::default()) {
            Ok(found) => found,
            // A lookup for metrics must not finish the move. The labels are looked up again later.
            Err(Unresolved::MoveUnfinished(unfinished)) => return Err(unfinished.to_error()),
            Err(Unresolved::Failed(error)) => return Err(error),
        };
        let Some(image) = found else { return Ok(None) };
        let [claim, claim_namespace, _] = OWNER_KEYS.map(|key| image.label(key).unwrap_or_default());
        let cluster = if image.has_moved() { image.pool.cluster().id() } else { volume.cluster() };
        Ok(Some(Self {
            cluster: cluster.to_string(),
            pool: image.pool.to_string(),
            image: image.name.to_string(),
            claim_namespace,
            claim,
        }))
    }
}
