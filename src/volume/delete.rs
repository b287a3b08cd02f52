//! DeleteVolume. Under the name lock, in this order:
//!
//! 1. Mark the record as deleted.
//! 2. Look for users, and turn back if there is one. A node maps first and then reads the
//!    record, so one of the two always sees the other.
//! 3. Move the image to the trash. The purger frees its space after the reply.

use rustix::io::Errno;

use super::Volumes;
use super::record::State;
use super::stored::Stored;
use crate::ceph::{Image, Mirroring, NameLock, SnapshotKind};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, ensure};
use crate::id::VolumeId;
use crate::progress::step;

impl Volumes {
    pub fn delete(&self, id: &VolumeId, secrets: &Secrets) -> Result<()> {
        let session = self.backend.connect(&id.cluster, secrets)?;
        if let Some(found) = session.volume(id)? {
            ensure!(
                found.record.is_some(),
                Precondition,
                "{found} holds data but has no record, so nothing proves that it is this volume; \
                 remove it with `rbd rm` if it is"
            );
            let lock = NameLock::take(&found.pool, &found.name)?;
            if let Some(mut stored) = found.reread()? {
                dispose(&lock, &mut stored)?;
            }
            self.purger.purge(&session, &found.pool);
        } else {
            // An earlier try may have died between the trash and the purge.
            session.pools_for(&id.token)?.iter().for_each(|pool| self.purger.purge(&session, pool));
        }
        Ok(())
    }
}

/// Takes an image that has a record from any state to the trash.
pub fn dispose(lock: &NameLock, stored: &mut Stored) -> Result<()> {
    step(format_args!("checking that nothing needs {stored}"));
    let image = Image::peek(&stored.pool, &stored.image_id)?;
    ensure!(
        image.mirroring()? != Mirroring::Secondary,
        Precondition,
        "{stored} is the secondary copy of a mirrored image; delete the volume on the primary site"
    );
    let marked = ensure_unattached(stored, &image).and_then(|()| ensure_unused(stored, &image)).and_then(|()| {
        if stored.state() == Some(State::Live) {
            stored.set_state(State::Deleted).map_err(Error::unsettled)?;
        }
        ensure_unused(stored, &image)
    });
    drop(image);
    match marked {
        Ok(()) => move_to_trash(lock, stored).map_err(Error::unsettled),
        Err(refusal) if stored.state() != Some(State::Deleted) => Err(refusal),
        Err(refusal) if refusal.kind == Kind::Precondition => {
            turn_back(stored).map_err(Error::unsettled).and(Err(refusal))
        }
        Err(failure) => Err(failure.unsettled()),
    }
}

fn turn_back(stored: &mut Stored) -> Result<()> {
    // An image that is partly in the trash can no longer be mapped.
    if stored.pool.has_trash_entry(&stored.image_id)? { Ok(()) } else { stored.set_state(State::Live) }
}

pub fn ensure_unused(stored: &Stored, image: &Image) -> Result<()> {
    let users: Vec<String> = image.watchers()?.iter().map(ToString::to_string).collect();
    ensure!(
        users.is_empty(),
        Precondition,
        "{stored} is in use by {}; unstage or unmap it there first",
        users.join(", ")
    );
    Ok(())
}

fn ensure_unattached(stored: &Stored, image: &Image) -> Result<()> {
    if let Some(group) = image.group()? {
        bail!(Precondition, "{stored} is in the RBD group {group:?}; remove it from the group first");
    }
    let snapshots = image.snapshots()?;
    let kept = snapshots.iter().filter(|snapshot| matches!(snapshot.kind, SnapshotKind::User | SnapshotKind::Other));
    let names: Vec<&str> = kept.map(|snapshot| snapshot.name.as_str()).take(10).collect();
    ensure!(
        names.is_empty(),
        Precondition,
        "{stored} has the snapshots {names:?}, which the driver did not make; remove them first"
    );
    Ok(())
}

fn move_to_trash(lock: &NameLock, stored: &Stored) -> Result<()> {
    step(format_args!("moving {stored} to the trash"));
    let (pool, name) = (lock.pool(), lock.held_name()?);
    pool.move_to_trash(name).map_err(|cause| match cause.errno {
        Errno::NOENT => {
            Error::from(cause).about("the pool may be full and have no trash yet; give it room for one object")
        }
        _ => cause.into(),
    })
}

/// Frees a name that cannot be opened.
pub fn clear_headless(lock: &NameLock) -> Result<()> {
    let (pool, name) = (lock.pool(), lock.held_name()?);
    step(format_args!("removing image {pool}/{name}"));
    let removed = pool.remove_image(name);
    // Its result does not tell whether the name is free. The directory does.
    if pool.image_id(name)?.is_some() {
        removed?;
        bail!(Unavailable, "image {pool}/{name} is still there after its removal");
    }
    Ok(())
}
