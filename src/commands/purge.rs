//! `purge`: finds the deleted volume that a name means, and describes the result of its purge.

use serde::Serialize;

use super::Scope;
use super::reports::catalogue::VolumeSummary;
use super::selection::naming::{Prefer, VolumeName, choose, find_volume};
use crate::config::Secrets;
use crate::error::{Kind, Result};
use crate::operations::{Controller, images_awaiting_purge, is_backup_of_deleted_image, purge_volume};
use crate::session::Backend;
use crate::store::VolumeImage;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PurgeReport {
    pub volume: VolumeSummary,
    pub dry_run: bool,
    pub snapshots: Vec<String>,
    pub clones: Vec<String>,
}

pub fn purge(controller: &Controller, scope: &Scope, name: &VolumeName, dry_run: bool) -> Result<PurgeReport> {
    let (volume, image) = find_deleted(&controller.backend, scope, name)?;
    let purged = purge_volume(controller, &volume.with_image(image), dry_run, &Secrets::default())?;
    Ok(PurgeReport { volume, dry_run, snapshots: purged.snapshots, clones: purged.clones })
}

/// Finds the deleted volume that has this name.
///
/// Returns a live volume only if no deleted volume has the name, so that the caller can refuse it.
fn find_deleted(backend: &Backend, scope: &Scope, name: &VolumeName) -> Result<(VolumeSummary, VolumeImage)> {
    let listed = match find_volume(backend, name, Prefer::Deleted, &scope.membership) {
        Err(error) if error.kind() != Kind::NotFound => return Err(error),
        listed => listed,
    };
    let mut scope = scope.clone();
    let mut matches = Vec::new();
    let mut live_id = None;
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
    for image in images_awaiting_purge(&scope.distinct_pools(backend)?)? {
        if image.is_volume_elsewhere() || scope.membership.excludes(&image) {
            continue;
        }
        let volume = VolumeSummary::by_record(backend, &image)?;
        // A live volume with the same ID may use the keys that this image's record names.
        if name.fits(&volume) && live_id != Some(&volume.id) && !is_backup(backend, &image)? {
            matches.push((volume, image));
        }
    }
    if matches.is_empty() {
        // No volume has the name, or only a backup has it. The operation refuses to purge a backup.
        return listed;
    }
    choose(matches, name, Prefer::Deleted, &scope.membership)
}

fn is_backup(backend: &Backend, image: &VolumeImage) -> Result<bool> {
    is_backup_of_deleted_image(backend, image, &Secrets::default())
}
