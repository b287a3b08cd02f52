//! Shuts a node's Ceph clients out of a volume, with no help from that node.
//!
//! A client is blocklisted first, and its note is removed then. So whoever finds no note need not fence.

use super::attachments::{self, Attachments, KEY, NodeClient, is_among, remember};
use super::image::VolumeImage;
use crate::ceph::{ClientId, Watcher};
use crate::error::{Error, Result, bail, ensure};
use crate::progress::step;

/// Fences the chosen clients that Ceph has lost sight of, and that may only be cut off. `watchers` must
/// have been read after `attachments`.
pub fn fence_vanished(
    image: &VolumeImage,
    attachments: &Attachments,
    watchers: &[Watcher],
    is_chosen: impl Fn(&NodeClient) -> bool,
) -> Result<()> {
    fence(image, attachments, |id, client| is_chosen(client) && !is_among(id, watchers))
}

/// Fails if one of the chosen clients cannot be shut out.
pub fn fence(
    image: &VolumeImage,
    attachments: &Attachments,
    is_chosen: impl Fn(ClientId, &NodeClient) -> bool,
) -> Result<()> {
    let (mut gone, mut fenced) = (Vec::new(), Vec::new());
    for (id, client) in attachments.clients.iter().filter(|(id, client)| is_chosen(**id, client)) {
        if client.fenceable || !has_unmapped(image, *id, client)? {
            step(format_args!("fencing node {} off {image}", client.node));
            let blocklisted = image.pool.cluster().blocklist(&client.address);
            blocklisted
                .map_err(|cause| Error::from(cause).about(format_args!("node {} must be fenced", client.node)))?;
            tracing::warn!("fenced client.{} at {} (node {}) off {image}", id.0, client.address, client.node);
            fenced.push(client.node.as_str());
        }
        gone.push(*id);
    }
    if gone.is_empty() {
        return Ok(());
    }
    let forgotten = attachments::update(image, |attachments| {
        attachments.clients.retain(|id, _| !gone.contains(id));
        for node in &fenced {
            if !attachments.has_client_on(node) && attachments.fenced.iter().all(|other| other != node) {
                remember(&mut attachments.fenced, node);
            }
        }
        Ok(())
    });
    forgotten.map(drop)
}

/// For a client that may serve other volumes, which a fence would stop too. If it answers for one of those,
/// it has let go of this one. If it answers for none, it has ended or is cut off.
fn has_unmapped(image: &VolumeImage, id: ClientId, client: &NodeClient) -> Result<bool> {
    ensure!(
        !is_among(id, &image.peek()?.watchers()?),
        Precondition,
        "node {} has {image} mapped with a Ceph client that may serve other volumes, so it cannot be fenced; \
         unstage it there. If that node is lost, this passes within 30 s",
        client.node
    );
    if !client.maintained {
        return Ok(true);
    }
    step(format_args!("finding out whether client.{} of node {} is alive", id.0, client.node));
    Ok(image.pool.cluster().hears_from(id)?)
}

/// Fails while one of the chosen nodes may have a writer whose address is not known.
pub fn ensure_all_noted(
    image: &VolumeImage,
    attachments: &Attachments,
    is_chosen: impl Fn(&str) -> bool,
) -> Result<()> {
    attachments.reattaching.iter().filter(|node| is_chosen(node)).try_for_each(|node| {
        let cure = match image.record {
            Some(_) => "use `rbd-csi release`".to_owned(),
            None => format!("run `rbd image-meta remove {}/{} {KEY}`", image.pool, image.name),
        };
        bail!(
            Precondition,
            "node {node} is replacing the rbd-nbd of {image}, and cannot be fenced until it has; \
             if that node is switched off, {cure}"
        )
    })
}
