//! A queue of the keys of deleted volumes that the KMS has refused to remove. The purge of an image does not wait for
//! the removal of these keys.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::ceph::Pool;
use crate::error::Result;
use crate::id::{VolumeId, digest};
use crate::kms::{Encryption, KeyProvider};
use crate::store::volume::record::{VERSION, decode, encode};

/// The object whose omap holds the queue. It exists in every pool that has had a volume, and RBD ignores omap keys that
/// are not its own.
const DIRECTORY: &str = "rbd_directory";
/// The start of the omap key of every queued removal.
const PREFIX: &str = "rbd-csi.keys";

/// Keys of one volume that nothing needs and that are still in the KMS. The entry is written once, and never changed.
#[derive(Deserialize, Serialize)]
pub struct PendingRemoval {
    version: u64,
    pub volume: VolumeId,
    pub encryption: Encryption,
    #[serde(skip)]
    omap_key: String,
}

pub fn pending_key_removals(pool: &Pool) -> Result<Vec<PendingRemoval>> {
    let mut removals = Vec::new();
    for (suffix, text) in pool.read_values(DIRECTORY, PREFIX)?.unwrap_or_default() {
        let omap_key = format!("{PREFIX}{suffix}");
        if let Some(removal) = decode(text.as_bytes(), format_args!("the key {omap_key} of {DIRECTORY}"))? {
            removals.push(PendingRemoval { omap_key, ..removal });
        }
    }
    Ok(removals)
}

impl PendingRemoval {
    /// Returns the entry for the keys that a deleted volume has used.
    pub fn of_own_keys(volume: VolumeId, encryption: Encryption) -> Self {
        let omap_key = format!("{PREFIX}.{volume}");
        Self { version: VERSION, volume, encryption, omap_key }
    }

    /// Returns an entry for keys that an import or a hand-back has left. A volume may have several such entries.
    /// Version 0.2 allows only one entry for each volume, so these entries have omap keys that it does not read.
    pub fn of_unused_keys(volume: VolumeId, encryption: Encryption) -> Result<Self> {
        let omap_key = format!("{PREFIX}-unused.{}", hex::encode(digest::<16>(&[&encode(&encryption)?])));
        Ok(Self { version: VERSION, volume, encryption, omap_key })
    }

    pub fn queue(&self, pool: &Pool) -> Result<()> {
        match pool.swap_value(DIRECTORY, &self.omap_key, b"", Some(&encode(self)?)) {
            // An earlier attempt has queued the removal.
            Err(cause) if cause.errno == Errno::CANCELED => Ok(()),
            queued => Ok(queued?),
        }
    }

    /// Removes the keys from the KMS, and then removes this entry from the queue.
    pub fn finish(&self, pool: &Pool, provider: &KeyProvider) -> Result<()> {
        provider.remove_all(&self.encryption)?;
        tracing::info!("removed the queued keys of volume {}", self.volume);

        let value = pool.read_value(DIRECTORY, &self.omap_key)?;
        Ok(pool.remove_value(DIRECTORY, &self.omap_key, &value)?)
    }

    /// Whether the provider that was opened for `other` can remove these keys too.
    pub fn uses_same_provider_as(&self, other: &Encryption) -> bool {
        let own = &self.encryption;
        own.kms == other.kms && own.tenant == other.tenant && own.skips_tenants == other.skips_tenants
    }
}
