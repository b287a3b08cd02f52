//! Gives a new volume the data of a snapshot or of another volume.
//!
//! A clone gets its record last, like an empty image. What cannot be cloned is left to `copy`.

use super::clone_source::Cut;
use super::content_source::{Original, pool_within_reach, secrets_for, temporary_name};
use super::copy::{begin_copy, resume_copy};
use super::create::Creation;
use super::new_keys::{NewKeys, needs_own_volume_key, plan_copy, size_of_copy, store_keys};
use crate::ceph::{Features, Image, Layout, Pool, RbdSnapshot};
use crate::error::{Error, Result, ensure};
use crate::id::{SnapshotRef, VolumeId, VolumeRef};
use crate::operations::chain_limits::limit_depth;
use crate::operations::cleanup::flatten::flatten_later;
use crate::progress::step;
use crate::resolve;
use crate::resolve::finishing;
use crate::session::Session;
use crate::store::lifecycle::{Journey, carry_record, is_metadata_carried};
use crate::store::locks::LockedName;
use crate::store::snapshot::chain;
use crate::store::volume::removal;
use crate::store::{Contents, Record, VolumeImage};

pub fn restore(
    creation: &Creation<'_>,
    reference: &SnapshotRef,
    layout: &Layout,
    record: Record,
) -> Result<VolumeImage> {
    let (backend, secrets) = (&creation.controller.backend, secrets_for(creation, reference.cluster()));
    let id = resolve::require_snapshot_id_or_adopt(backend, reference, &secrets)?;
    let session = &finishing::connect(backend, &id.volume, &secrets)?;
    let mut source = finishing::require_snapshot(session, &id)?;
    let encryption = source.encryption();
    let original = Original(&source.holder, Some(&source.rbd));
    let (size, keys) = plan_copy(creation, &record, (session, original), encryption.as_ref())?;
    let record = record_of_clone(&source.holder, source.record.contents, record)?;
    let can_be_cloned = source.rbd.can_be_cloned()
        && source.holder.header.features.contains(Features::LAYERING)
        && !needs_own_volume_key(creation, encryption.as_ref());
    let Some(pool) = pool_within_reach(creation, &source.holder)?.filter(|_| can_be_cloned) else {
        return resume_copy(creation, begin_copy(creation, size, layout, record, keys)?);
    };
    let too_deep = prepare_parent(creation, session, &mut source.holder)?;
    let mut clone = clone_snapshot(creation, (&pool, &source.holder), &source.rbd, layout)?;
    let record = store_keys(creation.lock, &mut clone, record, keys)?;
    finish_clone(creation, clone, &source.holder, too_deep, size, record).map_err(Error::after_write)
}

pub fn clone_volume(
    creation: &Creation<'_>,
    reference: &VolumeRef,
    layout: &Layout,
    record: Record,
) -> Result<VolumeImage> {
    let (backend, secrets) = (&creation.controller.backend, secrets_for(creation, reference.cluster()));
    let id = &resolve::require_volume_id_or_adopt(backend, reference, &secrets)?;
    let session = &finishing::connect(backend, id, &secrets)?;
    let mut source = finishing::require_live_volume(session, id)?;
    source.own_record()?;
    size_of_copy(creation, Original(&source, None), source.encryption())?;
    let shares_keys = !needs_own_volume_key(creation, source.encryption());
    let Some(pool) = pool_within_reach(creation, &source)?.filter(|_| shares_keys) else {
        return copy_volume(creation, (session, id), layout, record);
    };
    ensure!(
        source.header.features.contains(Features::LAYERING),
        Invalid,
        "{source} lacks the feature layering, so it cannot be cloned; restore a snapshot of it"
    );
    let too_deep = prepare_parent(creation, session, &mut source)?;

    let (mut clone, parent, size, keys) = creation.ticket.with_snapshot(creation, (session, id), |cut| {
        ensure!(cut.source.image_id == source.image_id, Busy, "{source} has just been moved; retry");
        ensure!(!needs_own_volume_key(creation, cut.source.encryption()), Busy, "{source} has just changed; retry");
        let (size, keys) = plan_from_cut(creation, session, cut, &record)?;
        let clone = clone_snapshot(creation, (&pool, &cut.source), &cut.snapshot, layout)?;
        Ok((clone, cut.source.clone(), size, keys))
    })?;
    let record = store_keys(creation.lock, &mut clone, record, keys)?;
    let contents = parent.contents().unwrap_or(Contents::Used);
    let record = record_of_clone(&parent, contents, record)?;
    finish_clone(creation, clone, &parent, too_deep, size, record).map_err(Error::after_write)
}

/// Through a snapshot of its own, which a retry finds by its name.
fn copy_volume(
    creation: &Creation<'_>,
    volume: (&Session, &VolumeId),
    layout: &Layout,
    record: Record,
) -> Result<VolumeImage> {
    creation.ticket.leave()?;
    let name = temporary_name(creation.name);
    let cut = Cut::take(creation, volume, &name, |found| found == name)?;
    let record = record_of_clone(&cut.source, cut.source.contents().unwrap_or(Contents::Used), record)?;
    let planned = plan_from_cut(creation, volume.0, &cut, &record);
    match planned.and_then(|(size, keys)| begin_copy(creation, size, layout, record, keys)) {
        Ok(copy) => {
            drop(cut);
            resume_copy(creation, copy)
        }
        Err(error) => cut.remove().and(Err(error)),
    }
}

/// Completes the record of a new volume that starts with the data of `source`. `contents` describes that data.
fn record_of_clone(source: &VolumeImage, contents: Contents, mut new: Record) -> Result<Record> {
    new.contents = contents;
    Ok(carry_record(source.own_record()?, Journey::Clone, new))
}

/// The size and the keys of a volume that is made of this snapshot.
fn plan_from_cut(
    creation: &Creation<'_>,
    session: &Session,
    cut: &Cut,
    record: &Record,
) -> Result<(u64, Option<NewKeys>)> {
    let original = Original(&cut.source, Some(&cut.snapshot));
    let (size, keys) = plan_copy(creation, record, (session, original), cut.source.encryption())?;
    if keys.is_some() {
        // A KMS knows nothing of the lock that keeps these keys from being rotated.
        cut.lock.confirm()?;
    }
    Ok((size, keys))
}

/// Says whether the clone will be deep enough to need flattening.
fn prepare_parent(creation: &Creation<'_>, session: &Session, parent: &mut VolumeImage) -> Result<bool> {
    // The clone inherits the parent's record, which must not pass for its own.
    if parent.name.original() == *creation.name {
        let is_its_pool = |lock: &&LockedName| {
            (lock.pool().number(), lock.pool().namespace()) == (parent.pool.number(), parent.pool.namespace())
        };
        match creation.all_locks.iter().find(is_its_pool) {
            Some(lock) => removal::finish_rename(lock, parent)?,
            // The parent is in a pool outside the class.
            None => {
                let lock = LockedName::take(&parent.pool, &parent.name)?;
                removal::finish_rename(&lock, parent)?;
            }
        }
    }
    ensure!(
        parent.name != *creation.name,
        Conflict,
        "the source has the name {:?} itself; use another",
        creation.request.name
    );
    limit_depth(creation.controller, session, parent)
}

fn clone_snapshot(
    creation: &Creation<'_>,
    (pool, parent): (&Pool, &VolumeImage),
    snapshot: &RbdSnapshot,
    layout: &Layout,
) -> Result<VolumeImage> {
    let layout = layout.for_clone(parent.header.object_size);
    creation.create_image(|| creation.lock.clone_image((pool, &parent.name), snapshot, &layout))
}

fn finish_clone(
    creation: &Creation<'_>,
    mut clone: VolumeImage,
    parent: &VolumeImage,
    too_deep: bool,
    size: u64,
    record: Record,
) -> Result<VolumeImage> {
    chain::ensure_not_being_flattened(parent)?;
    // A clone goes by name, and a move to another data pool gives the name to another image.
    let link = clone.pool.parent_snapshot(&clone.image_id)?;
    ensure!(link.is_none_or(|(_, id, _)| id == parent.image_id), Busy, "{parent} has just been moved; retry");
    if size > clone.header.size {
        step(format_args!("growing {clone}"));
        Image::open(&clone.pool, &clone.image_id)?.grow(size)?;
        clone.header.size = size;
    }
    let keys = clone.pool.metadata_under(&clone.image_id, "")?.into_keys();
    let inherited = keys.filter(|key| !is_metadata_carried(key, Journey::Clone));
    let clone = creation.finish(clone, record, inherited.map(|key| (key, None)).collect())?;
    // If this is never reached, the hard limit catches up with the chain.
    if too_deep {
        flatten_later(creation.controller, creation.session, &clone)?;
    }
    Ok(clone)
}
