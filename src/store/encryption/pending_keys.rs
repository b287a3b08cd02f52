//! A queue of the keys of deleted volumes that the KMS has refused to remove. The purge of an image does not wait for
//! the removal of these keys.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::ceph::Pool;
use crate::error::Result;
use crate::id::VolumeId;
use crate::kms::{Encryption, KeyProvider};
use crate::store::volume::record::{VERSION, decode, encode};

/// The object whose omap holds the queue. It exists in every pool that has had a volume, and RBD ignores omap keys that
/// are not its own.
const DIRECTORY: &str = "rbd_directory";
/// The omap key of a queued removal is this prefix followed by the volume's ID.
const PREFIX: &str = "rbd-csi.keys.";

/// The keys of one deleted volume that are still in the KMS. The entry is written once, and never changed.
#[derive(Deserialize, Serialize)]
pub struct PendingRemoval {
    version: u64,
    pub volume: VolumeId,
    pub encryption: Encryption,
}

pub fn pending_key_removals(pool: &Pool) -> Result<Vec<PendingRemoval>> {
    let mut removals = Vec::new();
    for (id, text) in pool.read_values(DIRECTORY, PREFIX)?.unwrap_or_default() {
        if let Some(removal) = decode(text.as_bytes(), format_args!("the key {PREFIX}{id} of {DIRECTORY}"))? {
            removals.push(removal);
        }
    }
    Ok(removals)
}

impl PendingRemoval {
    pub fn new(volume: VolumeId, encryption: Encryption) -> Self {
        Self { version: VERSION, volume, encryption }
    }

    pub fn queue(&self, pool: &Pool) -> Result<()> {
        match pool.swap_value(DIRECTORY, &self.key(), b"", Some(&encode(self)?)) {
            // An earlier attempt has queued the removal.
            Err(cause) if cause.errno == Errno::CANCELED => Ok(()),
            queued => Ok(queued?),
        }
    }

    /// Removes the keys from the KMS, and then removes this entry from the queue.
    pub fn finish(&self, pool: &Pool, provider: &KeyProvider) -> Result<()> {
        for key in self.encryption.all_keys() {
            provider.remove(key)?;
        }
        tracing::info!("removed the keys of the deleted volume {}", self.volume);

        let key = self.key();
        let value = pool.read_value(DIRECTORY, &key)?;
        Ok(pool.remove_value(DIRECTORY, &key, &value)?)
    }

    /// Whether the provider that was opened for `other` can remove these keys too.
    pub fn uses_same_provider_as(&self, other: &Encryption) -> bool {
        let own = &self.encryption;
        own.kms == other.kms && own.tenant == other.tenant && own.skips_tenants == other.skips_tenants
    }

    fn key(&self) -> String {
        format!("{PREFIX}{}", self.volume)
    }
}
