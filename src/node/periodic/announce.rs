//! After a start, sees to it that every writer on this node can be fenced.
//!
//! ceph-csi has noted none of its mappings, and the notes of version 0.1 do not tell a mapping from a past one. An
//! earlier process may also have ended between starting an rbd-nbd and noting it.

use std::sync::Arc;
use std::time::Duration;

use super::nbd_image::image_of;
use crate::ceph::ImageId;
use crate::config::Secrets;
use crate::error::{Error, Result, error};
use crate::host::mapping::{Mapping, Mounter};
use crate::id::{Namespace, PoolNumber};
use crate::node::device::client_notes::{StagedImages, kernel_client};
use crate::node::path::NodePath;
use crate::node::staging::staging_dir::StagingDir;
use crate::node::volume_mount::{Staging, stagings};
use crate::periodic::{NextRun, PeriodicTask};
use crate::session::{Backend, Session};
use crate::store::nodes::attachments;
use crate::store::{LocalNode, NodeClient, VolumeImage, is_among};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(60);

struct Announcer {
    backend: Arc<Backend>,
    node: String,
    staged_images: StagedImages,
}

pub fn start(backend: Arc<Backend>, driver_name: &str, node: &str, staged_images: StagedImages) -> Result<()> {
    let (announcer, mut left) = (Announcer { backend, node: node.to_owned(), staged_images }, stagings(driver_name)?);
    left.retain(|staging| staging.mapping.mounter != Mounter::Fuse);
    let mut next_pause = FIRST_RETRY;
    PeriodicTask::new("announcer", LAST_RETRY).spawn(move || {
        left.retain(|staging| match announcer.announce(staging) {
            Ok(()) => false,
            Err(error) => {
                tracing::debug!("{} is not yet noted on its image: {error}", staging.handle);
                true
            }
        });
        if left.is_empty() {
            return NextRun::Never;
        }
        let pause = next_pause;
        next_pause = (pause * 2).min(LAST_RETRY);
        NextRun::After(pause)
    })?;
    Ok(())
}

impl Announcer {
    fn announce(&self, Staging { handle, directory, mapping }: &Staging) -> Result<()> {
        let is_still_there =
            || Result::<_>::Ok(Mapping::of(mapping.device.clone())?.is_some_and(|now| now.mark == mapping.mark));
        if !is_still_there()? {
            return Ok(());
        }
        let (session, image) = match (mapping.mounter, mapping.daemon_spec()) {
            (Mounter::Krbd, _) => self.image_under(mapping)?,
            (_, Some(daemon_spec)) => {
                image_of(&self.backend, &daemon_spec, &Secrets::default()).map_err(Error::from)?
            }
            // ceph-csi's daemon has ended with its container, and the next one gets noted.
            (_, None) => return Ok(()),
        };
        self.staged_images.expect(handle, &session, &image);
        let attachments = attachments::read(&image)?;
        if !mapping.device.is_read_only()? {
            // This node may have replaced a writer whose blocklist entry is short.
            image.pool.renew_fences()?;
        }
        if mapping.mounter == Mounter::Nbd && attachments.reattaching.contains(&self.node) {
            // With the staging directory locked, it is not this process that is at it. The next daemon gets noted.
            let _staging_dir = StagingDir::open(&NodePath::from_mount_table(directory.clone()), handle)?;
            let is_unnoted = is_still_there()? && attachments::read(&image)?.reattaching.contains(&self.node);
            return if is_unnoted { mapping.kill_daemon() } else { Ok(()) };
        }
        let Some(client) = kernel_client(mapping)? else { return self.mark_daemons_fenceable(&image) };
        let this_node = LocalNode { name: &self.node, image: &image };
        let earlier = match attachments.clients.get(&client) {
            Some(note) if note.is_current() || note.node != self.node => return Ok(()),
            None if this_node.has_client_in(&attachments) || attachments.fenced.contains(&self.node) => return Ok(()),
            earlier => earlier.cloned(),
        };
        let mut own = image.peek()?.watchers()?;
        own.retain(|watcher| watcher.client == client);
        let options = mapping.device.attribute("device/config_info")?.unwrap_or_default();
        let fenceable = options.split([',', ' ']).any(|option| option == "noshare");
        let note = NodeClient { node: self.node.clone(), fenceable, ..earlier.unwrap_or_default() };
        if own.is_empty() { Ok(()) } else { attachments::note_clients(&image, &own, &note, |_| Ok(())) }
    }

    /// A daemon's client serves no other volume, which version 0.1 noted only with fencing on.
    fn mark_daemons_fenceable(&self, image: &VolumeImage) -> Result<()> {
        let mut daemons = image.peek()?.watchers()?;
        daemons.retain(|watcher| !watcher.is_kernel);
        let marked = attachments::update(image, |attachments| {
            for (id, note) in &mut attachments.clients {
                note.fenceable |= note.node == self.node && is_among(*id, &daemons);
            }
            Ok(())
        });
        marked.map(drop)
    }

    /// The kernel says which it is, also for a static volume.
    fn image_under(&self, mapping: &Mapping) -> Result<(Session, VolumeImage)> {
        let shown = |name: &str| mapping.device.attribute(&format!("device/{name}")).map(Option::unwrap_or_default);
        let (fsid, namespace, id) =
            (shown("cluster_fsid")?, Namespace::new(&shown("pool_ns")?)?, ImageId::new(&shown("image_id")?));
        let number =
            shown("pool_id")?.parse().map(PoolNumber).map_err(|_| error!(Internal, "the kernel names no pool"))?;
        let mut failure = error!(Precondition, "no entry of the config leads to it");
        for cluster in self.backend.config.cluster_ids() {
            let find = || {
                let session = self.backend.connect_with(self.backend.own_access(&cluster)?)?;
                if session.cluster.fsid()?.to_string() != fsid {
                    return Ok(None);
                }
                let pool = session.within(&namespace).pool_numbered(number)?;
                Result::<_>::Ok(
                    pool.map_or(Ok(None), |pool| VolumeImage::numbered(&pool, &id))?.map(|image| (session, image)),
                )
            };
            match find() {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}
