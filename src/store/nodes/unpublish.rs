//! Takes a volume from a node. The node is taken off first, and its clients are fenced then. A node notes a client
//! only while the volume is published to it, so none is missed.
//!
//! An unpublish names only a node, and never touches what another cluster has published to a node of the same name.
//! If the volume has been published to that name before, the call may be a late call from that time. Then a client that
//! still answers is left running, until another node needs the volume.

use super::attachments::{self, Attachments, NodeClient, is_among};
use super::fencing;
use super::orchestrator::Orchestrator;
use crate::ceph::Watcher;
use crate::error::Result;
use crate::progress::ensure_awaited;
use crate::store::locks::MappingLock;
use crate::store::volume::image::VolumeImage;

/// The nodes that an unpublish means.
#[derive(Clone, Copy)]
pub struct Unpublished<'a> {
    /// `None` stands for all nodes of the cluster.
    pub node: Option<&'a str>,
    pub cluster: &'a Orchestrator,
}

impl Unpublished<'_> {
    fn has_name(&self, node: &str) -> bool {
        self.node.is_none_or(|named| named == node)
    }

    /// `attachments` must be without the cluster's own publications.
    fn owns(&self, client: &NodeClient, attachments: &Attachments) -> bool {
        if !self.has_name(&client.node) || client.cluster.is_provably_not(self.cluster) {
            return false;
        }
        client.cluster.is_provably(self.cluster) || !attachments.published.contains_key(&client.node)
    }
}

pub fn unpublish_from(image: &VolumeImage, nodes: Unpublished<'_>) -> Result<()> {
    let attachments = revoke(image, nodes)?;
    fencing::ensure_all_noted(image, &attachments, |node| {
        nodes.has_name(node) && !attachments.published.contains_key(node)
    })?;
    let mut doubtful = attachments.clients.clone();
    doubtful.retain(|_, client| {
        nodes.owns(client, &attachments) && client.fenceable && attachments.has_returned_to(&client.node)
    });
    let answering = if doubtful.is_empty() { Vec::new() } else { image.pool.answering_watchers(&image.image_id)? };
    doubtful.retain(|id, _| answering.contains(id));
    if !doubtful.is_empty() {
        tracing::warn!("{image} is still in use on a node that answers; that is fenced when another needs it");
    }
    fencing::fence(image, &attachments, |id, client| nodes.owns(client, &attachments) && !doubtful.contains_key(&id))
}

/// Takes the volume from a node at once, on an operator's word that the node must not have it.
/// The clients among `interrupted` are fenced even if they serve other volumes.
pub fn release_from(_lock: &MappingLock, image: &VolumeImage, node: &str, interrupted: &[Watcher]) -> Result<()> {
    let mut attachments = revoke(image, Unpublished { node: Some(node), cluster: &Orchestrator::default() })?;
    for (id, client) in attachments.clients.iter_mut().filter(|(_, client)| client.node == node) {
        if is_among(*id, interrupted) {
            client.fenceable = true;
        } else if client.maintained && image.pool.cluster().hears_from(*id)? {
            // The operator vouches that this shared client has unmapped the image, so its other volumes go on.
            client.maintained = false;
        }
    }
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
    attachments.remove_publication(node);
    Ok(true)
}

fn revoke(image: &VolumeImage, nodes: Unpublished<'_>) -> Result<Attachments> {
    attachments::update_publishing(image, |attachments| {
        ensure_awaited()?;
        let names: Vec<String> = attachments.published.keys().filter(|name| nodes.has_name(name)).cloned().collect();
        for name in names {
            let mut others = attachments.publishers_to(&name).to_vec();
            others.retain(|publisher| publisher.is_provably_not(nodes.cluster));
            if others.is_empty() {
                attachments.remove_publication(&name);
            } else {
                attachments.publishers.insert(name, others);
            }
        }
        let unpublished = attachments.clone();
        for client in attachments.clients.values_mut() {
            client.revoked |= nodes.owns(client, &unpublished);
        }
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
        attachments.publishers.clear();
        Ok(())
    });
    cleared.map(drop)
}
