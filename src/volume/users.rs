//! Who uses an image. Ceph knows only clients; metadata says which are nodes, and which is the
//! driver's own background work. Client IDs are never reused, so an entry that has been left
//! behind blames nobody. RBD neither clones nor mirrors keys that start with `.rbd`.

use std::fmt;

use super::record::encode;
use super::stored::Stored;
use crate::ceph::{ClientId, Features, Image, Mirroring, NameLock, Watcher};
use crate::error::Result;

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

impl Stored {
    /// Nodes take turns from their look at an image's users until they have noted their own client.
    pub fn in_turn<T>(&self, work: impl FnOnce(&NameLock) -> Result<T>) -> Result<T> {
        let turn = NameLock::take(&self.pool, &format!("map@{}", self.image_id))?;
        NameLock::hold_during(std::slice::from_ref(&turn), || work(&turn))
    }

    /// The watchers, but for rbd-mirror and a flatten.
    pub fn users(&self, image: &Image) -> Result<Vec<User>> {
        let mut watchers = image.watchers()?;
        if watchers.is_empty() {
            return Ok(Vec::new());
        }
        // One watch only: the same client may have the image open for other work.
        let flattener = serde_json::from_slice::<ClientId>(&self.metadata(FLATTENER_KEY)?).ok();
        if let Some(index) = watchers.iter().position(|watcher| Some(watcher.client) == flattener) {
            watchers.remove(index);
        }
        if image.mirroring()? != Mirroring::Off {
            let daemons = self.pool.mirror_daemons()?;
            watchers.retain(|watcher| !daemons.contains(&watcher.client));
        }
        let clients = self.attendance()?.clients;
        let user =
            |watcher: Watcher| User { node: clients.get(&watcher.client).map(|client| client.node.clone()), watcher };
        Ok(watchers.into_iter().map(user).collect())
    }

    /// The users that keep a writer out. A program that has not taken the image's lock has only
    /// read it. That says nothing of a kernel, which gives the lock to whoever asks, or of an image
    /// that other drivers map too.
    pub fn rivals(&self, image: &Image) -> Result<Vec<User>> {
        let mut users = self.users(image)?;
        let is_program = |user: &User| user.node.is_none() && !user.watcher.is_kernel;
        let is_only_ours = self.record.as_ref().is_some_and(|record| record.handle.is_none());
        if is_only_ours && self.header.features.contains(Features::EXCLUSIVE_LOCK) && users.iter().any(is_program) {
            let owner = self.pool.lock_owner(&self.image_id)?;
            // If one of them has it, the others may be writers that wait for their turn.
            if users.iter().all(|user| !is_program(user) || Some(user.watcher.client) != owner) {
                users.retain(|user| !is_program(user));
            }
        }
        Ok(users)
    }

    pub(super) fn note_flattener(&self, client: Option<ClientId>) -> Result<()> {
        let change = (FLATTENER_KEY.to_owned(), client.as_ref().map(encode).transpose()?);
        self.swap_metadata((FLATTENER_KEY, &self.metadata(FLATTENER_KEY)?), &[change].into())
    }
}
