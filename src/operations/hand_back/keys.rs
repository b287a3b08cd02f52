//! Puts a key where ceph-csi looks for it. ceph-csi keeps one passphrase for each volume or snapshot, named for the
//! handle.
//!
//! The new key is stored before a record names it. The former keys are removed only after that, and the record lists
//! them until they are gone.

use super::Run;
use crate::ceph::{Image, MetadataChanges};
use crate::cephcsi::{complete_encryption, key_metadata};
use crate::error::{Result, ensure, error};
use crate::id::CephCsiHandle;
use crate::kms::{Encryption, EncryptionType};
use crate::store::encryption::unused_keys;
use crate::store::locks::LockedName;
use crate::store::{Contents, Record, VolumeImage, lifecycle, whole_luks_header};

/// Whether every key is named for the handle.
fn has_only(encryption: &Encryption, handle: &CephCsiHandle) -> bool {
    encryption.all_keys().all(|key| key.name == handle.to_string())
}

/// Whether an adopted volume's key has been rotated, or an earlier run has left former keys in the KMS.
pub fn need_hand_back(record: &Record) -> bool {
    let is_rotated = match (&record.encryption, &record.handle) {
        (Some(encryption), Some(handle)) => !has_only(encryption, handle),
        _ => false,
    };
    let has_former_keys = record.hand_back.as_ref().is_some_and(|hand_back| hand_back.former_keys.is_some());
    record.state().is_live() && (is_rotated || has_former_keys)
}

/// Stores the passphrase that opens `data` in the KMS, named for the handle. A dry run has no lock, and stores nothing.
///
/// Returns the encryption for the record, and the image metadata that ceph-csi reads.
pub(super) fn store_key(
    run: &Run<'_>,
    lock: Option<&LockedName>,
    present: &Encryption,
    data: &Image,
    contents: Contents,
    handle: &CephCsiHandle,
) -> Result<(Encryption, MetadataChanges)> {
    ensure!(
        present.kind == EncryptionType::Luks,
        Precondition,
        "it has fscrypt, and this driver has made it; delete it, or keep it with this driver"
    );
    let source = run.backend.key_provider(&run.session, present)?;
    let header = whole_luks_header(data)?;
    ensure!(
        header.is_some() || contents != Contents::Used,
        Precondition,
        "it has held data and has lost its LUKS header, so ceph-csi would format it; restore the header, or delete it"
    );
    let mut working = None;
    for key in present.all_keys() {
        let Some(passphrase) = source.fetch(key)? else { continue };
        let opens_header = match &header {
            Some(header) => header.is_opened_by(&passphrase)?,
            None => true,
        };
        if opens_header {
            working = Some(passphrase);
            break;
        }
    }
    let passphrase = working.ok_or_else(|| error!(Precondition, "no key in the KMS opens its LUKS header"))?;
    let mut new =
        Encryption { keys: Vec::new(), retired: Vec::new(), shared: false, skips_tenants: true, ..present.clone() };
    let target = run.backend.key_provider(&run.session, &new)?;
    target.ensure_may_receive_key_from(&source)?;
    let key = target.prepare_key(handle.to_string(), &passphrase)?;
    if let Some(lock) = lock {
        lock.confirm()?;
        target.store(&key, &passphrase)?;
    }
    new.keys.push(key);
    let metadata = key_metadata(&new, header.is_some());
    Ok((new, metadata))
}

/// Replaces the volume's keys with one key that is named for the handle. A dry run has no lock.
pub(super) fn move_keys(
    run: &Run<'_>,
    lock: Option<&LockedName>,
    image: &mut VolumeImage,
    handle: &CephCsiHandle,
) -> Result<()> {
    remove_former_keys(run, image)?;
    let record = image.own_record()?.clone();
    let Some(mut former) = record.encryption.clone() else { return Ok(()) };
    if has_only(&former, handle) {
        return Ok(());
    }
    ensure!(
        !(former.shared && former.has_keys_in_kms() && record.handle.is_some()),
        Precondition,
        "its key was rotated, and another site or a group snapshot may still need the one under its handle; clone it, and hand the clone back"
    );
    complete_encryption(image, &mut former)?;
    let (encryption, metadata) = store_key(run, lock, &former, &image.open_without_watch()?, record.contents, handle)?;
    let Some(lock) = lock else { return Ok(()) };
    let may_remove_former_keys = former.has_keys_in_kms() && !former.shared;
    let former_keys = if may_remove_former_keys { Some(former) } else { None };
    let mut record = record;
    record.encryption = Some(encryption);
    record.hand_back.get_or_insert_default().former_keys = former_keys;
    lifecycle::hand_back_volume(lock, image, record, metadata)?;
    remove_former_keys(run, image)
}

fn remove_former_keys(run: &Run<'_>, image: &mut VolumeImage) -> Result<()> {
    if run.request.dry_run {
        return Ok(());
    }
    unused_keys::remove_keys_replaced_by_hand_back(run.backend, &run.session, image)
}
