//! Deletes what ceph-csi made: the image, then its temporary parent, then the journal, which
//! leads a retry to the rest.

use super::absence::confirm_absence;
use super::group_snapshot::remove_if_last;
use super::remains::Remains;
use crate::ceph::{ImageId, MetadataChanges, SnapshotKind};
use crate::cephcsi::journal::{self, Kind};
use crate::cephcsi::{encryption_of, entry_of, has_lent_its_key};
use crate::config::Secrets;
use crate::error::{Error, Result, ensure};
use crate::id::{Handle, ImageName, Reference};
use crate::kms::Encryption;
use crate::operations::Controller;
use crate::operations::cleanup::CleanupRequest;
use crate::operations::volume::delete::{delete_volume, dispose};
use crate::resolve::{Located, adopt_volume, record_for, usable_id};
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::markers::key::MarkerKey;
use crate::store::markers::{deletion, presence};
use crate::store::{Entry, VolumeImage, clear_headless, ensure_unused, lifecycle, remove_snapshots};
use crate::{fail_point, resolve};
use std::time::Duration;

/// `located` is where the handle has led, or `None` if no pool knows the handle.
pub fn delete_ceph_csi_volume(
    controller: &Controller,
    handle: &Handle,
    located: Option<&Located>,
    secrets: &Secrets,
) -> Result<()> {
    let Some(located) = located else {
        return confirm_absence(controller, handle, Kind::Volume, secrets);
    };
    let mut found = located.read()?;
    // rbd-mirror may remove this image later, and a delete at this site must then know that it has been here.
    if let Some(image) = &found
        && image.pool.is_mirrored(&image.image_id)?
    {
        presence::mark_handle_if_foreign(image, handle);
    }
    if let Some(image) = &found
        && image.is_left_to_primary(&image.peek()?)?
    {
        // The primary may be in the cluster that has not answered.
        return located.unanswered.clone().map_or_else(|| clear_journal(controller, located), Err);
    }
    // This comes before the adoption, which would make a backup without a record the original.
    let is_backup = match &found {
        Some(image) => resolve::is_backup_of_deleted_volume(&located.session, image, Some(handle))?,
        None => false,
    };
    if is_backup {
        found = None;
    }
    let remains = Remains::find(controller, located, Kind::Volume, found.as_ref())?;
    match found {
        Some(image) => {
            let mut image = adopt_volume(&controller.backend, located, image, handle)?;
            spare_borrowed_keys(controller, located, &mut image)?;
            let id = usable_id(&controller.backend, located, &image, secrets)?;
            remains.keep_proof(located)?;
            delete_volume(controller, &Reference::Own(id), secrets)?;
            presence::mark_handle_if_foreign(&image, handle);
        }
        None if is_backup => remains.keep_proof(located)?,
        None => {
            resolve::confirm_journaled_image_is_gone(located, handle)?;
            remains.keep_proof(located)?;
            discard(controller, located, &located.name, None)?;
        }
    }
    discard_remains(controller, located, remains)
        .and_then(|()| clear_journal(controller, located))
        .map_err(Error::after_write)
}

/// `located` is where the handle has led, or `None` if no pool knows the handle.
pub fn delete_ceph_csi_snapshot(
    controller: &Controller,
    handle: &Handle,
    located: Option<&Located>,
    secrets: &Secrets,
) -> Result<()> {
    let Some(located) = located else {
        return confirm_absence(controller, handle, Kind::Snapshot, secrets);
    };
    let found = located.read()?;
    let is_backup = match &found {
        Some(image) => resolve::is_backup_of_deleted_volume(&located.session, image, Some(handle))?,
        None => false,
    };
    let remains = match found {
        Some(image) if !is_backup => {
            // The marker names this image, so it does not hinder the next try if this delete is refused.
            deletion::mark_as(&image, &MarkerKey::of_handle(handle))?;
            Remains::default()
        }
        _ => Remains::find(controller, located, Kind::Snapshot, None)?,
    };
    if !is_backup {
        discard(controller, located, &located.name, None)?;
    }
    let group = located.journal.as_ref().and_then(journal::Entry::group);
    discard_remains(controller, located, remains)
        .and_then(|()| group.map_or(Ok(()), |group| remove_if_last(controller, &group, handle, secrets)))
        .and_then(|()| clear_journal(controller, located))
        .map_err(Error::after_write)
}

/// Settles what only the journal can tell, for an adopted image that is about to leave its pool. A clone goes on reading
/// from its temporary parent, which waits for it in the trash.
pub fn prepare_for_move(controller: &Controller, session: &Session, image: &mut VolumeImage) -> Result<()> {
    let Some((Kind::Volume, entry)) = entry_of(image)? else { return Ok(()) };
    let located = Located::from_journal(session, entry)?;
    spare_borrowed_keys(controller, &located, image)?;
    let remains = Remains::find(controller, &located, Kind::Volume, Some(image))?;
    remains.keep_proof(&located)?;
    discard_remains(controller, &located, remains)
}

fn spare_borrowed_keys(controller: &Controller, located: &Located, image: &mut VolumeImage) -> Result<()> {
    match image.encryption().cloned() {
        Some(encryption) if has_lent_its_key(&located.session, image, &controller.backend.instance)? => {
            lifecycle::set_encryption(image, Encryption { shared: true, ..encryption })
        }
        _ => Ok(()),
    }
}

fn clear_journal(controller: &Controller, located: &Located) -> Result<()> {
    located.journal.as_ref().map_or(Ok(()), |entry| entry.remove(&located.session, &controller.backend.instance))
}

pub fn discard_remains(controller: &Controller, located: &Located, remains: Remains) -> Result<()> {
    for mut image in remains.trashed {
        match &image.record {
            // A node had adopted it while the controller was still ceph-csi.
            Some(record) if record.state().is_live() && record.handle.is_some() => {
                lifecycle::mark_deleted(&mut image, Duration::ZERO)?
            }
            _ => mark_discarded(controller, located, &mut image)?,
        }
        controller.cleanup.request(&located.session, &located.pool, CleanupRequest::Purge(image.image_id.clone()));
    }
    if let Some(temp) = remains.temporary_parent {
        fail_point::named("takeover.temporary_parent");
        discard(controller, located, &temp.name, Some(&temp.image_id))?;
    }
    Ok(())
}

/// Disposes of an image that is no volume, from whatever state ceph-csi has left it in. Its
/// only snapshot, if it has one, is named after the located image. With `only`, an image that
/// has another ID is left alone.
pub fn discard(controller: &Controller, located: &Located, name: &ImageName, only: Option<&ImageId>) -> Result<()> {
    let lock = LockedName::take(&located.pool, name)?;
    // It fails if a move has had the lock before.
    let located_image = if *name == located.name { located.read()? } else { None };
    let mut image = match Entry::read(&located.pool, name)? {
        Entry::Headless => return clear_headless(&lock, name),
        Entry::Image(image) if only.is_none_or(|id| *id == image.image_id) => *image,
        Entry::Image(_) | Entry::Absent => return Ok(()),
    };
    // An image that has the name but that the lookup has skipped is somebody's copy.
    let is_located = located_image.is_some_and(|found| found.image_id == image.image_id);
    if *name == located.name && !is_located && image.departure().is_none() {
        return Ok(());
    }

    image.pool.drop_dangling_parent(&image.image_id)?;
    let opened = image.peek()?;
    image.ensure_not_secondary(&opened)?;
    let mut foreign = opened.snapshots()?;
    foreign.retain(|snapshot| snapshot.kind == SnapshotKind::User && snapshot.name != located.name.as_str());
    let foreign: Vec<_> = foreign.iter().map(|snapshot| &snapshot.name).collect();
    ensure!(
        foreign.is_empty(),
        Precondition,
        "{image} has the snapshots {foreign:?}, which ceph-csi did not make; remove them first"
    );
    ensure_unused(&image, &opened)?;
    drop(opened);
    mark_discarded(controller, located, &mut image)?;
    remove_snapshots(&image, |snapshot| snapshot.kind == SnapshotKind::User && snapshot.name == located.name.as_str())
        .map_err(Error::after_write)?;
    dispose(controller, &located.session, &lock, &mut image)
}

fn mark_discarded(controller: &Controller, located: &Located, image: &mut VolumeImage) -> Result<()> {
    if image.record.is_some() {
        ensure!(image.state().is_retired(), Precondition, "{image} is another volume; `rbd-csi volumes` lists it");
        return Ok(());
    }

    let mut record = record_for(&controller.backend, located, &image.name)?;
    // A temporary parent has no key of its own.
    if let Some(entry) = &located.journal
        && image.name == located.name
    {
        let key_name = Handle::new(located.session.cluster.id(), located.pool.number(), &entry.uuid).to_string();
        record.encryption = encryption_of(image, Some(entry), &key_name)?;
    }
    let outcome = lifecycle::adopt_snapshot_image(image, record, MetadataChanges::new())?;
    image.ensure_applied(outcome)
}
