//! Removes the keys of deleted volumes from the KMS, and retries the removals that the KMS has refused.

use super::CleanupRequest;
use crate::ceph::Pool;
use crate::error::Result;
use crate::operations::Controller;
use crate::session::Session;
use crate::store::encryption::keys;
use crate::store::{PendingRemoval, VolumeImage, pending_key_removals};

/// Removes the image's keys. If the KMS refuses, the removal is recorded in the pool, and a background job retries it.
pub fn remove_keys(controller: &Controller, session: &Session, image: &mut VolumeImage) -> Result<()> {
    let is_pending = keys::remove(&controller.backend, session, image)?;
    if is_pending {
        controller.cleanup.request(session, &image.pool, CleanupRequest::ScanOrphans);
    }
    Ok(())
}

/// Tries every removal that is recorded in the pool, even if some fail, and returns the first error.
pub fn retry_pending_removals(controller: &Controller, session: &Session, pool: &Pool) -> Result<()> {
    let mut result = Ok(());
    for removal in pending_key_removals(pool)? {
        let removed = retry_removal(controller, session, pool, &removal);
        if result.is_ok() {
            result = removed;
        }
    }
    result
}

fn retry_removal(controller: &Controller, session: &Session, pool: &Pool, removal: &PendingRemoval) -> Result<()> {
    let provider = controller.backend.key_provider(session, &removal.encryption)?;
    removal.finish(pool, &provider)
}
