//! Removes a deleted volume's keys from the KMS.
//!
//! A record names a key before the key is stored, and until after it has been removed.

use super::pending_keys::{PendingRemoval, pending_key_removals};
use super::unused_keys;
use crate::ceph::{Mirroring, Pool};
use crate::error::{Kind, Result};
use crate::kms::{Encryption, KeyProvider};
use crate::session::{Backend, Session};
use crate::store::lifecycle;
use crate::store::snapshot::record::snapshot_records;
use crate::store::volume::image::VolumeImage;

/// Removes the keys of a deleted volume that has no snapshots left. Does nothing while the volume is retained. Returns
/// true if the KMS has refused, and the removal has been queued for a background job.
pub fn remove(backend: &Backend, session: &Session, image: &mut VolumeImage) -> Result<bool> {
    let Some(record) = image.record.clone() else { return Ok(false) };
    if !record.retention_left().is_zero() {
        return Ok(false);
    }
    let Some(encryption) = record.encryption else { return Ok(false) };
    if !may_have_keys_in_kms(backend, &encryption) {
        return Ok(false);
    }
    // An administrator may have moved a tombstone to the trash while its snapshots still need the keys.
    if !snapshot_records(image, "")?.is_empty() {
        return Ok(false);
    }

    // After this write, the delete cannot be rolled back and the volume cannot be undeleted.
    lifecycle::end_retention(image)?;
    if let Err(error) = remove_unused_keys(backend, session, image) {
        // If the KMS is down, the removal of the volume's own keys fails too, and the retry comes here again.
        tracing::warn!("keys that an import or a hand-back has left for {image} stay in the KMS: {error}");
    }

    let names: Vec<&str> = encryption.all_keys().map(|key| key.name.as_str()).collect();
    let mut is_pending = false;
    if encryption.shared || image.open_without_watch()?.mirroring()? != Mirroring::Off {
        tracing::warn!("the keys {names:?} stay in the KMS, since another site may have a copy of {image}");
    } else {
        match remove_from_kms(backend, session, &encryption) {
            Ok(provider) => {
                // The KMS token may come only with requests. The background jobs then have no token, so this call does
                // their work.
                if let Err(error) = finish_pending_removals(&image.pool, &encryption, &provider) {
                    tracing::warn!("keys of deleted volumes stay in the KMS: {error}");
                }
            }
            Err(error) if error.kind() == Kind::Unavailable => {
                return Err(error.about(format_args!("the keys of {image} must be removed first")));
            }
            // The tenant's token may have been deleted with its namespace, so the delete must not wait for a retry.
            Err(error) => {
                tracing::warn!("the keys {names:?} stay in the KMS until it lets them be removed: {error}");
                PendingRemoval::new(record.id.clone(), encryption.clone()).queue(&image.pool)?;
                is_pending = true;
            }
        }
    }

    lifecycle::set_encryption(image, Encryption { keys: Vec::new(), retired: Vec::new(), ..encryption })?;
    Ok(is_pending)
}

fn may_have_keys_in_kms(backend: &Backend, encryption: &Encryption) -> bool {
    if encryption.has_keys_in_kms() {
        return true;
    }
    // A clone that ceph-csi made may carry its parent's wrapped key, and still have a key of its own in Vault.
    let Some(kms_id) = &encryption.kms else { return false };
    !encryption.keys.is_empty() && backend.kms.is_store(kms_id)
}

/// Removes all keys of `encryption`, and returns the provider that it has opened for that.
fn remove_from_kms(backend: &Backend, session: &Session, encryption: &Encryption) -> Result<KeyProvider> {
    let provider = backend.key_provider(session, encryption)?;
    for key in encryption.all_keys() {
        provider.remove(key)?;
    }
    Ok(provider)
}

/// Removes the queued keys of other deleted volumes, as far as `provider` has access to them.
fn finish_pending_removals(pool: &Pool, opened_for: &Encryption, provider: &KeyProvider) -> Result<()> {
    for removal in pending_key_removals(pool)? {
        if removal.uses_same_provider_as(opened_for) {
            removal.finish(pool, provider)?;
        }
    }
    Ok(())
}

fn remove_unused_keys(backend: &Backend, session: &Session, image: &mut VolumeImage) -> Result<()> {
    unused_keys::remove_keys_of_imports(backend, session, image)?;
    unused_keys::remove_keys_replaced_by_hand_back(backend, session, image)
}
