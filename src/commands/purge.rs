//! `purge`: ends the retention of a deleted volume, and frees it. In this order:
//!
//! 1. Under the locks that `undelete` takes, mark the record as discarded and no longer retained. From here on the
//!    volume cannot come back, so no later step can meet a live volume.
//! 2. End the deferment of its trash entry. If this came first, a controller could purge the image and leave its keys.
//! 3. Remove its keys and its data, with the code that a controller runs when a retention ends.
//!
//! The images that moves of the volume have left in the trash go first, because a repeat finds them only by the volume.
//! A purge that is cut short can be repeated. After the second step, a controller also finishes it.

use serde::Serialize;

use super::Scope;
use super::reports::catalogue::{Summary, items};
use super::selection::naming::{Prefer, VolumeName, choose, find_volume, session_of};
use crate::ceph::SnapshotKind;
use crate::error::{Kind, Result, bail, ensure};
use crate::fail_point;
use crate::operations::Controller;
use crate::operations::cleanup::purge::purge_now;
use crate::operations::cleanup::{SizeClass, tombstones};
use crate::session::Backend;
use crate::store::lifecycle;
use crate::store::locks::{LockedName, PurgeLock};
use crate::store::snapshot::chain;
use crate::store::{State, VolumeImage, pending_key_removals};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Purged {
    pub volume: Summary,
    pub dry_run: bool,
    /// The RBD snapshots that keep the volume's keys and a part of its data.
    pub snapshots: Vec<String>,
    /// The images that still read from the volume's image.
    pub clones: Vec<String>,
}

pub fn purge(controller: &Controller, scope: &Scope, name: &VolumeName, dry_run: bool) -> Result<Purged> {
    let backend = &controller.backend;
    let (volume, image) = find_deleted(backend, scope, name)?;
    ensure_purgeable(&volume, &image)?;
    ensure!(
        volume.own_instance,
        Precondition,
        "{} belongs to a driver with another --instanceid; purge it with that driver",
        volume.title()
    );
    let mut images = old_images(backend, scope, &image)?;
    images.push(image.clone());
    let mut clones = Vec::new();
    for image in &images {
        clones.extend(clones_of(image)?);
    }
    let purged = Purged { dry_run, snapshots: kept_snapshots(&image)?, clones, volume: volume.clone() };
    if dry_run {
        return Ok(purged);
    }

    for image in &images {
        free(controller, &volume, image)?;
    }
    let id = &image.own_record()?.id;
    ensure!(
        pending_key_removals(&image.pool)?.iter().all(|removal| removal.volume != *id),
        Precondition,
        "{} has been purged, but its keys could not be removed from the KMS; the controller keeps trying",
        volume.title()
    );
    Ok(purged)
}

/// Returns a live volume only if no deleted volume has the name, so that the caller can refuse it.
fn find_deleted(backend: &Backend, scope: &Scope, name: &VolumeName) -> Result<(Summary, VolumeImage)> {
    let listed = match find_volume(backend, (name, Prefer::Deleted), &scope.membership) {
        Err(error) if error.kind() != Kind::NotFound => return Err(error),
        listed => listed,
    };
    let (mut scope, mut matches, mut live_id) = (scope.clone(), Vec::new(), None);
    if let Ok((volume, image)) = &listed {
        if !volume.deleted {
            live_id = Some(&volume.id);
        }
        if matches!(name, VolumeName::Id(_)) {
            // The ID has led to its cluster, so the other clusters need not be reachable.
            scope.clusters = vec![image.pool.cluster().id().clone()];
        }
        if !volume.deleted || !is_backup(backend, image)? {
            matches.push((volume.clone(), image.clone()));
        }
    }
    // A volume whose purge was killed is no longer listed, and its claim may have a new volume by now.
    for image in images_awaiting_purge(backend, &scope)? {
        if image.is_away() || scope.membership.excludes(&image) {
            continue;
        }
        let volume = Summary::by_record(backend, &image)?;
        // A live volume with the same ID may use the keys that this image's record names.
        if name.fits(&volume) && live_id != Some(&volume.id) && !is_backup(backend, &image)? {
            matches.push((volume, image));
        }
    }
    if matches.is_empty() {
        let (_, image) = listed?;
        bail!(
            Precondition,
            "{image} is a copy of a deleted volume, and is not the volume; use `rbd` to remove the copy"
        );
    }
    choose(matches, name, Prefer::Deleted, &scope.membership)
}

fn is_backup(backend: &Backend, image: &VolumeImage) -> Result<bool> {
    tombstones::is_backup(&session_of(backend, image)?, image)
}

/// The images that the volume has been moved from, and that are still in the trash.
fn old_images(backend: &Backend, scope: &Scope, image: &VolumeImage) -> Result<Vec<VolumeImage>> {
    if !image.has_moved() {
        return Ok(Vec::new());
    }
    let (id, mut found) = (&image.own_record()?.id, Vec::new());
    for other in images_awaiting_purge(backend, scope)? {
        let is_old_image = other.departure().is_some_and(|departure| departure.landed);
        // A move marks its source as an original, so an image with another image's record is a backup of that source.
        let is_copy = other.is_original() == Some(false);
        if other.own_record()?.id == *id && is_old_image && !is_copy && other.pool.has_trash_entry(&other.image_id)? {
            found.push(other);
        }
    }
    Ok(found)
}

/// The deleted images that are in the trash, and the tombstones that still hold data which no snapshot needs.
fn images_awaiting_purge(backend: &Backend, scope: &Scope) -> Result<Vec<VolumeImage>> {
    let mut images = Vec::new();
    for (_, pool) in scope.distinct_pools(backend)? {
        for item in items(scope, &pool)? {
            let Ok(Some(image)) = item.image else { continue };
            let Some(record) = &image.record else { continue };
            let is_untrimmed_tombstone = record.state().is_retired() && !record.trimmed;
            if is_deleted(&image) && (item.trash.is_some() || is_untrimmed_tombstone) {
                images.push(image);
            }
        }
    }
    Ok(images)
}

fn is_deleted(image: &VolumeImage) -> bool {
    image.state() == State::Deleted || image.state().is_retired()
}

fn ensure_purgeable(volume: &Summary, image: &VolumeImage) -> Result<()> {
    let title = volume.title();
    ensure!(
        is_deleted(image),
        Precondition,
        "{title} has not been deleted, and purge frees only deleted volumes; `rbd-csi volumes --deleted` lists them"
    );
    if !image.pool.has_trash_entry(&image.image_id)? {
        // A delete that has not reached the trash or the tombstone turns back if the volume is in use.
        let has_tombstone_name = image.name != image.name.original();
        let is_tombstone =
            image.state().is_retired() && (has_tombstone_name || image.own_record()?.retained_until.is_some());
        ensure!(
            is_tombstone,
            Precondition,
            "the delete or undelete of {title} has not finished, so it may become live again; repeat that step first"
        );
    }
    image.ensure_not_secondary(&image.peek()?)
}

fn free(controller: &Controller, volume: &Summary, image: &VolumeImage) -> Result<()> {
    let has_clones = !clones_of(image)?.is_empty();
    fail_point::named("purge.end_retention");
    end_retention(volume, image)?;
    fail_point::named("purge.retention_ended");
    let session = session_of(&controller.backend, image)?;
    if !image.pool.has_trash_entry(&image.image_id)? {
        tombstones::clean_up(controller, &session, &image.pool, &image.name, SizeClass::Unlimited)?;
    }
    purge_now(controller, &session, &image.pool, Some(&image.image_id))?;
    ensure!(
        has_clones || !image.pool.has_trash_entry(&image.image_id)?,
        Precondition,
        "{image} can no longer be undeleted, but Ceph has refused to remove it; `rbd-csi doctor` says why"
    );
    Ok(())
}

fn end_retention(volume: &Summary, found: &VolumeImage) -> Result<()> {
    let _lock = LockedName::take(&found.pool, &found.name)?;
    let _purge_lock = PurgeLock::take(&found.pool, &found.image_id)?;
    // A controller may have purged the image meanwhile.
    let Some(mut image) = VolumeImage::read(&found.pool, &found.name, found.image_id.clone())? else { return Ok(()) };
    if image.record.is_none() || image.is_away() != found.is_away() {
        bail!(Busy, "{} has just been changed by another command; retry", volume.title());
    }
    ensure_purgeable(volume, &image)?;
    lifecycle::end_retention(&mut image)?;
    fail_point::named("purge.end_deferment");
    Ok(image.pool.end_deferment(&image.image_id)?)
}

fn kept_snapshots(image: &VolumeImage) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for snapshot in image.peek()?.snapshots()? {
        if matches!(snapshot.kind, SnapshotKind::User | SnapshotKind::Group) {
            names.push(snapshot.name);
        }
    }
    Ok(names)
}

fn clones_of(image: &VolumeImage) -> Result<Vec<String>> {
    Ok(chain::clones_in_the_way(image)?.iter().map(|clone| format!("{}/{}", clone.pool, clone.name)).collect())
}
