//! The passphrases of encrypted volumes, and where they are kept.
//!
//! A key never changes under its name. So an old snapshot, or a mirror that lags, still finds the
//! passphrase that goes with its LUKS header.

mod config;
mod vault;
mod wrap;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::error::{Result, bail, ensure, error};
use crate::kubernetes;
pub use config::{DEFAULT_KMS, KmsConfig};
use config::{Entry, ProviderKind};
use vault::Vault;
pub use wrap::Wrapped;

/// The size of the LUKS header, by which an encrypted image is larger than its volume.
pub const HEADER_BYTES: u64 = 16 << 20;
const PASSPHRASE_SECRET: &str = "encryptionPassphrase";

/// Finds a value among the request's secrets, or else the credentials.
pub type SecretLookup<'a> = &'a dyn Fn(&str) -> Result<Option<SecretString>>;

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Key {
    /// Its name in Vault, or the salt that it is wrapped with.
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wrapped: Option<Wrapped>,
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

pub enum Provider {
    /// The secret's passphrase opens every volume.
    Passphrase(SecretString),
    /// The secret's passphrase unwraps each volume's own.
    Metadata(SecretString),
    Vault(Box<Vault>),
}

impl Provider {
    pub fn open(config: &KmsConfig, encryption: &Encryption, secrets: SecretLookup<'_>) -> Result<Self> {
        let Some(id) = &encryption.kms else {
            bail!(Precondition, "ceph-csi's journal is not here to say where the key is; stage the volume once");
        };
        let open = |entry: Entry| match entry.kind {
            ProviderKind::Passphrase => passphrase_of(secrets).map(Self::Passphrase),
            ProviderKind::Metadata => master_of(&entry, &encryption.tenant, secrets).map(Self::Metadata),
            ProviderKind::Vault(login) => {
                Vault::connect(entry, login, encryption, secrets).map(|vault| Self::Vault(Box::new(vault)))
            }
        };
        config.entry(id).and_then(open).map_err(|error| error.about(format_args!("KMS {id:?}")))
    }

    /// What the record must hold before [`Self::store`] is called, so that no key is ever left behind.
    pub fn describe(&self, name: String, passphrase: &SecretString) -> Result<Key> {
        let wrapped = match self {
            Self::Metadata(master) => Some(Wrapped::seal(master, &name, passphrase)?),
            Self::Passphrase(_) | Self::Vault(_) => None,
        };
        Ok(Key { name, wrapped })
    }

    pub fn store(&self, key: &Key, passphrase: &SecretString) -> Result<()> {
        if let Self::Vault(vault) = self { vault.put(&key.name, passphrase) } else { Ok(()) }
    }

    /// `None` for a key that was named and never stored, or has been removed.
    pub fn fetch(&self, key: &Key) -> Result<Option<SecretString>> {
        match (self, &key.wrapped) {
            (Self::Passphrase(passphrase), None) => Ok(Some(passphrase.clone())),
            (Self::Metadata(master), Some(wrapped)) => wrapped.open(master, &key.name).map(Some),
            (Self::Vault(vault), _) => vault.get(&key.name),
            _ => {
                bail!(Precondition, "the key {} was made with another type of KMS; restore its config entry", key.name)
            }
        }
    }

    pub fn remove(&self, key: &Key) -> Result<()> {
        if let Self::Vault(vault) = self { vault.delete(&key.name) } else { Ok(()) }
    }
}

/// As ceph-csi's: the text is the passphrase.
pub fn new_passphrase() -> Result<SecretString> {
    Ok(URL_SAFE.encode(random::<32>()?).into())
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| error!(Internal, "no random bytes: {cause}"))?;
    Ok(bytes)
}

fn passphrase_of(secrets: SecretLookup<'_>) -> Result<SecretString> {
    let missing =
        || error!(Precondition, "no {PASSPHRASE_SECRET} is given; add it to the provisioner's and the node's secrets");
    secrets(PASSPHRASE_SECRET)?.ok_or_else(missing)
}

fn master_of(entry: &Entry, tenant: &str, secrets: SecretLookup<'_>) -> Result<SecretString> {
    let Some(name) = entry.get("secretName") else { return passphrase_of(secrets) };
    let namespace = entry.get("secretNamespace").map_or_else(|| known_tenant(tenant), Ok)?;
    kubernetes::secret(namespace, name, PASSPHRASE_SECRET)?
        .ok_or_else(|| error!(Precondition, "the Secret {namespace}/{name} does not exist"))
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
