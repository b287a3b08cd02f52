//! Removes a deleted volume's keys from the KMS.
//!
//! A record names a key before the key is stored, and until after it has been removed.

use super::pending_keys::{PendingRemoval, pending_key_removals};
use super::unused_keys;
use crate::ceph::{Mirroring, Pool};
use crate::error::{Kind, Result};
use crate::kms::{Encryption, Provider};
use crate::session::{Backend, Session};
use crate::store::lifecycle;
use crate::store::snapshot::record::snapshot_records;
use crate::store::volume::image::VolumeImage;

/// For a deleted volume that has no snapshot left. It does nothing while the volume is retained.
/// Says whether it has left the keys to the background.
pub fn remove(backend: &Backend, session: &Session, image: &mut VolumeImage) -> Result<bool> {
    let Some(record) = image.record.clone().filter(|record| record.retention_left().is_zero()) else {
        return Ok(false);
    };
    // A clone of ceph-csi's may carry its parent's wrapped key, and have its own in Vault.
    let is_in_store = |encryption: &Encryption| {
        !encryption.keys.is_empty() && encryption.kms.as_ref().is_some_and(|id| backend.kms.is_store(id))
    };
    let Some(encryption) = record.encryption.clone().filter(|found| found.has_outside_keys() || is_in_store(found))
    else {
        return Ok(false);
    };
    // An admin may have trashed a tombstone.
    if !snapshot_records(image, "")?.is_empty() {
        return Ok(false);
    }
    // From here on it can neither turn back nor be undeleted.
    lifecycle::end_retention(image)?;
    if let Err(error) = remove_unused_keys(backend, session, image) {
        // If the KMS is down, the removal of the volume's own keys fails too, and the retry comes here again.
        tracing::warn!("keys that an import or a hand-back has left for {image} stay in the KMS: {error}");
    }
    let names: Vec<&str> = encryption.all_keys().map(|key| key.name.as_str()).collect();
    let remove = |provider: Provider| encryption.all_keys().try_for_each(|key| provider.remove(key)).map(|()| provider);
    let mut is_pending = false;
    if encryption.shared || image.peek()?.mirroring()? != Mirroring::Off {
        tracing::warn!("the keys {names:?} stay in the KMS, since another site may have a copy of {image}");
    } else {
        match backend.key_provider(session, &encryption).and_then(remove) {
            Ok(provider) => catch_up(&image.pool, &encryption, &provider),
            Err(error) if error.kind() == Kind::Unavailable => {
                return Err(error.about(format_args!("the keys of {image} must be removed first")));
            }
            // The tenant's token may have gone with its namespace, for good.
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

/// The token may come only with requests, and then the background has none.
fn catch_up(pool: &Pool, opened_for: &Encryption, provider: &Provider) {
    let finished = pending_key_removals(pool).and_then(|pending| {
        pending
            .iter()
            .filter(|removal| removal.is_beside(opened_for))
            .try_for_each(|removal| removal.finish(pool, provider))
    });
    if let Err(error) = finished {
        tracing::warn!("keys of deleted volumes stay in the KMS: {error}");
    }
}

fn remove_unused_keys(backend: &Backend, session: &Session, image: &mut VolumeImage) -> Result<()> {
    unused_keys::remove_keys_of_imports(backend, session, image)?;
    unused_keys::remove_keys_replaced_by_hand_back(backend, session, image)
}
