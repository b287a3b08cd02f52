//! Takes a volume from a node. The node is taken off first, and its clients are fenced then. A node notes a client
//! only while the volume is published to it, so none is missed.
//!
//! An unpublish names only a node. If the volume has been published to that node before, the call may be a late
//! one from that time. Then a client that still answers is left running, until another node needs the volume.

use super::attachments::{self, Attachments, is_among};
use super::fencing;
use super::image::VolumeImage;
use crate::ceph::Watcher;
use crate::error::Result;
use crate::progress::ensure_awaited;

pub fn unpublish_from(image: &VolumeImage, node: Option<&str>) -> Result<()> {
    let attachments = revoke(image, node)?;
    fencing::ensure_all_noted(image, &attachments, |other| is_meant(node, other))?;
    let has_returned = |node: &str| attachments.history.iter().filter(|other| *other == node).count() > 1;
    let mut doubtful = attachments.clients.clone();
    doubtful.retain(|_, client| is_meant(node, &client.node) && client.fenceable && has_returned(&client.node));
    let answering = if doubtful.is_empty() { Vec::new() } else { image.pool.answering_watchers(&image.image_id)? };
    doubtful.retain(|id, _| answering.contains(id));
    if !doubtful.is_empty() {
        tracing::warn!("{image} is still in use on a node that answers; that is fenced when another needs it");
    }
    fencing::fence(image, &attachments, |id, client| is_meant(node, &client.node) && !doubtful.contains_key(&id))
}

/// Takes the volume from a node at once, on an operator's word that the node must not have it.
/// The clients among `interrupted` are fenced even if they serve other volumes.
pub fn release_from(image: &VolumeImage, node: &str, interrupted: &[Watcher]) -> Result<()> {
    let mut attachments = revoke(image, Some(node))?;
    attachments.clients.iter_mut().for_each(|(id, client)| client.fenceable |= is_among(*id, interrupted));
    fencing::fence(image, &attachments, |_, client| client.node == node)?;
    let released = attachments::update(image, |attachments| {
        attachments.reattaching.remove(node);
        Ok(())
    });
    released.map(drop)
}

/// Takes the node off, if Ceph has shut out all its clients. Each must still be fenced by itself, since
/// the fence around a network is lifted one day.
pub fn displace_if_blocklisted(image: &VolumeImage, attachments: &mut Attachments, node: &str) -> Result<bool> {
    if !attachments.has_client_on(node) || attachments.reattaching.contains(node) {
        return Ok(false);
    }
    let blocklisted = image.pool.cluster().blocklisted()?;
    let clients: Vec<_> = attachments.clients.values_mut().filter(|client| client.node == node).collect();
    if !clients.iter().all(|client| blocklisted.contains(&client.address)) {
        return Ok(false);
    }
    clients.into_iter().for_each(|client| (client.revoked, client.fenceable) = (true, true));
    attachments.published.remove(node);
    Ok(true)
}

fn revoke(image: &VolumeImage, node: Option<&str>) -> Result<Attachments> {
    attachments::update_publishing(image, |attachments| {
        ensure_awaited()?;
        attachments.published.retain(|other, _| !is_meant(node, other));
        attachments.clients.values_mut().for_each(|client| client.revoked |= is_meant(node, &client.node));
        Ok(())
    })
}

/// For a volume that has been deleted, and may be undeleted for another node.
pub fn unpublish_all(image: &VolumeImage) -> Result<()> {
    if !image.header.metadata.contains_key(attachments::KEY) {
        return Ok(());
    }
    let cleared = attachments::update(image, |attachments| {
        attachments.published.clear();
        Ok(())
    });
    cleared.map(drop)
}

/// `None` stands for all nodes.
fn is_meant(node: Option<&str>, other: &str) -> bool {
    node.is_none_or(|node| node == other)
}
