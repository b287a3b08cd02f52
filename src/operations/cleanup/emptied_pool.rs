//! Removes what the driver has left in a pool after its volumes have been moved out, so that the pool can be deleted.

use std::collections::HashSet;

use super::move_orphans;
use super::purge::purge_now;
use crate::ceph::Pool;
use crate::error::Result;
use crate::id::is_image_name;
use crate::operations::Controller;
use crate::operations::catalog::CatalogEntry;
use crate::operations::migration::{remove_journal_entry, unless_busy};
use crate::operations::volume::flatten::{flatten_in_order, order_of_clones};
use crate::progress::poll;
use crate::session::Session;
use crate::store::locks::LOCK_TIMEOUT;

/// Retires the source images of finished moves, and purges the trash. `images` are the images that still use the pool.
///
/// A parent image in the trash stays until its clones are flattened. They are flattened only if `all_moves_are_done`,
/// because a clone that is still in the pool is detached from its parent by its own move.
pub fn clean_emptied_pool(
    controller: &Controller,
    images: &[(Session, Pool, CatalogEntry)],
    all_moves_are_done: bool,
) -> Result<()> {
    for (session, _, entry) in images {
        let Ok(Some(image)) = &entry.image else { continue };
        // A backup of a move's source image belongs to the admin, and must stay.
        let is_move_source = image.migration_source().is_some() && image.is_original() != Some(false);
        if is_move_source && entry.trash.is_none() {
            move_orphans::finish_move_and_retire_source(session, image)?;
            remove_journal_entry(&controller.backend, session, image)?;
        }
    }
    purge_pools(controller, images)?;
    if all_moves_are_done {
        flatten_clones_of_trashed_images(images)?;
    }
    purge_pools(controller, images)
}

fn purge_pools(controller: &Controller, images: &[(Session, Pool, CatalogEntry)]) -> Result<()> {
    let mut purged = HashSet::new();
    for (session, pool, _) in images {
        if purged.insert(pool.to_string()) {
            // A controller may hold a purge lock, and the lock of a run that was killed must first expire.
            poll(LOCK_TIMEOUT, || unless_busy(purge_now(controller, session, pool, None)))?;
        }
    }
    Ok(())
}

fn flatten_clones_of_trashed_images(images: &[(Session, Pool, CatalogEntry)]) -> Result<()> {
    for (_, pool, entry) in images {
        let Ok(Some(image)) = &entry.image else { continue };
        let is_ours = image.record.is_some() || is_image_name(&image.name);
        if is_ours && pool.has_trash_entry(&image.image_id)? && pool.has_snapshots(&image.image_id)? {
            flatten_in_order(&order_of_clones(image)?)?;
        }
    }
    Ok(())
}
