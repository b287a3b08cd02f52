//! Which nodes may have a volume, and which Ceph clients they have mapped it with.
//!
//! All of it is one metadata key, changed by compare-and-set. A node notes its client before it uses
//! the device, and takes the note back when it has unmapped it. So a client that is noted, and that Ceph
//! no longer sees, may come back and write.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::local_node::{BOOT_ID, LocalNode};
use super::orchestrator::Orchestrator;
use crate::ceph::ImageId;
use crate::ceph::{ClientId, Watcher};
use crate::error::{Result, ensure, error};
use crate::params::Strings;
use crate::progress::{poll, step};
use crate::store::volume::image::{Swap, VolumeImage};
use crate::store::volume::record::encode;
use crate::store::volume::side_key::{SideKey, SideValue};

pub const KEY: &str = ".rbd-csi/nodes";
const RACE_PATIENCE: Duration = Duration::from_secs(5);
/// How many of the nodes that once had the volume are remembered.
const HISTORY: usize = 64;
const CONTEXT_KEY: &str = "fencing";

/// What the controller has said in the publish context.
#[derive(Clone, Default)]
pub struct Publication {
    pub fencing: Fencing,
    pub cluster: Orchestrator,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Fencing {
    /// Only a client that has vanished is fenced.
    #[default]
    Off,
    /// The controller fences, but cannot follow this volume. Its client must serve no other.
    Possible,
    /// Besides, the controller says which nodes may have the volume.
    Tracked,
}

#[derive(Clone, Copy, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Sharing {
    Alone,
    Shared,
}

#[derive(Clone, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct NodeClient {
    pub node: String,
    pub address: String,
    /// It writes, and shares the volume with nobody.
    pub alone: bool,
    /// It serves no other volume.
    pub fenceable: bool,
    /// It is not fenceable, and its node will take this note back. Version 0.1 left such notes behind for good,
    /// so without this one says nothing once the client has stopped watching.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub maintained: bool,
    /// Its node has been unpublished, so it is fenced as soon as it is in anybody's way.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub revoked: bool,
    /// The client has mapped the image for reading only.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reader: bool,
    /// The boot ID of the node's kernel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<String>,
    /// The cluster that has published the volume to the node.
    #[serde(default, skip_serializing_if = "Orchestrator::is_unknown")]
    pub cluster: Orchestrator,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

impl NodeClient {
    /// Whether the node removes this record when it unmaps the image. Any other record may be left from a past mapping.
    pub fn is_current(&self) -> bool {
        self.fenceable || self.maintained
    }

    pub fn may_write(&self) -> bool {
        self.is_current() && !self.reader
    }
}

#[derive(Clone, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Attachments {
    /// RBD's ID of the image. An export takes the key along, and must not fence the original's clients.
    image: String,
    pub published: BTreeMap<String, Sharing>,
    /// For each name in `published`, the clusters that have published the volume to a node of that name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub publishers: BTreeMap<String, Vec<Orchestrator>>,
    pub clients: BTreeMap<ClientId, NodeClient>,
    /// The nodes that it has been published to, oldest first, once for each time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<String>,
    /// The nodes that have been fenced, and have not staged it since.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fenced: Vec<String>,
    /// The nodes that are starting an rbd-nbd under a device with queued writes, and cannot know its address yet.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub reattaching: BTreeSet<String>,
    /// The node that is writing the LUKS header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header_writer: Option<String>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Attachments {
    /// All that may have the volume.
    pub fn nodes(&self) -> BTreeSet<String> {
        let with_clients = self.clients.values().map(|client| &client.node);
        self.published.keys().chain(with_clients).chain(&self.reattaching).cloned().collect()
    }

    pub fn has_client_on(&self, node: &str) -> bool {
        self.clients.values().any(|client| client.node == node)
    }

    /// The clusters that have published the volume to a node of this name. The list is empty if they are not known.
    pub fn publishers_to(&self, node: &str) -> &[Orchestrator] {
        // A controller of version 0.2 unpublishes without removing the publishers.
        match self.publishers.get(node) {
            Some(publishers) if self.published.contains_key(node) => publishers,
            _ => &[],
        }
    }

    /// Whether the volume is published to a node of this name, but provably not by `cluster`.
    pub fn is_published_by_others(&self, node: &str, cluster: &Orchestrator) -> bool {
        let publishers = self.publishers_to(node);
        !publishers.is_empty() && publishers.iter().all(|publisher| publisher.is_provably_not(cluster))
    }

    pub fn remove_publication(&mut self, node: &str) {
        self.published.remove(node);
        self.publishers.remove(node);
    }

    /// Whether this name has been given the volume more than once, so that an unpublish may mean an earlier time.
    pub fn has_returned_to(&self, node: &str) -> bool {
        self.history.iter().filter(|earlier| *earlier == node).count() > 1
    }

    /// Records that a node of this name may have been given the volume anew, without an unpublish in between.
    pub fn note_return_to(&mut self, node: &str) {
        while !self.has_returned_to(node) {
            remember(&mut self.history, node);
        }
    }

    fn is_empty(&self) -> bool {
        *self == Self { image: self.image.clone(), ..Self::default() }
    }
}

pub fn remember(nodes: &mut Vec<String>, node: &str) {
    nodes.push(node.to_owned());
    nodes.drain(..nodes.len().saturating_sub(HISTORY));
}

impl SideValue for Attachments {
    const KEY: &'static str = KEY;
    const ADVICE_IF_DAMAGED: &'static str = "; remove it once no node has the volume";

    fn decode(bytes: &[u8]) -> serde_json::Result<(ImageId, Self)> {
        let attachments: Self = serde_json::from_slice(bytes)?;
        Ok((ImageId::new(&attachments.image), attachments))
    }

    fn encode(&self, image: &ImageId) -> Result<Vec<u8>> {
        encode(&Self { image: image.to_string(), ..self.clone() })
    }
}

pub fn read(image: &VolumeImage) -> Result<Attachments> {
    Ok(SideKey::read(image)?.value()?.unwrap_or_default())
}

/// Returns the result. `change` may be asked again if another process was faster.
pub fn update(image: &VolumeImage, change: impl Fn(&mut Attachments) -> Result<()>) -> Result<Attachments> {
    let changed = poll(RACE_PATIENCE, || {
        let mut key = SideKey::<Attachments>::read(image)?;
        let before = key.value()?.unwrap_or_default();
        let mut after = before.clone();
        change(&mut after)?;
        if after == before {
            return Ok(Some(after));
        }
        // On a copy, the key goes on showing that a node has had the image, and so that it is no longer a mere backup.
        let is_kept =
            !after.is_empty() || (image.is_original() == Some(false) && !image.pool.is_mirrored(&image.image_id)?);
        let outcome = if is_kept { key.try_write(Some(&after))? } else { key.try_write(None)? };
        Result::<_>::Ok((outcome == Swap::Applied).then_some(after))
    })?;
    changed.ok_or_else(|| error!(Busy, "other processes keep changing {image}; retry"))
}

/// For a volume that has been moved, and so has no clients.
pub fn carry_over(source: &VolumeImage, target: &VolumeImage) -> Result<()> {
    let Attachments { published, publishers, history, .. } = read(source)?;
    let carried = update(target, |attachments| {
        (attachments.published, attachments.history) = (published.clone(), history.clone());
        attachments.publishers.clone_from(&publishers);
        Ok(())
    });
    carried.map(drop)
}

/// For a controller, which holds no lock against a move. That takes along only what was written before it was decided.
pub fn update_publishing(image: &VolumeImage, change: impl Fn(&mut Attachments) -> Result<()>) -> Result<Attachments> {
    let changed = update(image, change)?;
    ensure!(image.reread()?.is_some(), Busy, "{image} has just been moved or deleted; retry");
    Ok(changed)
}

/// As they were when the header was read.
pub fn as_read(image: &VolumeImage) -> Result<Attachments> {
    Ok(SideKey::from_header(image).value()?.unwrap_or_default())
}

/// Notes a node's new clients, each as `like` with its own address, if `may` agrees.
pub fn note_clients(
    image: &VolumeImage,
    own: &[Watcher],
    like: &NodeClient,
    may: impl Fn(&Attachments) -> Result<()>,
) -> Result<()> {
    step(format_args!("noting this node on {image}"));
    let noted = update(image, |attachments| {
        may(attachments)?;
        let mut note = NodeClient { maintained: !like.fenceable, boot: BOOT_ID.clone(), ..like.clone() };
        if attachments.reattaching.remove(&like.node) {
            // A new rbd-nbd daemon takes the place of the dead daemon.
            let node = LocalNode { name: &like.node, image };
            for predecessor in attachments.clients.values().filter(|client| node.owns(client)) {
                note.revoked |= predecessor.revoked;
                note.cluster = predecessor.cluster.clone();
            }
        }
        if attachments.fenced.contains(&like.node) {
            attachments.fenced.retain(|node| *node != like.node);
            // The fenced node may have been a namesake, whose cluster has yet to unpublish the volume.
            if attachments.published.contains_key(&like.node) {
                attachments.note_return_to(&like.node);
            }
        }
        let note = |watcher: &Watcher| NodeClient { address: watcher.address.clone(), ..note.clone() };
        attachments.clients.extend(own.iter().map(|watcher| (watcher.client, note(watcher))));
        Ok(())
    });
    noted.map(drop)
}

pub fn ensure_published(
    image: &VolumeImage,
    attachments: &Attachments,
    node: &str,
    publication: &Publication,
) -> Result<()> {
    if publication.fencing != Fencing::Tracked {
        return Ok(());
    }
    ensure!(
        attachments.published.contains_key(node) && !attachments.is_published_by_others(node, &publication.cluster),
        Precondition,
        "{image} is not published to node {node}, or no longer; ControllerPublishVolume must come first"
    );
    Ok(())
}

pub fn forget_clients(image: &VolumeImage, is_chosen: impl Fn(ClientId, &NodeClient) -> bool) -> Result<()> {
    let changed = update(image, |attachments| {
        attachments.clients.retain(|id, client| !is_chosen(*id, client));
        Ok(())
    });
    changed.map(drop)
}

pub fn is_among(client: ClientId, watchers: &[Watcher]) -> bool {
    watchers.iter().any(|watcher| watcher.client == client)
}

impl Fencing {
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Off => None,
            Self::Possible => Some("possible"),
            Self::Tracked => Some("tracked"),
        }
    }

    pub fn named(name: Option<&String>) -> Self {
        [Self::Possible, Self::Tracked]
            .into_iter()
            .find(|fencing| fencing.name() == name.map(String::as_str))
            .unwrap_or_default()
    }
}

impl Publication {
    pub fn as_publish_context(&self) -> Strings {
        let mut context = Strings::new();
        if let Some(name) = self.fencing.name() {
            context.insert(CONTEXT_KEY.to_owned(), name.to_owned());
        }
        self.cluster.add_to_publish_context(&mut context);
        context
    }

    pub fn from_publish_context(context: &Strings) -> Self {
        Self { fencing: Fencing::named(context.get(CONTEXT_KEY)), cluster: Orchestrator::from_publish_context(context) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_form_is_read_and_written() {
        let json = r#"{"image":"10a2b3c4","published":{"n1":"alone"},"clients":{"4123":{"node":"n1","address":"192.0.2.7:0/1234567","alone":true,"fenceable":true}}}"#;
        assert!(include_str!("../../../docs/formats.md").contains(json));
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Attachments>(json).unwrap()).unwrap(), json);
    }

    #[test]
    fn a_rewrite_keeps_fields_of_later_releases() {
        let json = r#"{"image":"1","published":{},"clients":{"4":{"node":"n","address":"a","alone":true,"fenceable":true,"later":1}},"later":2}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Attachments>(json).unwrap()).unwrap(), json);
    }
}
