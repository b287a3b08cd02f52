//! The changes of the record that leave the image in its state.

use super::commit::{commit, commit_with};
use super::states::Event;
use crate::error::Result;
use crate::id::CephCsiHandle;
use crate::kms::Encryption;
use crate::params::{Limits, RecordedAccess};
use crate::store::locks::LockedName;
use crate::store::volume::formatting;
use crate::store::{Contents, Record, ReplicationOwner, VolumeImage};

/// Records what the volume holds. An image without a record can record only that its first mkfs is running.
pub fn set_contents(image: &mut VolumeImage, contents: Contents) -> Result<()> {
    let Some(mut record) = image.record.clone() else {
        return formatting::set_marker(image, contents == Contents::Formatting);
    };
    record.contents = contents;
    commit_if_changed(image, Event::ChangeContents, record)
}

/// Records that a workload may have written to the volume. Call it before any workload can.
/// `access` is recorded only if the record does not say yet how the volume was asked for.
pub fn mark_used(image: &mut VolumeImage, access: Option<&RecordedAccess>) -> Result<()> {
    let Some(mut record) = image.record.clone() else { return set_contents(image, Contents::Used) };
    record.contents = Contents::Used;
    record.unstaged = false;
    if record.access.is_none() {
        record.access = access.cloned();
    }
    commit_if_changed(image, Event::ChangeContents, record)
}

pub fn set_encryption(image: &mut VolumeImage, encryption: Encryption) -> Result<()> {
    let mut record = image.own_record()?.clone();
    record.encryption = Some(encryption);
    commit_if_changed(image, Event::ChangeKeys, record)
}

/// Records that a hand-back is about to store the volume's key under `handle`.
pub fn plan_key_for_handle(lock: &LockedName, image: &mut VolumeImage, handle: &CephCsiHandle) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    let mut record = image.own_record()?.clone();
    record.hand_back.get_or_insert_default().planned.add(&image.image_id, handle);
    commit_if_changed(image, Event::ChangeKeys, record)
}

/// Records that the keys which a hand-back has replaced are no longer in the KMS.
pub fn forget_replaced_keys(image: &mut VolumeImage) -> Result<()> {
    let mut record = image.own_record()?.clone();
    if let Some(hand_back) = &mut record.hand_back {
        hand_back.former_keys = None;
    }
    commit_if_changed(image, Event::ChangeKeys, record)
}

/// Changes the record and librbd's settings in one step. rbd-nbd applies the new limits at once, and a node with krbd
/// reads the record from time to time.
pub fn set_limits(image: &mut VolumeImage, limits: Limits) -> Result<()> {
    let mut record = image.own_record()?.clone();
    let settings = limits.librbd_settings(&record.limits, image.header.size);
    record.limits = limits;
    commit_with(image, Event::ChangeSettings, record, settings)?;
    // A client that has died cannot answer, and reads the header anyway when it comes back.
    if let Err(cause) = image.pool.notify_header_change(&image.image_id) {
        tracing::warn!("{cause}");
    }
    Ok(())
}

/// Records who controls the volume's mirroring. With `shares_keys`, it also records that another site may depend on
/// the volume's keys.
pub fn set_replication_owner(
    image: &mut VolumeImage,
    owner: Option<ReplicationOwner>,
    shares_keys: bool,
) -> Result<()> {
    let mut record = image.own_record()?.clone();
    record.replication_owner = owner;
    if let Some(encryption) = &mut record.encryption {
        encryption.shared |= shares_keys;
    }
    commit_if_changed(image, Event::ChangeSettings, record)
}

/// Records what a CreateVolume call has asked for, on a volume that ceph-csi made for an earlier try of that call.
pub fn record_create_request(image: &mut VolumeImage, record: Record) -> Result<()> {
    commit(image, Event::ChangeSettings, record)
}

fn commit_if_changed(image: &mut VolumeImage, event: Event, record: Record) -> Result<()> {
    if image.record.as_ref() == Some(&record) {
        return Ok(());
    }
    commit(image, event, record)
}
