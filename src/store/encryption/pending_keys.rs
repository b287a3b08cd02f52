//! Keys of deleted volumes that the KMS has refused to remove. Their images do not wait for them.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::ceph::Pool;
use crate::error::Result;
use crate::id::VolumeId;
use crate::kms::{Encryption, Provider};
use crate::store::volume::record::{VERSION, decode, encode};

/// It exists in every pool that has had a volume, and RBD passes over keys that are not its own.
const DIRECTORY: &str = "rbd_directory";
/// The volume's ID follows.
const PREFIX: &str = "rbd-csi.keys.";

/// It is written once, and never changed.
#[derive(Deserialize, Serialize)]
pub struct PendingRemoval {
    version: u64,
    pub volume: VolumeId,
    pub encryption: Encryption,
}

pub fn pending_key_removals(pool: &Pool) -> Result<Vec<PendingRemoval>> {
    let notes = pool.read_notes(DIRECTORY, PREFIX)?.unwrap_or_default();
    let read =
        |(id, text): (&String, &String)| decode(text.as_bytes(), format_args!("the key {PREFIX}{id} of {DIRECTORY}"));
    notes.iter().filter_map(|note| read(note).transpose()).collect()
}

impl PendingRemoval {
    pub fn new(volume: VolumeId, encryption: Encryption) -> Self {
        Self { version: VERSION, volume, encryption }
    }

    pub fn queue(&self, pool: &Pool) -> Result<()> {
        match pool.swap_note(DIRECTORY, &self.key(), b"", Some(&encode(self)?)) {
            // An earlier try has done it.
            Err(cause) if cause.errno == Errno::CANCELED => Ok(()),
            queued => Ok(queued?),
        }
    }

    pub fn finish(&self, pool: &Pool, provider: &Provider) -> Result<()> {
        self.encryption.all_keys().try_for_each(|key| provider.remove(key))?;
        tracing::info!("removed the keys of the deleted volume {}", self.volume);
        Ok(pool.remove_note(DIRECTORY, &self.key(), &pool.read_note(DIRECTORY, &self.key())?)?)
    }

    /// Whether the provider that was opened for `other` serves these keys too.
    pub fn is_beside(&self, other: &Encryption) -> bool {
        let own = &self.encryption;
        (&own.kms, &own.tenant, own.skips_tenants) == (&other.kms, &other.tenant, other.skips_tenants)
    }

    fn key(&self) -> String {
        format!("{PREFIX}{}", self.volume)
    }
}
