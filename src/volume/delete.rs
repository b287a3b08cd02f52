//! DeleteVolume. Under the name lock, in this order:
//!
//! 1. Mark the record as deleted.
//! 2. Look for users, and turn back if there is one. A node maps first and then reads the
//!    record, so one of the two always sees the other.
//! 3. Without snapshots, move the image to the trash, whose space is freed after the reply.
//!    With them, mark it as discarded and rename it to a tombstone, which frees its name.
//!    Whoever deletes its last snapshot moves it to the trash.

use std::time::Duration;

use rustix::io::Errno;

use super::parameters::retention;
use super::record::{Record, State, unix_time};
use super::stored::Stored;
use super::users::User;
use super::{Session, Volumes};
use crate::ceph::{Features, Image, NameLock};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, ensure};
use crate::id::{ImageName, VolumeId};
use crate::progress::{poll, step};
use crate::snapshot::Inventory;

impl Volumes {
    pub fn delete(&self, id: &VolumeId, secrets: &Secrets) -> Result<()> {
        let session = self.backend.connect(&id.cluster, secrets)?;
        let mut found = session.volume(id)?;
        match &found {
            Some(found) => {
                found.own_record().map_err(|error| error.about("remove the image with `rbd rm` if you are sure"))?;
                self.abandon_unfinished_groups(&session, found)?;
            }
            None => found = session.holder(id)?,
        }
        match found.map(|found| found.locked(id)).transpose()?.flatten() {
            Some((lock, mut stored)) => {
                NameLock::hold_during(std::slice::from_ref(&lock), || self.dispose(&session, &lock, &mut stored))?
            }
            // An earlier try may have died between the trash and the purge.
            None => session.pools_for(&id.token)?.iter().for_each(|pool| self.background.purge(&session, pool)),
        }
        Ok(())
    }

    /// Takes an image that has a record from any state to the trash, or to its tombstone.
    pub fn dispose(&self, session: &Session, lock: &NameLock, stored: &mut Stored) -> Result<()> {
        self.background.look_after(session, &stored.pool);
        let image = (!stored.is_bare()?).then(|| stored.peek()).transpose()?;
        if let Some(image) = &image
            && stored.is_left_to_primary(image)?
        {
            return Ok(());
        }
        let inventory = Inventory::new(stored, image.as_ref().map_or(Ok(Vec::new()), Image::snapshots)?)?;
        if stored.state() != Some(State::Discarded) {
            let retention = retention(&stored.own_record()?.parameters)?.unwrap_or(self.settings.retention);
            mark_as_deleted(stored, image.as_ref(), &inventory, retention)?;
        }
        // librbd's move breaks the lock of a dead client, and so shuts it out.
        let has_owner = stored.header.features.contains(Features::EXCLUSIVE_LOCK)
            && stored.pool.lock_owner(&stored.image_id)?.is_some();
        let is_bare = image.is_none() && !has_owner;
        drop(image);
        let retire = |stored: &mut Stored| {
            stored.dismiss_nodes()?;
            if !inventory.is_empty() {
                stored.set_state(State::Discarded)?;
            }
            stored.finish_rename()?;
            if inventory.tidy(stored)? {
                return entomb(lock, stored);
            }
            self.backend.remove_keys(session, stored)?;
            move_to_trash(lock, stored, is_bare)?;
            self.background.purge(session, &stored.pool);
            Ok(())
        };
        retire(stored).map_err(Error::unsettled)
    }
}

/// `image` is `None` if it is bare.
fn mark_as_deleted(
    stored: &mut Stored,
    image: Option<&Image>,
    inventory: &Inventory,
    retention: Duration,
) -> Result<()> {
    step(format_args!("checking that nothing needs {stored}"));
    let ensure_idle = |stored: &Stored| match image {
        Some(image) => ensure_unused(stored, image),
        None if stored.pool.has_watchers(&stored.image_id)? => ensure_unused(stored, &stored.peek()?),
        None => Ok(()),
    };
    let marked = image
        .map_or(Ok(()), |image| ensure_unattached(stored, image, inventory))
        .and_then(|()| ensure_idle(stored))
        .and_then(|()| {
            let record = stored.own_record()?.clone();
            // Rounded up, so that it is never cut short.
            let retained_until = (!retention.is_zero()).then(|| unix_time() + retention.as_secs() + 1);
            match record.state {
                State::Copying => stored.set_state(State::Discarded),
                State::Live => stored.commit(Record { state: State::Deleted, retained_until, ..record }),
                State::Deleted | State::Discarded => Ok(()),
            }
            .map_err(Error::unsettled)?;
            ensure_idle(stored)
        });
    match marked {
        Err(refusal) if stored.state() == Some(State::Deleted) => {
            if refusal.kind != Kind::Precondition {
                return Err(refusal.unsettled());
            }
            turn_back(stored).map_err(Error::unsettled).and(Err(refusal))
        }
        other => other,
    }
}

fn turn_back(stored: &mut Stored) -> Result<()> {
    // An image that is partly in the trash can no longer be mapped.
    if stored.pool.has_trash_entry(&stored.image_id)? { Ok(()) } else { stored.revive() }
}

pub fn ensure_unused(stored: &Stored, image: &Image) -> Result<()> {
    // The purge or flatten of a clone opens its parent for a moment, in any controller.
    let (own, mut users) = (stored.pool.cluster().client_id(), Vec::new());
    poll(Duration::from_secs(2), || {
        users = stored.users(image)?;
        users.retain(|user| user.watcher.client != own);
        Result::<_>::Ok(users.is_empty().then_some(()))
    })?;
    ensure!(
        users.is_empty(),
        Precondition,
        "{stored} is in use by {}; unstage or unmap it there first",
        User::list(&users)
    );
    Ok(())
}

fn ensure_unattached(stored: &Stored, image: &Image, inventory: &Inventory) -> Result<()> {
    if let Some(group) = image.group()? {
        bail!(Precondition, "{stored} is in the RBD group {group:?}; remove it from the group first");
    }
    let names = inventory.foreign_names();
    ensure!(
        names.is_empty(),
        Precondition,
        "{stored} has the snapshots {names:?}, which the driver did not make; remove them first"
    );
    Ok(())
}

fn entomb(lock: &NameLock, stored: &mut Stored) -> Result<()> {
    let tombstone = stored.tombstone_name()?;
    if stored.name == tombstone {
        return Ok(());
    }
    step(format_args!("renaming {stored} to its tombstone"));
    lock.confirm()?;
    stored.pool.clear_stale_name(&tombstone)?;
    match stored.pool.rename_image(&stored.name, &tombstone) {
        // Its record says enough. The rename is due again when the name is next needed.
        Err(cause) if matches!(cause.errno, Errno::DQUOT | Errno::NOSPC) => tracing::warn!("{cause}"),
        renamed => {
            renamed?;
            stored.name = tombstone;
        }
    }
    stored.finish_rename()
}

impl Stored {
    pub(super) fn tombstone_name(&self) -> Result<ImageName> {
        Ok(self.name.original().tombstone(self.own_record()?.id.token.generation))
    }

    /// Does what is left once an image has the name of its tombstone.
    pub(super) fn finish_rename(&mut self) -> Result<()> {
        let record = self.own_record()?.clone();
        if record.image == self.name.as_str() {
            return Ok(());
        }
        self.pool.clear_stale_name(&self.name.original())?;
        self.commit(Record { image: self.name.to_string(), ..record })
    }
}

fn move_to_trash(lock: &NameLock, stored: &Stored, is_bare: bool) -> Result<()> {
    step(format_args!("moving {stored} to the trash"));
    lock.confirm()?;
    if stored.state() == Some(State::Discarded) {
        stored.pool.clear_stale_name(&stored.tombstone_name()?)?;
    }
    let (Stored { pool, name, image_id, .. }, keep) = (stored, stored.own_record()?.retention_left());
    let moved = if is_bare { pool.move_bare_to_trash(name, image_id, keep) } else { pool.move_to_trash(name, keep) };
    moved.map_err(|cause| match cause.errno {
        Errno::NOENT => {
            Error::from(cause).about("the pool may be full and have no trash yet; give it room for one object")
        }
        _ => cause.into(),
    })
}

/// Frees a name that cannot be opened.
pub fn clear_headless(lock: &NameLock, name: &ImageName) -> Result<()> {
    let pool = lock.pool();
    step(format_args!("removing image {pool}/{name}"));
    lock.confirm()?;
    let removed = pool.remove_image(name);
    // Its result does not tell whether the name is free. The directory does.
    if pool.image_id(name)?.is_some() {
        removed?;
        bail!(Unavailable, "image {pool}/{name} is still there after its removal");
    }
    Ok(())
}
