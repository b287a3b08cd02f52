//! Cleans up tombstones. A tombstone is the renamed image of a deleted volume, which stays because it has snapshots.
//!
//! The data that no snapshot needs is freed when the volume's retention ends. The tombstone goes to the trash when its
//! last snapshot is gone, also if the driver did not make that snapshot. The orphans of a move have names of the same
//! kind, so the same scan finds them.

use std::time::Duration;

use super::trim::trim_tombstone;
use super::{CleanupOutcome, CleanupRequest, SizeClass, move_orphans, retire_image};
use crate::ceph::{Mirroring, Pool};
use crate::error::Result;
use crate::id::ImageName;
use crate::operations::Controller;
use crate::resolve::finishing;
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::{NameLookup, SnapshotInventory, VolumeImage, snapshot_records};
use crate::{fail_point, resolve};

/// How often to check a tombstone that has snapshots of another program, such as a backup job. Nothing tells the driver
/// when that program has removed its snapshot.
const FOREIGN_RECHECK: Duration = Duration::from_secs(40);

/// Whether the name is that of a tombstone, or of the source or target image of a move.
pub fn may_need_cleanup(name: &ImageName) -> bool {
    name.is_migration_target() || *name != name.original()
}

/// Frees whatever is no longer needed of a tombstone, or of an orphan of a move. Any other image is left alone.
pub fn clean_up(
    controller: &Controller,
    session: &Session,
    pool: &Pool,
    name: &ImageName,
    size_limit: SizeClass,
) -> Result<CleanupOutcome> {
    let found = NameLookup::read(pool, name)?.into_image();
    // Somebody has copied one of the two images of a move. The driver must not remove that copy.
    if let Some(image) = &found
        && (image.migration_target().is_some() || image.migration_source().is_some())
        && image.is_original() == Some(false)
    {
        return Ok(CleanupOutcome::Done);
    }
    if name.is_migration_target() {
        if move_orphans::discard_target_if_abandoned(session, pool, name)? {
            controller.cleanup.request(session, pool, CleanupRequest::ScanTrash);
        }
        return Ok(CleanupOutcome::Done);
    }
    let Some(image) = found else { return Ok(CleanupOutcome::Done) };
    if image.migration_source().is_some() {
        move_orphans::finish_move_and_retire_source(session, &image)?;
        controller.cleanup.request(session, pool, CleanupRequest::Purge(image.image_id.clone()));
        return Ok(CleanupOutcome::Done);
    }
    clean_tombstone(controller, session, &image, size_limit)
}

fn clean_tombstone(
    controller: &Controller,
    session: &Session,
    tombstone: &VolumeImage,
    size_limit: SizeClass,
) -> Result<CleanupOutcome> {
    let Some(record) = &tombstone.record else { return Ok(CleanupOutcome::Done) };
    if !record.state().is_retired() {
        return Ok(CleanupOutcome::Done);
    }
    let has_driver_snapshots = !snapshot_records(tombstone, "")?.is_empty();
    if (record.trimmed && has_driver_snapshots) || tombstone.is_volume_elsewhere() {
        return Ok(CleanupOutcome::Done);
    }
    let opened = tombstone.open_without_watch()?;
    if opened.mirroring()? == Mirroring::Secondary {
        return Ok(CleanupOutcome::Done);
    }
    // A backup of a tombstone must keep its data, and its record names the keys of the original.
    if is_backup(session, tombstone)? || resolve::is_backup_of_deleted_volume(session, tombstone, None)? {
        fail_point::named("tend.keeps_copy");
        return Ok(CleanupOutcome::Done);
    }
    if !has_driver_snapshots && SnapshotInventory::read(tombstone, &opened)?.foreign_names().is_empty() {
        retire_tombstone(controller, session, tombstone)?;
        return Ok(CleanupOutcome::Done);
    }

    let retention_left = record.retention_left();
    if !record.trimmed && retention_left.is_zero() {
        let size = SizeClass::of(&tombstone.header);
        if size > size_limit {
            return Ok(CleanupOutcome::TooLarge(size));
        }
        trim_tombstone(tombstone)?;
    }
    Ok(match (has_driver_snapshots, retention_left.is_zero()) {
        (true, true) => CleanupOutcome::Done,
        (true, false) => CleanupOutcome::RunAgainAfter(retention_left),
        (false, true) => CleanupOutcome::RunAgainAfter(FOREIGN_RECHECK),
        (false, false) => CleanupOutcome::RunAgainAfter(retention_left.min(FOREIGN_RECHECK)),
    })
}

/// Whether the image is a copy of a deleted volume's image.
///
/// A copy in a pool that its ID does not lead to still counts as a backup after the original is gone.
pub fn is_backup(session: &Session, tombstone: &VolumeImage) -> Result<bool> {
    if tombstone.is_original() == Some(false)
        && !tombstone.is_where_its_id_leads()
        && !tombstone.pool.is_mirrored(&tombstone.image_id)?
    {
        return Ok(true);
    }
    finishing::is_copy(session, tombstone)
}

fn retire_tombstone(controller: &Controller, session: &Session, found: &VolumeImage) -> Result<()> {
    let lock = LockedName::try_take(&found.pool, &found.name)?;
    let Some(mut tombstone) = reread_if_still_discarded(found)? else { return Ok(()) };
    let inventory = SnapshotInventory::read(&tombstone, &tombstone.open_without_watch()?)?;
    retire_image(controller, session, &lock, &mut tombstone, &inventory, false)
}

fn reread_if_still_discarded(found: &VolumeImage) -> Result<Option<VolumeImage>> {
    match found.reread()? {
        Some(current) if current.state().is_retired() => Ok(Some(current)),
        _ => Ok(None),
    }
}
