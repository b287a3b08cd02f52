//! DeleteVolume. Under the name lock, in this order:
//!
//! 1. Look for users, and refuse if there is one. A node that has vanished is fenced.
//! 2. Mark the record as deleted.
//! 3. Look for users again, and turn back if there is one. A node maps first and then reads the
//!    record, so one of the two always sees the other.
//! 4. Write the deletion marker, which keeps a repeat of this call from taking a backup for the volume.
//! 5. Move the image to the trash, or with snapshots to its tombstone (`cleanup::retire`). Either frees
//!    its name. The space is freed after the reply, or after the last snapshot's delete.
//!
//! A handle of ceph-csi's comes here by way of `takeover`.

use std::time::Duration;

use crate::ceph::{Features, Image};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, ensure, error};
use crate::id::{VolumeId, VolumeRef};
use crate::operations::Controller;
use crate::operations::cleanup::{CleanupRequest, move_orphans, retire_image};
use crate::operations::snapshot::abandon_unfinished_groups;
use crate::operations::takeover::delete_ceph_csi_volume;
use crate::params::retention;
use crate::progress::{ensure_awaited, step};
use crate::resolve;
use crate::resolve::{Resolved, finishing};
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::markers::{pool_marks, presence};
use crate::store::nodes::attachments;
use crate::store::{Inventory, State, VolumeImage, ensure_unused, lifecycle};

pub fn delete_volume(controller: &Controller, volume: &VolumeRef, secrets: &Secrets) -> Result<()> {
    match finishing::resolve_volume(&controller.backend, volume, secrets)? {
        Resolved::Own(id, session) => delete_own_volume(controller, &session, id),
        Resolved::CephCsi(handle, located) => delete_ceph_csi_volume(controller, handle, located.as_deref(), secrets),
    }
}

fn delete_own_volume(controller: &Controller, session: &Session, id: &VolumeId) -> Result<()> {
    let mut found = finishing::find_volume_by_id(session, id)?;
    let is_volume = found.is_some();
    if !is_volume {
        found = finishing::find_image_by_id(session, id)?;
    }
    if let Some(found) = &found {
        if resolve::is_backup_of_deleted_volume(session, found, None)? {
            return Ok(());
        }
        if is_volume {
            let cure =
                format!("give it its record back with `rbd-csi import {}/{} --id {id}`", found.pool.name(), found.name);
            found.own_record().map_err(|error| error!(Precondition, "{error}; {cure}"))?;
            abandon_unfinished_groups(controller, session, found)?;
        }
    }
    match found.map(|found| resolve::lock_and_reread(&found, id)).transpose()?.flatten() {
        Some((lock, mut image)) => {
            // An undelete keeps the ID.
            ensure_awaited()?;
            // A repeat of this call then need not search the pool that has the ID's number here.
            if image.pool.number() != id.token.pool_number
                && !image.has_moved()
                && let Err(cause) = pool_marks::mark_as_successor(&image.pool, id.token.pool_number)
            {
                tracing::warn!("{cause}");
            }
            dispose(controller, session, &lock, &mut image)?;
        }
        None => {
            let pools = finishing::confirm_volume_is_gone(session, id)?;
            // An earlier try may have died between the trash and the purge.
            pools.iter().for_each(|pool| controller.cleanup.request(session, pool, CleanupRequest::ScanTrash));
        }
    }
    Ok(())
}

/// Takes an image that has a record from any state to the trash, or to its tombstone.
pub fn dispose(controller: &Controller, session: &Session, lock: &LockedName, image: &mut VolumeImage) -> Result<()> {
    controller.cleanup.request(session, &image.pool, CleanupRequest::WatchPool);
    if image.arrival().is_some() || image.departure().is_some() {
        return move_orphans::retire_source(lock, image)
            .map(|()| controller.cleanup.request(session, &image.pool, CleanupRequest::Purge(image.image_id.clone())));
    }
    presence::mark_if_foreign(image);
    let opened = (!image.is_bare()?).then(|| image.peek()).transpose()?;
    if let Some(opened) = &opened
        && image.is_left_to_primary(opened)?
    {
        return Ok(());
    }
    let inventory = Inventory::new(image, opened.as_ref().map_or(Ok(Vec::new()), Image::snapshots)?)?;
    if !image.state().is_retired() {
        let retention = retention(&image.own_record()?.parameters)?.unwrap_or(controller.settings.retention);
        mark_as_deleted(image, opened.as_ref(), &inventory, retention)?;
    }
    let is_bare = opened.is_none();
    drop(opened);
    retire_image(controller, session, lock, image, &inventory, is_bare).map_err(Error::after_write)
}

/// `opened` is `None` if it is bare.
fn mark_as_deleted(
    image: &mut VolumeImage,
    opened: Option<&Image>,
    inventory: &Inventory,
    retention: Duration,
) -> Result<()> {
    step(format_args!("checking that nothing needs {image}"));
    let ensure_idle = |image: &VolumeImage| match opened {
        Some(opened) => ensure_unused(image, opened),
        None if may_have_users(image)? => ensure_unused(image, &image.peek()?),
        None => Ok(()),
    };
    let marked = opened
        .map_or(Ok(()), |opened| ensure_unattached(image, opened, inventory))
        .and_then(|()| ensure_idle(image))
        .and_then(|()| {
            match image.state() {
                State::Filling => lifecycle::abandon_copy(image),
                State::Deleted => Ok(()),
                _ => lifecycle::mark_deleted(image, retention),
            }
            .map_err(Error::after_write)?;
            ensure_idle(image)
        });
    match marked {
        Err(refusal) if image.state() == State::Deleted => {
            if refusal.kind() != Kind::Precondition {
                return Err(refusal.after_write());
            }
            turn_back(image).map_err(Error::after_write).and(Err(refusal))
        }
        other => other,
    }
}

/// Spares opening an image that has no watcher, no recorded client and no lock owner.
fn may_have_users(image: &VolumeImage) -> Result<bool> {
    if image.pool.has_watchers(&image.image_id)? || !attachments::read(image)?.clients.is_empty() {
        return Ok(true);
    }
    let can_be_locked = image.header.features.contains(Features::EXCLUSIVE_LOCK);
    Ok(can_be_locked && image.pool.lock_owner(&image.image_id)?.is_some())
}

fn turn_back(image: &mut VolumeImage) -> Result<()> {
    // An image that is partly in the trash can no longer be mapped.
    if image.pool.has_trash_entry(&image.image_id)? { Ok(()) } else { lifecycle::undelete(image) }
}

fn ensure_unattached(image: &VolumeImage, opened: &Image, inventory: &Inventory) -> Result<()> {
    if let Some(group) = opened.group()? {
        bail!(Precondition, "{image} is in the RBD group {group:?}; remove it from the group first");
    }
    let names = inventory.foreign_names();
    ensure!(
        names.is_empty(),
        Precondition,
        "{image} has the snapshots {names:?}, which the driver did not make; remove them first"
    );
    Ok(())
}
