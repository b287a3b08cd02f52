//! The passphrases of encrypted volumes, and where they are kept.
//!
//! This module owns the KMS config and the providers. A key never changes under its name. So an old snapshot, or a mirror
//! that lags, still finds the passphrase that goes with its LUKS header. The caller decides when a key is no longer needed.

mod aws;
mod azure;
mod call_limit;
mod config;
mod encryption_type;
mod ibm;
mod kmip;
mod login;
mod metadata;
mod provider;
mod ttlv;
mod vault;
mod wrapped;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Result, ensure, error};
use crate::host::random;
pub use config::{DEFAULT_KMS, KmsConfig};
pub use encryption_type::EncryptionType;
pub use provider::Provider;
pub use vault::renew_vault_tokens;
pub use wrapped::Wrapped;

/// The size of the LUKS header, by which an encrypted image is larger than its volume.
pub const HEADER_BYTES: u64 = 16 << 20;
const PASSPHRASE_SECRET: &str = "encryptionPassphrase";

/// Finds a value among the request's secrets, or else the credentials.
pub type SecretLookup<'a> = &'a dyn Fn(&str) -> Result<Option<SecretString>>;

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Key {
    /// Its name in the KMS, or the salt that it is wrapped with.
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wrapped: Option<Wrapped>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// What a record says of its encryption.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Encryption {
    /// `None` for a volume of ceph-csi's that has no journal, until its attributes have told.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kms: Option<String>,
    /// The claim's namespace.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub tenant: String,
    /// The part of the image that does not count as the volume's size.
    pub header_bytes: u64,
    /// One opens the volume. There are several only while it gets a new one.
    pub keys: Vec<Key>,
    /// Earlier keys, oldest first, that a snapshot or a mirror may need.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retired: Vec<Key>,
    /// It has been mirrored, so another site may depend on its keys, and none is ever removed from Vault.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
    /// ceph-csi passes over a KMS entry's `tenants`, so its keys are where the entry itself says.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skips_tenants: bool,
    #[serde(rename = "fscrypt", skip_serializing_if = "EncryptionType::is_default")]
    pub kind: EncryptionType,
    /// It is a copy that has a volume key of its own, and not its source's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reencrypted: bool,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

impl Encryption {
    /// Whether any key is kept outside the image.
    pub fn has_outside_keys(&self) -> bool {
        self.kms.as_deref() != Some(DEFAULT_KMS) && self.all_keys().any(|key| key.wrapped.is_none())
    }

    /// The likeliest first.
    pub fn all_keys(&self) -> impl Iterator<Item = &Key> {
        self.keys.iter().chain(self.retired.iter().rev())
    }
}

/// As with ceph-csi, the text is the passphrase. IBM takes only standard base64, and other tools only the URL-safe kind.
pub fn new_passphrase() -> Result<SecretString> {
    loop {
        let text = STANDARD.encode(random::<32>()?);
        if !text.contains(['+', '/']) {
            return Ok(text.into());
        }
    }
}

fn passphrase_of(secrets: SecretLookup<'_>) -> Result<SecretString> {
    let missing =
        || error!(Precondition, "no {PASSPHRASE_SECRET} is given; add it to the provisioner's and the node's secrets");
    secrets(PASSPHRASE_SECRET)?.ok_or_else(missing)
}

fn known_tenant(tenant: &str) -> Result<&str> {
    ensure!(
        !tenant.is_empty(),
        Precondition,
        "the claim's namespace is not known; run the provisioner with --extra-create-metadata, \
         or on an image of ceph-csi's set the metadata key csi.storage.k8s.io/pvc/namespace"
    );
    Ok(tenant)
}

#[cfg(any(test, feature = "fuzz"))]
pub fn fuzz(bytes: &[u8]) {
    let _ = (ttlv::Items(bytes).all(0).count(), Wrapped::from_ceph_csi(&String::from_utf8_lossy(bytes)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_form_reads_and_is_written_the_same() {
        let line = include_str!("../../docs/formats.md").lines().find(|line| line.starts_with("{\"kms\"")).unwrap();
        let encryption: Encryption = serde_json::from_str(line).unwrap();
        assert_eq!(serde_json::to_string(&encryption).unwrap(), line);
    }
}
