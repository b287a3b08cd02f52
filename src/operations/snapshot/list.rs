//! GetSnapshot and ListSnapshots.

use crate::config::Secrets;
use crate::error::Result;
use crate::id::{SnapshotRef, VolumeRef};
use crate::operations::Controller;
use crate::operations::paging::{ListEntry, Page, PageRequest, walk_images};
use crate::resolve;
use crate::resolve::finishing;
use crate::store::{SnapshotDescription, describe_snapshots};

impl ListEntry for SnapshotDescription {}

pub fn get_snapshot(
    controller: &Controller,
    id: &SnapshotRef,
    secrets: &Secrets,
) -> Result<Option<SnapshotDescription>> {
    let Some(id) = &resolve::snapshot_id_or_adopt(&controller.backend, id, secrets)? else { return Ok(None) };
    let session = finishing::connect(&controller.backend, &id.volume, secrets)?;
    match finishing::find_snapshot(&session, id)? {
        Some(found) => Ok(Some(found.describe()?)),
        None => Ok(None),
    }
}

/// Returns a page of the snapshots of the volume `source`, or of all volumes if `source` is `None`.
pub fn list_snapshots(
    controller: &Controller,
    source: Option<&VolumeRef>,
    request: &PageRequest,
    secrets: &Secrets,
) -> Result<Page<SnapshotDescription>> {
    let Some(volume) = source else {
        return walk_images(controller, request, secrets, |_, holder| describe_snapshots(holder));
    };

    let mut pager = request.pager();
    // Each snapshot that ceph-csi has made is in an image of its own.
    for holder in resolve::adopt_snapshots_of(&controller.backend, volume, secrets)? {
        pager.add(&holder, describe_snapshots(&holder)?);
    }
    if let Some(id) = resolve::volume_id_or_adopt(&controller.backend, volume, secrets)? {
        let session = finishing::connect(&controller.backend, &id, secrets)?;
        if let Some(holder) = finishing::find_image_by_id(&session, &id)? {
            pager.add(&holder, describe_snapshots(&holder)?);
        }
    }
    pager.finish()
}
