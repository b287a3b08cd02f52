//! GetSnapshot and ListSnapshots.

use crate::config::Secrets;
use crate::error::Result;
use crate::id::{SnapshotRef, VolumeRef};
use crate::operations::Controller;
use crate::operations::paging::{Listed, Page, PageRequest, walk_images};
use crate::resolve;
use crate::resolve::finishing;
use crate::store::{FoundSnapshot, Snapshot, all_of};

impl Listed for Snapshot {}

pub fn get_snapshot(controller: &Controller, id: &SnapshotRef, secrets: &Secrets) -> Result<Option<Snapshot>> {
    let Some(id) = &resolve::snapshot_id_or_adopt(&controller.backend, id, secrets)? else { return Ok(None) };
    finishing::find_snapshot(&finishing::connect(&controller.backend, &id.volume, secrets)?, id)?
        .as_ref()
        .map(FoundSnapshot::describe)
        .transpose()
}

pub fn list_snapshots(
    controller: &Controller,
    of: Option<&VolumeRef>,
    request: &PageRequest,
    secrets: &Secrets,
) -> Result<Page<Snapshot>> {
    let Some(volume) = of else { return walk_images(controller, request, secrets, |_, holder| all_of(holder)) };
    let mut pager = request.pager();
    for holder in resolve::adopt_snapshots_of(&controller.backend, volume, secrets)? {
        pager.add(&holder, all_of(&holder)?);
    }
    if let Some(volume) = &resolve::volume_id_or_adopt(&controller.backend, volume, secrets)?
        && let Some(holder) =
            finishing::find_image_by_id(&finishing::connect(&controller.backend, volume, secrets)?, volume)?
    {
        pager.add(&holder, all_of(&holder)?);
    }
    pager.finish()
}
