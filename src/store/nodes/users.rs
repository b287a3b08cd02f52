//! Who uses an image. Ceph knows only clients; metadata says which are nodes, and which is the
//! driver's own background work. Client IDs are never reused, so an entry that has been left
//! behind blames nobody. RBD neither clones nor mirrors keys that start with `.rbd`.

use std::fmt;
use std::time::Duration;

use super::{attachments, fencing};
use crate::ceph::{ClientId, Features, Image, Mirroring, Watcher};
use crate::error::{Result, bail, ensure};
use crate::progress::{has_patient_caller, poll, step};
use crate::store::locks::{FlattenLock, lock_holders_among};
use crate::store::volume::image::VolumeImage;
use crate::store::volume::record::encode;

/// Ceph counts a dead client as a user for 30 s.
pub const DEAD_WATCH: Duration = Duration::from_secs(45);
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

/// The watchers, but for rbd-mirror and the driver's own upkeep.
pub fn users_of(image: &VolumeImage, opened: &Image) -> Result<Vec<User>> {
    let mut watchers = opened.watchers()?;
    if watchers.is_empty() {
        return Ok(Vec::new());
    }
    // One watch only: the same client may have the image open for other work.
    let flattener = serde_json::from_slice::<ClientId>(&image.metadata(FLATTENER_KEY)?).ok();
    if let Some(index) = watchers.iter().position(|watcher| Some(watcher.client) == flattener) {
        watchers.remove(index);
    }
    if opened.mirroring()? != Mirroring::Off {
        let daemons = image.pool.mirror_daemons()?;
        watchers.retain(|watcher| !daemons.contains(&watcher.client));
    }
    let clients = attachments::read(image)?.clients;
    let user =
        |watcher: Watcher| User { node: clients.get(&watcher.client).map(|client| client.node.clone()), watcher };
    Ok(watchers.into_iter().map(user).collect())
}

/// Who has the image, for a command that must interrupt no workload. A node that Ceph has lost sight of may only be cut
/// off, so it counts until it is unpublished or released.
pub fn occupants(image: &VolumeImage, opened: &Image) -> Result<Option<String>> {
    let users = users_of(image, opened)?;
    if !users.is_empty() {
        return Ok(Some(User::list(&users)));
    }
    let mut clients = attachments::read(image)?.clients.into_values();
    let silent = clients.find(|client| !client.revoked && client.is_current());
    Ok(silent
        .map(|client| format!("node {}, which does not answer (if it is gone, use `rbd-csi release`)", client.node)))
}

/// The same, after a moment in which a process that has been fenced, or is only passing, can go.
pub fn lasting_occupants(image: &VolumeImage) -> Result<Option<String>> {
    let (opened, mut found) = (image.peek()?, None);
    poll(Duration::from_secs(2), || {
        found = occupants(image, &opened)?;
        Result::<_>::Ok(found.is_none().then_some(()))
    })?;
    Ok(found)
}

/// For a caller that is about to refuse, since the image has more `users` than its `own`. Another process of the driver
/// closes the image again by itself, as after the purge of a clone, and Ceph drops a program that has died or been
/// fenced. So if that is all, the answer is to come back.
pub fn ensure_users_will_stay(image: &VolumeImage, users: &[User], own: usize) -> Result<()> {
    let (known, unknown): (Vec<_>, Vec<_>) =
        users.iter().partition(|user| user.node.is_some() || user.watcher.is_kernel);
    if users.len() <= own || known.len() > own {
        return Ok(());
    }
    let unknown: Vec<_> = unknown.iter().map(|user| &user.watcher).collect();
    let drivers = lock_holders_among(image.pool.cluster(), &unknown)?;
    // One that has let go of its lock meanwhile has closed the image before. A fenced one has lost its lock, and an
    // OSD may keep its watch until that times out.
    let answering = image.pool.answering_watchers(&image.image_id)?;
    let stays = |watcher: &&&Watcher| !drivers.contains(&watcher.client) && answering.contains(&watcher.client);
    if known.len() + unknown.iter().filter(stays).count() <= own {
        ensure!(drivers.is_empty(), Busy, "another process of the driver has {image} open for a moment; retry");
        bail!(
            Busy,
            "{image} was in use by {}, which does not answer and stops counting after 30 s; retry",
            User::list(users)
        );
    }
    Ok(())
}

/// For a caller that does not retry: waits until Ceph has dropped the users that no longer answer.
pub fn outwait_silent_users(image: &VolumeImage, opened: &Image) -> Result<()> {
    let is_settled = || {
        let users = if has_patient_caller() { users_of(image, opened)? } else { Vec::new() };
        if users.is_empty() {
            return Ok(Some(()));
        }
        step(format_args!("waiting to see whether {} still answers", User::list(&users)));
        let answering = image.pool.answering_watchers(&image.image_id)?;
        Result::<_>::Ok(users.iter().all(|user| answering.contains(&user.watcher.client)).then_some(()))
    };
    poll(DEAD_WATCH, is_settled).map(drop)
}

pub fn may_be_under_upkeep(image: &VolumeImage) -> Result<bool> {
    Ok(image.header.parent_pool.is_some() || !image.metadata(FLATTENER_KEY)?.is_empty())
}

/// Records the Ceph client that flattens the image or reclaims its space, so that the client does not count as a user.
pub fn note_flattener(_lock: &FlattenLock, image: &VolumeImage, client: Option<ClientId>) -> Result<()> {
    image.set_site_local_metadata(FLATTENER_KEY, client.as_ref().map(encode).transpose()?)
}

/// Afterwards no node can write: one that has been unpublished or has vanished is fenced, and any other user is an error.
pub fn ensure_unused(image: &VolumeImage, opened: &Image) -> Result<()> {
    let attachments = attachments::read(image)?;
    fencing::ensure_all_noted(image, &attachments, |_| true)?;
    fencing::fence(image, &attachments, |_, client| client.revoked)?;
    outwait_silent_users(image, opened)?;
    // The purge or flatten of a clone opens its parent for a moment, in any controller.
    let (own, mut users) = (image.pool.cluster().client_id(), Vec::new());
    poll(Duration::from_secs(2), || {
        users = users_of(image, opened)?;
        users.retain(|user| user.watcher.client != own);
        Result::<_>::Ok(users.is_empty().then_some(()))
    })?;
    ensure_users_will_stay(image, &users, 0)?;
    ensure!(
        users.is_empty(),
        Precondition,
        "{image} is in use by {}; unstage or unmap it there first",
        User::list(&users)
    );
    // A node that has left meanwhile has removed its record.
    let attachments = attachments::read(image)?;
    if !attachments.clients.is_empty() {
        fencing::fence_vanished(image, &attachments, &opened.watchers()?, |_| true)?;
        ensure!(attachments::read(image)?.clients.is_empty(), Busy, "a node has just begun to use {image}; retry");
    }
    // The lock's owner may be a program that the driver has no record of.
    if image.header.features.contains(Features::EXCLUSIVE_LOCK) {
        image.pool.ensure_lock_can_be_taken(&image.image_id)?;
    }
    Ok(())
}
