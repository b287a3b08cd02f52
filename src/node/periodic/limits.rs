//! Keeps the kernel's limits on krbd devices in step with their volumes' records.
//!
//! No call reaches the node when a volume's limits change, so it reads the records from time to
//! time. With Ceph out of reach, the last limits stay.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::{Credentials, Secrets};
use crate::error::{Context, Kind, Result};
use crate::host::mapping::{Mapping, Mounter};
use crate::host::mount::MountTable;
use crate::id::{ClusterId, VolumeRef};
use crate::node::handle::Handle;
use crate::node::volume_mount::{Staging, VolumeMount, stagings};
use crate::periodic::{NextRun, PeriodicTask};
use crate::resolve::finishing;
use crate::session::Backend;
use crate::store::VolumeImage;

#[derive(Clone)]
pub struct LimitKeeper {
    backend: Arc<Backend>,
    driver_name: String,
    /// What each volume was staged with. After a restart the config's must do.
    credentials: Arc<Mutex<HashMap<String, Credentials>>>,
    warned: Arc<Mutex<HashSet<String>>>,
}

/// The other mounters leave limits to librbd.
pub fn apply(image: &VolumeImage, mapping: &Mapping) -> Result<()> {
    match &image.record {
        Some(record) if mapping.mounter == Mounter::Krbd => {
            record.limits.throttle(image.header.size).apply(&mapping.front()?)
        }
        _ => Ok(()),
    }
}

impl LimitKeeper {
    pub fn start(backend: Arc<Backend>, driver_name: &str, interval: Duration) -> Result<Self> {
        let keeper =
            Self { backend, driver_name: driver_name.to_owned(), credentials: Arc::default(), warned: Arc::default() };
        let shared = keeper.clone();
        PeriodicTask::new("limits", interval).delayed().spawn(move || {
            if let Err(error) = shared.refresh_all() {
                tracing::warn!("cannot refresh the limits: {error}");
            }
            NextRun::AfterInterval
        })?;
        Ok(keeper)
    }

    pub fn remember(&self, handle: &Handle, credentials: &Credentials) {
        self.credentials.lock().insert(handle.to_string(), credentials.clone());
    }

    pub fn forget(&self, handle: &Handle) {
        self.credentials.lock().remove(handle.as_str());
        self.warned.lock().remove(handle.as_str());
    }

    /// Says whether the cluster's other volumes are worth trying.
    fn refresh(&self, handle: &Handle) -> bool {
        let Err(error) = self.apply_record(handle) else { return true };
        // What is missing stays missing, so once is enough.
        if !matches!(error.kind(), Kind::Unauthenticated | Kind::Precondition)
            || self.warned.lock().insert(handle.to_string())
        {
            tracing::warn!("changes to the limits of {handle} do not reach this node: {error}");
        }
        error.kind() != Kind::Unavailable
    }

    fn refresh_all(&self) -> Result<()> {
        let mut by_cluster: BTreeMap<ClusterId, Vec<Handle>> = BTreeMap::new();
        for Staging { handle, .. } in stagings(&self.driver_name)? {
            if let Ok(Some(volume)) = VolumeRef::parse(handle.as_str()) {
                by_cluster.entry(volume.cluster().clone()).or_default().push(handle);
            }
        }
        thread::scope(|scope| {
            for handles in by_cluster.values() {
                // One failure usually means that the whole cluster would fail, each in its time.
                let refresh = || handles.iter().all(|handle| self.refresh(handle));
                thread::Builder::new().spawn_scoped(scope, refresh).context("start a thread")?;
            }
            Ok(())
        })
    }

    /// On a thread of its own, so that the caller does not depend on Ceph.
    pub fn refresh_soon(&self, handle: Handle) {
        let keeper = self.clone();
        let _ = thread::Builder::new().spawn(move || keeper.refresh(&handle));
    }

    fn apply_record(&self, handle: &Handle) -> Result<()> {
        let Ok(Some(volume)) = VolumeRef::parse(handle.as_str()) else { return Ok(()) };
        if krbd_mappings(handle)?.is_empty() {
            return Ok(());
        }
        let secrets = self.credentials.lock().get(handle.as_str()).map(Secrets::from).unwrap_or_default();
        let Some(image) = finishing::find_managed_volume(&self.backend, &volume, &secrets)? else { return Ok(()) };
        // Looked up again: during a slow read, the device may have become another volume's.
        krbd_mappings(handle)?.iter().try_for_each(|mapping| apply(&image, mapping))
    }
}

fn krbd_mappings(handle: &Handle) -> Result<Vec<Mapping>> {
    let table = MountTable::read()?;
    let stagings = table.iter().filter(|mount| mount.path.ends_with(handle.file_name()));
    let staged = stagings.filter_map(|mount| VolumeMount::of(mount, handle).transpose()).collect::<Result<Vec<_>>>()?;
    Ok(staged.into_iter().map(|staged| staged.mapping).filter(|mapping| mapping.mounter == Mounter::Krbd).collect())
}
