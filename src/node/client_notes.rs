//! Finds out which Ceph clients are this node's, and removes their notes from an image after an unmap.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::Node;
use super::handle::Handle;
use crate::ceph::{ClientId, Image, Watcher};
use crate::config::{Access, Secrets};
use crate::error::{Result, error};
use crate::host::mapping::Mapping;
use crate::id::VolumeRef;
use crate::progress::{poll, step};
use crate::resolve;
use crate::session::{Backend, Session};
use crate::store::{VolumeImage, attachments, is_among, users_of};

/// Long enough for a resize or a snapshot to close the image again.
pub const PASSING_USER: Duration = Duration::from_secs(4);
/// Unstaging must not depend on Ceph.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(2);

/// A daemon does not say which client it is. It is the one that is new since `before`.
pub fn new_daemon(image: &VolumeImage, opened: &Image, before: &[Watcher]) -> Result<Watcher> {
    let found = poll(PASSING_USER, || {
        let mut new = users_of(image, opened)?;
        new.retain(|user| !user.watcher.is_kernel && user.node.is_none() && !is_among(user.watcher.client, before));
        Result::<_>::Ok(new.pop().filter(|_| new.is_empty()).map(|user| user.watcher))
    })?;
    found.ok_or_else(|| error!(Busy, "another program opened {image} while it was being mapped; retry"))
}

/// `None` unless it is krbd's.
pub fn kernel_client(mapping: &Mapping) -> Result<Option<ClientId>> {
    let name = mapping.device.attribute("device/client_id")?.unwrap_or_default();
    Ok(name.trim_start_matches("client").parse().ok().map(ClientId))
}

/// For a node that has no mapping of the image left.
pub fn remove_stale(image: &VolumeImage, node: &str) -> Result<()> {
    // In this order: a client that is noted later has not been seen to leave.
    let noted = attachments::read(image)?;
    if !noted.has_client_on(node) && !noted.reattaching.contains(node) {
        return Ok(());
    }
    let watchers = image.peek()?.watchers()?;
    let forgotten = attachments::update(image, |attachments| {
        attachments.reattaching.remove(node);
        attachments
            .clients
            .retain(|id, client| client.node != node || !noted.clients.contains_key(id) || is_among(*id, &watchers));
        Ok(())
    });
    forgotten.map(drop)
}

/// The images that are staged, so that their notes can be taken back with the credentials that made them.
#[derive(Clone, Default)]
pub struct StagedImages(Arc<Mutex<HashMap<String, (Access, VolumeImage)>>>);

impl StagedImages {
    pub fn expect(&self, handle: &Handle, session: &Session, image: &VolumeImage) {
        self.0.lock().insert(handle.to_string(), (session.access.clone(), image.clone()));
    }
}

/// After an unmap, takes back the note of the client. One that stays costs only an entry in
/// Ceph's blocklist, so this may fail.
pub fn remove_after_unmap(node: &Node, handle: &Handle) {
    let is_this_volume = |mapping: &Mapping| mapping.label.is_some_and(|label| label.volume == handle.tag());
    if Mapping::all().map_or(true, |mappings| mappings.iter().any(is_this_volume)) {
        return;
    }
    let known = node.staged_images.0.lock().remove(handle.as_str());
    step("taking this node off the image's metadata");
    let (backend, node_name, handle) = (node.backend.clone(), node.location.node.clone(), handle.clone());
    let forget =
        move || staged_image(&backend, &handle, known)?.map_or(Ok(()), |image| remove_stale(&image, &node_name));
    let (done, waiting) = mpsc::channel();
    let _ = thread::Builder::new().spawn(move || done.send(forget().inspect_err(|error| tracing::debug!("{error}"))));
    let _ = waiting.recv_timeout(REMOVAL_PATIENCE);
}

/// Whether the image's metadata says that this node has been shut out. It is `false` where Ceph cannot be asked.
pub fn is_fenced(node: &Node, handle: &Handle) -> bool {
    let known = node.staged_images.0.lock().get(handle.as_str()).cloned();
    let image = staged_image(&node.backend, handle, known).ok().flatten();
    image
        .and_then(|image| attachments::read(&image).ok())
        .is_some_and(|found| found.has_shut_out(&node.location.node, false))
}

fn staged_image(
    backend: &Backend,
    handle: &Handle,
    known: Option<(Access, VolumeImage)>,
) -> Result<Option<VolumeImage>> {
    Ok(match (known, VolumeRef::parse(handle.as_str())?) {
        (None, Some(volume)) => resolve::find(backend, &volume, &Secrets::default())?,
        (None, None) => None,
        // The staging's connection may have been replaced since.
        (Some((access, image)), _) => {
            let session = backend.connect_with(access)?.within(image.pool.namespace());
            session.pool_numbered(image.pool.number())?.map(|pool| VolumeImage { pool, ..image })
        }
    })
}
