//! Copies the data of a source that cannot be cloned, such as one in another Ceph cluster, or another tenant's encrypted one.
//!
//! The copy gets its record first, in the state `copying`. That notes how far it has come, so a retry goes on from there.
//! A volume is read through a temporary snapshot, which is removed when the record says that all has been copied.

use super::content_source::{secrets_for, temporary_name};
use super::create::Creation;
use super::new_keys::{NewKeys, store_keys};
use super::reencryption::{Readiness, prepare_reencryption};
use crate::ceph::{Image, Layout, RbdSnapshot, SnapshotKind};
use crate::error::{Error, Result, bail, ensure, error};
use crate::id::{SnapshotRef, VolumeRef};
use crate::kms::Encryption;
use crate::operations::copier::{Copier, CopySource, WriteMode};
use crate::operations::volume::delete::dispose;
use crate::progress::step;
use crate::resolve;
use crate::resolve::finishing;
use crate::session::Session;
use crate::store::{ContentSource, Record, SnapshotReader, VolumeImage, lifecycle, remove_snapshots};

pub fn begin_copy(
    creation: &Creation<'_>,
    size: u64,
    layout: &Layout,
    record: Record,
    keys: Option<NewKeys>,
) -> Result<VolumeImage> {
    let mut copy = creation.create_empty(size, layout)?;
    let record = store_keys(creation.lock, &mut copy, record, keys)?;
    lifecycle::start_copy(&mut copy, record).map_err(Error::after_write)?;
    Ok(copy)
}

pub fn resume_copy(creation: &Creation<'_>, mut copy: VolumeImage) -> Result<VolumeImage> {
    // This may take hours, and the source must not stay locked for it.
    creation.ticket.leave()?;
    let loss = match &creation.request.source {
        Some(ContentSource::Snapshot(source)) => fill_from_snapshot(creation, &mut copy, source),
        Some(ContentSource::Volume(source)) => fill_from_volume(creation, &mut copy, source),
        None => bail!(Internal, "{copy} is a copy of nothing"),
    };
    if let Some(loss) = loss.map_err(Error::after_write)? {
        lifecycle::abandon_copy(&mut copy)
            .and_then(|()| dispose(creation.controller, creation.session, creation.lock, &mut copy))
            .map_err(Error::after_write)?;
        return Err(loss);
    }
    let labels = creation.labels(copy.own_record()?, copy.header.size);
    lifecycle::finish_copy(&mut copy, labels).map_err(Error::after_write)?;
    Ok(copy)
}

/// Returns the answer for the caller, if the source has gone.
fn fill_from_snapshot(
    creation: &Creation<'_>,
    copy: &mut VolumeImage,
    reference: &SnapshotRef,
) -> Result<Option<Error>> {
    let (backend, secrets) = (&creation.controller.backend, secrets_for(creation, reference.cluster()));
    let mut is_whole = false;
    if let Some(id) = resolve::snapshot_id_or_adopt(backend, reference, &secrets)?
        && let session = finishing::connect(backend, &id.volume, &secrets)?
        && let Some(source) = finishing::find_snapshot(&session, &id)?
    {
        let from =
            Reading { session: &session, holder: &source.holder, snapshot: &source.rbd, keys: source.encryption() };
        is_whole = match fill(creation, copy, &from)? {
            Filled::Refused(refusal) => return Ok(Some(refusal)),
            filled => matches!(filled, Filled::Whole),
        };
        let has_left =
            !is_whole && finishing::find_snapshot(&finishing::connect(backend, &id.volume, &secrets)?, &id)?.is_some();
        ensure!(!has_left, Busy, "snapshot {reference} has just been moved; retry");
    }
    Ok((!is_whole).then(|| error!(NotFound, "snapshot {reference} was deleted before its copy was complete")))
}

/// Likewise.
fn fill_from_volume(creation: &Creation<'_>, copy: &mut VolumeImage, reference: &VolumeRef) -> Result<Option<Error>> {
    let (backend, secrets) = (&creation.controller.backend, secrets_for(creation, reference.cluster()));
    let (name, mut is_whole) = (temporary_name(creation.name), copy.own_record()?.copied == Some(copy.header.size));
    let is_meant = |snapshot: &RbdSnapshot| snapshot.kind == SnapshotKind::User && snapshot.name == name;
    if let Some(id) = resolve::volume_id_or_adopt(backend, reference, &secrets)?
        && let session = finishing::connect(backend, &id, &secrets)?
        && let Some(source) = finishing::find_image_by_id(&session, &id)?
        && let Some(snapshot) = source.peek()?.snapshots()?.into_iter().find(is_meant)
    {
        let from =
            Reading { session: &session, holder: &source, snapshot: &snapshot, keys: source.encryption().cloned() };
        is_whole = match fill(creation, copy, &from)? {
            Filled::Refused(refusal) => {
                return remove_snapshots(&source, |found| found.number == snapshot.number).map(|()| Some(refusal));
            }
            filled => matches!(filled, Filled::Whole),
        };
        if is_whole {
            lifecycle::note_copied_up_to(copy, copy.header.size)?;
            remove_snapshots(&source, |found| found.number == snapshot.number)?;
        }
    }
    Ok((!is_whole)
        .then(|| error!(Busy, "volume {reference} has lost the snapshot that it was being copied from; retry")))
}

struct Reading<'a> {
    session: &'a Session,
    holder: &'a VolumeImage,
    snapshot: &'a RbdSnapshot,
    keys: Option<Encryption>,
}

enum Filled {
    Whole,
    /// Reads from a snapshot that has been removed do not fail, but give other data.
    SourceIsGone,
    /// No retry with this snapshot would do better.
    Refused(Error),
}

fn fill(creation: &Creation<'_>, copy: &mut VolumeImage, from: &Reading<'_>) -> Result<Filled> {
    let filled = SnapshotReader::open(from.holder, from.snapshot).and_then(|source| {
        let filled = fill_if_possible(creation, copy, from, &source)?;
        source.verify()?;
        Ok(filled)
    });
    if from.holder.pool.is_snapshot_intact(&from.holder.image_id, from.snapshot.number)? {
        filled
    } else {
        Ok(Filled::SourceIsGone)
    }
}

fn fill_if_possible(
    creation: &Creation<'_>,
    copy: &mut VolumeImage,
    from: &Reading<'_>,
    source: &SnapshotReader,
) -> Result<Filled> {
    let target = Image::open(&copy.pool, &copy.image_id)?;
    let mut reencryption = None;
    if copy.encryption().is_some_and(|own| own.reencrypted) {
        let keys = from.keys.as_ref().ok_or_else(|| error!(Precondition, "{} has lost its keys", from.holder))?;
        match prepare_reencryption(creation, (from.session, &source.opened, keys), (copy, &target))? {
            Readiness::Ready(ready) => reencryption = Some(ready),
            Readiness::NothingToCopy => return Ok(Filled::Whole),
            Readiness::Refused(refusal) => return Ok(Filled::Refused(refusal)),
        }
    }
    step(format_args!("copying the snapshot to {copy}"));
    let start = copy.own_record()?.copied.unwrap_or(0).min(from.snapshot.size);
    let mode = WriteMode::Exact { reencryption: reencryption.as_deref() };
    let copier = Copier { source: CopySource::Snapshot(source), target: &target, mode };
    copier.restore_from(start, |copied| lifecycle::note_copied_up_to(copy, copied))?;
    Ok(Filled::Whole)
}
