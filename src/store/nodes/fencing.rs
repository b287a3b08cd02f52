//! Shuts a node's Ceph clients out of a volume, with no help from that node.
//!
//! A client is blocklisted first, and its note is removed then. So whoever finds no note need not fence.

use super::attachments::{self, Attachments, KEY, NodeClient, is_among, remember};
use crate::ceph::{Absence, ClientId, Clients, Watcher};
use crate::error::{Result, bail, ensure};
use crate::progress::step;
use crate::store::volume::image::VolumeImage;

/// Fences the chosen clients that Ceph has lost sight of, once they have had time to reconnect. Fails if a client does
/// reconnect. `watchers` must have been read after `attachments`.
pub fn fence_vanished(
    image: &VolumeImage,
    attachments: &Attachments,
    watchers: &[Watcher],
    is_chosen: impl Fn(&NodeClient) -> bool,
) -> Result<()> {
    let mut vanished = attachments.clients.clone();
    vanished.retain(|id, client| is_chosen(client) && !is_among(*id, watchers));
    if vanished.is_empty() {
        return Ok(());
    }
    let suspects = || {
        let mut suspects = Clients::new();
        for (id, client) in attachments::read(image)?.clients {
            // The orchestrator has given up a revoked client, so that client's return changes nothing.
            if vanished.contains_key(&id) && client.is_current() && !client.revoked {
                suspects.insert(id, client.address);
            }
        }
        Ok(suspects)
    };
    if let Absence::Reconnected(id) = image.pool.await_absence(&image.image_id, suspects)? {
        let node = vanished.get(&id).map_or("", |client| &client.node);
        bail!(Precondition, "{image} is in use by node {node}, which has just reconnected; unstage it there first");
    }
    fence(image, &attachments::read(image)?, |id, _| vanished.contains_key(&id))
}

/// Fails if one of the chosen clients cannot be shut out.
pub fn fence(
    image: &VolumeImage,
    attachments: &Attachments,
    is_chosen: impl Fn(ClientId, &NodeClient) -> bool,
) -> Result<()> {
    let (mut gone, mut fenced) = (Vec::new(), Vec::new());
    for (id, client) in attachments.clients.iter().filter(|(id, client)| is_chosen(**id, client)) {
        if !client.fenceable {
            ensure_shared_client_is_gone(image, *id, client)?;
        }
        if client.is_current() {
            step(format_args!("fencing node {} off {image}", client.node));
            let outcome = image.pool.fence(&client.address);
            outcome.map_err(|error| error.about(format_args!("node {} must be fenced", client.node)))?;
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

/// A shared kernel client may serve other volumes, and a fence would stop those volumes too.
fn ensure_shared_client_is_gone(image: &VolumeImage, id: ClientId, client: &NodeClient) -> Result<()> {
    ensure!(
        !is_among(id, &image.peek()?.watchers()?),
        Precondition,
        "node {} has {image} mapped with a Ceph client that may serve other volumes, so it cannot be fenced; \
         unstage it there. If that node is lost, this passes within 30 s",
        client.node
    );
    if !client.maintained {
        return Ok(());
    }
    // A client that answers for another image may only be cut off from the OSD that has this image's header.
    step(format_args!("finding out whether client.{} of node {} is alive", id.0, client.node));
    ensure!(
        !image.pool.cluster().hears_from(id)?,
        Precondition,
        "node {} has not reported that it has unmapped {image}, and its Ceph client serves other volumes, so it cannot \
         be fenced; unstage the volume there. If that node no longer has the volume, use `rbd-csi release`",
        client.node
    );
    Ok(())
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
            None => format!(
                "unstage the volume on all other nodes, and run `rbd-csi rbd -- image-meta remove {}/{} {KEY}`",
                image.pool, image.name
            ),
        };
        bail!(
            Precondition,
            "node {node} is replacing the rbd-nbd of {image}, and cannot be fenced until it has; \
             if that node is switched off, {cure}"
        )
    })
}
