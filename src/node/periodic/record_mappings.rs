//! Runs after the driver starts, and makes sure that every writer on this node has an attachment record and can be
//! fenced.
//!
//! ceph-csi writes no attachment records, and the records of version 0.1 do not show whether their mapping still
//! exists. An earlier driver process may also have ended after it started an rbd-nbd daemon and before it recorded the
//! daemon.

use std::sync::Arc;
use std::time::Duration;

use super::nbd_image::image_of;
use crate::ceph::ImageId;
use crate::config::Secrets;
use crate::error::{Error, Result, error};
use crate::host::mapping::{Mapping, Mounter};
use crate::id::{ClusterId, Namespace, PoolNumber};
use crate::node::device::attachment_records::{StagedImages, kernel_client};
use crate::node::path::NodePath;
use crate::node::staging::staging_dir::StagingDir;
use crate::node::volume_mount::{StagedVolume, staged_volumes};
use crate::periodic::{NextRun, PeriodicTask};
use crate::session::{Backend, Session};
use crate::store::nodes::attachments;
use crate::store::{LocalNode, NodeClient, VolumeImage, is_watching};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(60);

struct MappingRecorder {
    backend: Arc<Backend>,
    node: String,
    staged_images: StagedImages,
}

/// Starts a task that records each staged mapping, and that retries until all mappings are recorded.
pub fn start(backend: Arc<Backend>, driver_name: &str, node: &str, staged_images: StagedImages) -> Result<()> {
    let recorder = MappingRecorder { backend, node: node.to_owned(), staged_images };
    let mut unrecorded = staged_volumes(driver_name)?;
    unrecorded.retain(|staging| staging.mapping.mounter != Mounter::Fuse);
    let mut next_pause = FIRST_RETRY;
    PeriodicTask::new("announcer", LAST_RETRY).spawn(move || {
        unrecorded.retain(|staging| match recorder.record(staging) {
            Ok(()) => false,
            Err(error) => {
                tracing::debug!("{} is not yet noted on its image: {error}", staging.handle);
                true
            }
        });
        if unrecorded.is_empty() {
            return NextRun::Never;
        }
        let pause = next_pause;
        next_pause = (pause * 2).min(LAST_RETRY);
        NextRun::After(pause)
    })?;
    Ok(())
}

impl MappingRecorder {
    fn record(&self, staging: &StagedVolume) -> Result<()> {
        let StagedVolume { handle, directory, mapping } = staging;
        if !is_still_mapped(mapping)? {
            return Ok(());
        }
        let (session, image) = match (mapping.mounter, mapping.daemon_spec()) {
            (Mounter::Krbd, _) => self.find_krbd_image(mapping)?,
            (_, Some(daemon_spec)) => {
                image_of(&self.backend, &daemon_spec, &Secrets::default()).map_err(Error::from)?
            }
            // ceph-csi's daemon has ended with its container, and the daemon that replaces it will be recorded.
            (_, None) => return Ok(()),
        };
        self.staged_images.remember(handle, &session, &image);
        let attachments = attachments::read(&image)?;
        if !mapping.device.is_read_only()? {
            // This node may have replaced a writer whose blocklist entry is short.
            image.pool.renew_fences()?;
        }

        if mapping.mounter == Mounter::Nbd && attachments.reattaching.contains(&self.node) {
            // While the staging directory is locked, this process is not reattaching the device. If the image still
            // says so, an earlier process has left a daemon with no record. That daemon is killed, and its successor is
            // recorded.
            let _staging_dir = StagingDir::open(&NodePath::from_mount_table(directory.clone()), handle)?;
            if is_still_mapped(mapping)? && attachments::read(&image)?.reattaching.contains(&self.node) {
                mapping.kill_daemon()?;
            }
            return Ok(());
        }

        let Some(client) = kernel_client(mapping)? else { return self.mark_daemons_fenceable(&image) };
        let this_node = LocalNode { name: &self.node, image: &image };
        let earlier = match attachments.clients.get(&client) {
            Some(record) if record.is_current() || record.node != self.node => return Ok(()),
            None if this_node.has_client_in(&attachments) || attachments.fenced.contains(&self.node) => return Ok(()),
            earlier => earlier.cloned(),
        };

        let mut own = image.open_without_watch()?.watchers()?;
        own.retain(|watcher| watcher.client == client);
        let options = mapping.device.attribute("device/config_info")?.unwrap_or_default();
        let fenceable = options.split([',', ' ']).any(|option| option == "noshare");
        let record = NodeClient { node: self.node.clone(), fenceable, ..earlier.unwrap_or_default() };
        if own.is_empty() {
            return Ok(());
        }
        attachments::record_clients(&image, &own, &record, |_| Ok(()))
    }

    /// Marks this node's daemons as fenceable. A daemon's client serves no other volume, so it can always be fenced,
    /// but version 0.1 recorded that only if fencing was on.
    fn mark_daemons_fenceable(&self, image: &VolumeImage) -> Result<()> {
        let mut daemons = image.open_without_watch()?.watchers()?;
        daemons.retain(|watcher| !watcher.is_kernel);
        attachments::update(image, |attachments| {
            for (id, record) in &mut attachments.clients {
                if record.node == self.node && is_watching(*id, &daemons) {
                    record.fenceable = true;
                }
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Finds the image of a krbd mapping by the IDs that the kernel shows. This also works for a static volume.
    fn find_krbd_image(&self, mapping: &Mapping) -> Result<(Session, VolumeImage)> {
        let shown = |name: &str| mapping.device.attribute(&format!("device/{name}")).map(Option::unwrap_or_default);
        let fsid = shown("cluster_fsid")?;
        let namespace = Namespace::new(&shown("pool_ns")?)?;
        let id = ImageId::new(&shown("image_id")?);
        let number =
            shown("pool_id")?.parse().map(PoolNumber).map_err(|_| error!(Internal, "the kernel names no pool"))?;

        let mut failure = error!(Precondition, "no entry of the config leads to it");
        for cluster in self.backend.config.cluster_ids() {
            match self.find_in_cluster(&cluster, &fsid, &namespace, number, &id) {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Looks for the image in one cluster of the config. Returns `None` if the cluster has another FSID or lacks the
    /// image.
    fn find_in_cluster(
        &self,
        cluster: &ClusterId,
        fsid: &str,
        namespace: &Namespace,
        pool_number: PoolNumber,
        image_id: &ImageId,
    ) -> Result<Option<(Session, VolumeImage)>> {
        let session = self.backend.connect_with(self.backend.own_access(cluster)?)?;
        if session.cluster.fsid()?.to_string() != fsid {
            return Ok(None);
        }
        let Some(pool) = session.within(namespace).pool_by_number(pool_number)? else { return Ok(None) };
        let Some(image) = VolumeImage::read_by_id(&pool, image_id)? else { return Ok(None) };
        Ok(Some((session, image)))
    }
}

/// Whether the device still belongs to this mapping. The device may have been unmapped and used for another image.
fn is_still_mapped(mapping: &Mapping) -> Result<bool> {
    Ok(Mapping::of(mapping.device.clone())?.is_some_and(|now| now.raw_label == mapping.raw_label))
}
