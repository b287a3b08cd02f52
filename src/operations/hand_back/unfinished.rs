//! Removes what a killed hand-back has made for a snapshot: a clone without a record, its journal entry and its key.
//!
//! The snapshot's record names the new handle before any of these exist. A clone that has its record is a snapshot of
//! its own, whose handle an administrator may have been given, so it is never removed here.

use super::{Run, keys};
use crate::cephcsi::journal::JournalKind;
use crate::error::{Kind, Result, ensure};
use crate::id::{CephCsiHandle, ImageName};
use crate::kms::{Encryption, VolumeKey};
use crate::operations::Controller;
use crate::operations::cleanup::CleanupRequest;
use crate::resolve::finishing;
use crate::session::{Backend, Session};
use crate::store::encryption::keys::{may_have_keys_in_kms, remove_or_queue};
use crate::store::locks::LockedName;
use crate::store::{
    FoundSnapshot, NameLookup, PendingRemoval, SnapshotRecord, VolumeImage, remove_name_without_header,
    remove_snapshots,
};

/// Writes the handle that the snapshot is about to get into the snapshot's record.
///
/// If the volume has been moved since an earlier run, that run has used another handle. The orphans of that run are
/// removed first.
pub(super) fn record_handle(run: &Run<'_>, found: &mut FoundSnapshot, handle: &CephCsiHandle) -> Result<()> {
    if found.record.hand_back.as_ref() == Some(handle) {
        return Ok(());
    }
    if let Some(earlier) = &found.record.hand_back
        && remove_image_and_journal_entry(run.backend, &run.session, earlier)? == CloneState::Removed
        && let Some(key) = key_of(run.backend, earlier, &found.image, &found.record)
    {
        run.backend.key_provider(&run.session, &key)?.remove_all(&key)?;
    }
    found.record.hand_back = Some(handle.clone());
    found.record.save(&found.image)
}

/// Removes the orphans of a hand-back when the snapshot is being deleted. It does nothing for any other snapshot.
/// The caller must remove the snapshot's record afterwards.
pub fn discard_unfinished_hand_back(
    controller: &Controller,
    session: &Session,
    holder_lock: &LockedName,
    holder: &VolumeImage,
    record: &SnapshotRecord,
) -> Result<()> {
    let Some(handle) = &record.hand_back else { return Ok(()) };
    holder_lock.assert_covers(&holder.pool, &holder.name);
    if remove_image_and_journal_entry(&controller.backend, session, handle)? == CloneState::Kept {
        return Ok(());
    }
    let Some(key) = key_of(&controller.backend, handle, holder, record) else { return Ok(()) };

    // The removal of the key may be delayed. Without the RBD snapshot, no hand-back can store that key again meanwhile.
    remove_snapshots(holder, |snapshot| record.describes(snapshot))?;
    let removal = PendingRemoval::of_unused_keys(record.id.volume.clone(), key)?;
    if remove_or_queue(&controller.backend, session, holder, &removal)? {
        controller.cleanup.request(session, &holder.pool, CleanupRequest::ScanOrphans);
    }
    Ok(())
}

/// Removes a clone that has no record. It fails if somebody has written to the clone.
pub(super) fn remove_clone(lock: &LockedName, name: &ImageName) -> Result<()> {
    let pool = lock.pool();
    match NameLookup::read(pool, name)? {
        NameLookup::Absent => _ = lock.clear_stale_name(name)?,
        NameLookup::MissingHeader => remove_name_without_header(lock, name)?,
        NameLookup::Image(unfinished) => {
            pool.drop_dangling_parent(&unfinished.image_id)?;
            ensure!(!unfinished.open_without_watch()?.has_data(false)?, Precondition, "{unfinished} is in the way");
            remove_snapshots(&unfinished, |snapshot| snapshot.name == name.as_str())?;
            remove_name_without_header(lock, name)?;
        }
    }
    Ok(())
}

/// What has become of the clone that a hand-back has begun.
#[derive(Eq, PartialEq)]
enum CloneState {
    /// The clone may have been finished, so the clone and its key must stay.
    Kept,
    /// The clone has been removed, or has never been made.
    Removed,
}

fn remove_image_and_journal_entry(backend: &Backend, session: &Session, handle: &CephCsiHandle) -> Result<CloneState> {
    // A finished clone may have been moved to another pool. The lookup follows such a move.
    let located = match finishing::locate_handle(backend, handle, JournalKind::Snapshot, None, &session.secrets) {
        Ok(Some(located)) => located,
        Ok(None) => return Ok(CloneState::Removed),
        Err(error) if matches!(error.kind(), Kind::Busy | Kind::Unavailable) => return Err(error),
        Err(error) => {
            tracing::warn!("whatever a killed hand-back has made for {handle} stays: {error}");
            return Ok(CloneState::Kept);
        }
    };
    let lock = LockedName::take(&located.pool, &located.name)?;
    if located.read()?.is_some_and(|image| image.record.is_some()) {
        return Ok(CloneState::Kept);
    }
    remove_clone(&lock, &located.name)?;
    if let Some(entry) = &located.journal {
        entry.remove(&located.session, &backend.instance)?;
    }
    Ok(CloneState::Removed)
}

/// Returns the key that a hand-back stores for the snapshot under `handle`, or `None` if it stores no key in a KMS.
fn key_of(
    backend: &Backend,
    handle: &CephCsiHandle,
    holder: &VolumeImage,
    record: &SnapshotRecord,
) -> Option<Encryption> {
    let present = record.encryption_on(holder)?;
    if !may_have_keys_in_kms(backend, &present) {
        return None;
    }
    let mut encryption = keys::settings_for_ceph_csi(&present);
    encryption.keys.push(VolumeKey { name: handle.to_string(), ..VolumeKey::default() });
    Some(encryption)
}
