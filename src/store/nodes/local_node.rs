//! Tells this node's Ceph clients from the clients of a node with the same name in another cluster.

use std::fs;
use std::sync::LazyLock;

use super::attachments::{Attachments, NodeClient};
use crate::store::volume::image::VolumeImage;

/// The random ID that the kernel chooses at each boot.
pub static BOOT_ID: LazyLock<Option<String>> = LazyLock::new(read_boot_id);

fn read_boot_id() -> Option<String> {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(text.trim().to_owned())
}

/// This node, as one image's Ceph cluster sees it.
#[derive(Clone, Copy)]
pub struct LocalNode<'a> {
    pub name: &'a str,
    pub image: &'a VolumeImage,
}

impl LocalNode<'_> {
    /// Whether this node has started the client, as far as the record tells. Earlier versions recorded only the name.
    pub fn owns(&self, client: &NodeClient) -> bool {
        (client.node == self.name && client.boot.is_none()) || self.provably_owns(client)
    }

    /// Whether this machine has started the client, before or after its last boot.
    pub fn provably_owns(&self, client: &NodeClient) -> bool {
        if client.node != self.name {
            return false;
        }
        let is_of_this_boot = client.boot.is_some() && client.boot == *BOOT_ID;
        is_of_this_boot || self.image.pool.cluster().is_on_this_machine(&client.address)
    }

    /// Whether another machine with this node's name has a client. An entry for that name in the attachments may then
    /// refer to the other machine.
    pub fn has_same_named_node_in(&self, attachments: &Attachments) -> bool {
        attachments.clients.values().any(|client| client.node == self.name && !self.owns(client))
    }

    pub fn has_client_in(&self, attachments: &Attachments) -> bool {
        attachments.clients.values().any(|client| self.owns(client))
    }

    /// Whether this node has lost the volume, so that its queued writes must never reach the image.
    ///
    /// A process that takes a volume from a node removes the records of the node's clients. A missing record proves the
    /// loss only if the client had been recorded, which `was_recorded` says.
    pub fn has_lost_volume(&self, attachments: &Attachments, was_recorded: bool) -> bool {
        if attachments.fenced.iter().any(|fenced| fenced == self.name) {
            return true;
        }
        was_recorded && !self.has_client_in(attachments)
    }
}
