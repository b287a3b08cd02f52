//! Removes the source of a move after the cutover.

use std::time::Duration;

use super::mover::unless_busy;
use super::report::SourceNote;
use crate::resolve;

use crate::cephcsi::entry_of;
use crate::config::Secrets;
use crate::error::Result;
use crate::id::{ClusterId, VolumeId};
use crate::operations::Controller;
use crate::operations::cleanup::move_orphans;
use crate::operations::cleanup::purge::purge_now;
use crate::progress;
use crate::session::{Backend, Session};
use crate::store::VolumeImage;
use crate::store::snapshot::chain;

/// Removes the sources that finished moves of `volume` have left. The volume is already served from its target, so a
/// failure to remove a source becomes a note, and a controller finishes the removal in the background.
pub(super) fn remove_sources(
    controller: &Controller,
    volume: &VolumeImage,
    secrets: &Secrets,
) -> Result<Vec<SourceNote>> {
    let mut notes = Vec::new();
    if !volume.has_moved() {
        return Ok(notes);
    }
    let Some(record) = &volume.record else { return Ok(notes) };
    let config = &controller.backend.config;
    let mut clusters = config.mapped_clusters(&record.id.cluster)?;
    if let Ok(entry) = config.cluster(&record.id.cluster) {
        clusters.push(entry.id.clone());
    }
    clusters.dedup();
    for cluster in &clusters {
        if let Err(error) = remove_sources_in(controller, cluster, &record.id, secrets, &mut notes) {
            notes.push(SourceNote::RemovalFailed(error));
        }
    }
    Ok(notes)
}

fn remove_sources_in(
    controller: &Controller,
    cluster: &ClusterId,
    id: &VolumeId,
    secrets: &Secrets,
    notes: &mut Vec<SourceNote>,
) -> Result<()> {
    let session = controller.backend.connect_to_other_cluster(cluster, secrets)?;
    for source in resolve::move_sources_in(&session, id)? {
        // A backup of a source has the source's name and record too.
        if source.is_original() == Some(false) {
            continue;
        }
        if let Some(note) = remove_source(controller, &session.within(source.pool.namespace()), &source)? {
            notes.push(note);
        }
    }
    Ok(())
}

/// Moves the source image to the trash and purges it. Returns a note if the source must stay in the trash.
fn remove_source(controller: &Controller, session: &Session, source: &VolumeImage) -> Result<Option<SourceNote>> {
    remove_journal_entry(&controller.backend, session, source)?;
    let clones = chain::clones_of_all_snapshots(source)?;
    move_orphans::finish_move_and_retire_source(session, source)?;
    if let Some(time_left) = source_retention_left(source) {
        return Ok(Some(SourceNote::Retained { source: Box::new(source.clone()), time_left }));
    }
    // If the image has clones, this frees only the data that the clones do not read.
    progress::begin_stage("freeing the old image", 0);
    unless_busy(purge_now(controller, session, &source.pool, Some(&source.image_id)))?;
    if !clones.is_empty() {
        let names = clones.iter().map(|clone| format!("{}/{}", clone.pool, clone.name)).collect();
        return Ok(Some(SourceNote::HasClones(names)));
    }
    Ok(None)
}

/// Returns how long the image must stay, if it is the source of a finished move and its retention has not ended.
pub fn source_retention_left(source: &VolumeImage) -> Option<Duration> {
    let time_left = source.record.as_ref()?.retention_left();
    if source.migration_source().is_none() || time_left.is_zero() {
        return None;
    }
    Some(time_left)
}

/// Removes the entry in ceph-csi's journal that leads to the source, which is no longer the volume.
pub fn remove_journal_entry(backend: &Backend, session: &Session, source: &VolumeImage) -> Result<()> {
    let under_original_name = VolumeImage { name: source.name.original(), ..source.clone() };
    let Some((_, entry)) = entry_of(&under_original_name)? else { return Ok(()) };
    // A hand-back may have written the entry again, for an image that has returned to this pool.
    if let Some(successor) = source.pool.image_id(&under_original_name.name)?
        && successor != source.image_id
        && entry.image_id() == Some(successor)
    {
        return Ok(());
    }
    entry.remove(session, &backend.instance)
}
