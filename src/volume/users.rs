//! Who uses an image. Ceph knows only clients, so two metadata keys say which are nodes and
//! which is the driver's own background work. Client IDs are never reused, so an entry that has
//! been left behind means nothing. RBD neither clones nor mirrors keys that start with `.rbd`.

use std::collections::BTreeMap;
use std::fmt;

use super::Session;
use super::record::encode;
use super::stored::Stored;
use crate::ceph::{ClientId, Image, Mirroring, Watcher};
use crate::error::{Result, bail};

const NODES_KEY: &str = ".rbd-csi/nodes";
const FLATTENER_KEY: &str = ".rbd-csi/flattener";

pub struct User {
    pub watcher: Watcher,
    pub node: Option<String>,
}

impl User {
    pub fn list(users: &[Self]) -> String {
        users.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.watcher.fmt(f)?;
        self.node.iter().try_for_each(|node| write!(f, " (node {node})"))
    }
}

impl Session {
    /// How many of the image's watchers are rbd-mirror. Fails for an image that cannot be used here.
    pub fn mirror_daemons(&self, stored: &Stored, image: &Image) -> Result<usize> {
        match image.mirroring()? {
            Mirroring::Off => Ok(0),
            Mirroring::Primary => Ok(self.access.cluster.mirror_daemons),
            Mirroring::Secondary => {
                bail!(Precondition, "{stored} is the secondary copy of a mirrored image; promote it first")
            }
        }
    }
}

impl Stored {
    pub fn users(&self, image: &Image) -> Result<Vec<User>> {
        let mut watchers = image.watchers()?;
        if watchers.is_empty() {
            return Ok(Vec::new());
        }
        let notes = self
            .pool
            .header(&self.image_id, &[NODES_KEY, FLATTENER_KEY])?
            .map(|header| header.metadata)
            .unwrap_or_default();
        // One watch only: the same client may have the image open for other work.
        let flattener = notes.get(FLATTENER_KEY).and_then(|bytes| serde_json::from_slice::<ClientId>(bytes).ok());
        if let Some(index) = watchers.iter().position(|watcher| Some(watcher.client) == flattener) {
            watchers.remove(index);
        }
        let nodes = nodes(notes.get(NODES_KEY).map_or(&[], Vec::as_slice));
        Ok(watchers.into_iter().map(|watcher| User { node: nodes.get(&watcher.client).cloned(), watcher }).collect())
    }

    /// The nodes that had the image when it was last staged, that one included.
    pub fn noted_nodes(&self) -> Result<Vec<String>> {
        Ok(nodes(&self.metadata(NODES_KEY)?).into_values().collect())
    }

    /// Records that these clients are `node`'s, and forgets those that have left.
    pub fn note_node(&self, image: &Image, clients: &[ClientId], node: &str) -> Result<()> {
        let (old, watchers) = (self.metadata(NODES_KEY)?, image.watchers()?);
        let mut nodes = nodes(&old);
        nodes.extend(clients.iter().map(|&client| (client, node.to_owned())));
        nodes.retain(|client, _| watchers.iter().any(|watcher| watcher.client == *client));
        let new = encode(&nodes)?;
        if new == old {
            Ok(())
        } else {
            self.swap_metadata((NODES_KEY, &old), &[(NODES_KEY.to_owned(), Some(new))].into())
        }
    }

    pub(super) fn note_flattener(&self, client: Option<ClientId>) -> Result<()> {
        let change = (FLATTENER_KEY.to_owned(), client.as_ref().map(encode).transpose()?);
        self.swap_metadata((FLATTENER_KEY, &self.metadata(FLATTENER_KEY)?), &[change].into())
    }
}

fn nodes(bytes: &[u8]) -> BTreeMap<ClientId, String> {
    serde_json::from_slice(bytes).unwrap_or_default()
}
