//! One KMS entry, opened for one tenant. It either wraps passphrases for the record, or stores them itself.

use secrecy::{ExposeSecret, SecretString};

use super::call_limit::CallLimit;
use super::config::{Entry, KmsConfig, ProviderKind};
use super::metadata::Master;
use super::{Encryption, Key, SecretLookup, Wrapped, aws, azure, ibm, kmip, passphrase_of, vault};
use crate::error::{Result, bail, ensure};
use crate::fail_point;
use crate::host::luks::Origin;
use crate::kms::EncryptionType;

/// `name` is the key's. A provider may bind the wrapping to it.
pub trait Wrapper: Send + Sync {
    fn wrap(&self, name: &str, passphrase: &SecretString) -> Result<Wrapped>;

    fn unwrap(&self, name: &str, wrapped: &Wrapped) -> Result<SecretString>;
}

pub trait Store: Send + Sync {
    fn put(&self, name: &str, passphrase: &SecretString) -> Result<()>;

    /// `None` only if the KMS has said that it has no such key.
    fn get(&self, name: &str) -> Result<Option<SecretString>>;

    fn delete(&self, name: &str) -> Result<()>;

    /// The server, if it is not the operator but a tenant who has chosen it.
    fn tenants_choice(&self) -> Option<&str> {
        None
    }
}

enum Keeper {
    /// The secret's passphrase opens every volume.
    Passphrase(SecretString),
    /// The secret's passphrase unwraps each volume's own.
    Master(Master),
    Wrapper(Box<dyn Wrapper>),
    Store(Box<dyn Store>),
}

pub struct Provider {
    keeper: Keeper,
    call_limit: CallLimit,
    is_for_fscrypt: bool,
}

impl Provider {
    pub fn open(config: &KmsConfig, encryption: &Encryption, secrets: SecretLookup<'_>) -> Result<Self> {
        let Some(id) = &encryption.kms else {
            bail!(Precondition, "ceph-csi's journal is not here to say where the key is; stage the volume once");
        };
        let entry = config.entry(id).map_err(|error| error.about(format_args!("KMS {id:?}")))?;
        let call_limit = CallLimit::new(id, entry.kind, &encryption.tenant);
        let keeper = call_limit.run(|| Keeper::open(entry, encryption, secrets))?;
        Ok(Self { keeper, call_limit, is_for_fscrypt: encryption.kind == EncryptionType::Fscrypt })
    }

    /// Whether all its volumes have one passphrase, which a person has chosen.
    pub fn is_shared_passphrase(&self) -> bool {
        matches!(self.keeper, Keeper::Passphrase(_))
    }

    pub fn origin(&self) -> Origin {
        if self.is_shared_passphrase() { Origin::Chosen } else { Origin::Generated }
    }

    pub fn wraps(&self) -> bool {
        matches!(self.keeper, Keeper::Master(_) | Keeper::Wrapper(_))
    }

    pub fn stores(&self) -> bool {
        matches!(self.keeper, Keeper::Store(_))
    }

    /// For a passphrase that is to go from `source` to this one. A tenant may change its server at any moment.
    pub fn ensure_may_learn_from(&self, source: &Self) -> Result<()> {
        let Some(server) = self.tenants_choice().filter(|server| source.tenants_choice() != Some(server)) else {
            return Ok(());
        };
        bail!(Precondition, "the tenant's ConfigMap has chosen the server {server}, which gets no key from another")
    }

    fn tenants_choice(&self) -> Option<&str> {
        if let Keeper::Store(store) = &self.keeper { store.tenants_choice() } else { None }
    }

    /// What the record must hold before [`Self::store`] is called, so that no key is ever left behind.
    pub fn describe(&self, name: String, passphrase: &SecretString) -> Result<Key> {
        let wrapped = match &self.keeper {
            Keeper::Master(master) => Some(master.wrap(&name, passphrase)?),
            Keeper::Wrapper(wrapper) => Some(self.call_limit.run(|| {
                let wrapped = wrapper.wrap(&name, passphrase)?;
                ensure_returned(Some(wrapper.unwrap(&name, &wrapped)?), passphrase).map(|()| wrapped)
            })?),
            Keeper::Passphrase(_) | Keeper::Store(_) => None,
        };
        Ok(Key { name, wrapped, ..Key::default() })
    }

    pub fn store(&self, key: &Key, passphrase: &SecretString) -> Result<()> {
        let Keeper::Store(store) = &self.keeper else { return Ok(()) };
        fail_point::entering("store a key");
        self.call_limit.run(|| {
            store.put(&key.name, passphrase)?;
            fail_point::passed();
            ensure_returned(store.get(&key.name)?, passphrase)
        })
    }

    /// Stores new keys, and removes them again unless `is_wanted` succeeds afterwards.
    ///
    /// Another process may have taken over the work while this process was paused. That process may have removed the
    /// keys before they were there, and it will not look again.
    pub fn store_while(&self, keys: &[(Key, SecretString)], is_wanted: impl Fn() -> Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        for (key, passphrase) in keys {
            outcome = self.store(key, passphrase);
            if outcome.is_err() {
                break;
            }
        }
        if let Err(lost) = is_wanted() {
            for (key, _) in keys {
                if let Err(error) = self.remove(key) {
                    tracing::warn!("the unused key {} may stay in the KMS: {error}", key.name);
                    break;
                }
            }
            outcome?;
            return Err(lost);
        }
        outcome
    }

    /// `None` for a key that was named and never stored, or has been removed.
    pub fn fetch(&self, key: &Key) -> Result<Option<SecretString>> {
        match (&self.keeper, &key.wrapped) {
            (Keeper::Passphrase(passphrase), None) => Ok(Some(passphrase.clone())),
            // ceph-csi gives fscrypt the master passphrase itself.
            (Keeper::Master(Master(passphrase)), None) if self.is_for_fscrypt => Ok(Some(passphrase.clone())),
            (Keeper::Master(master), Some(wrapped)) => master.unwrap(&key.name, wrapped).map(Some),
            (Keeper::Wrapper(wrapper), Some(wrapped)) => {
                self.call_limit.run(|| wrapper.unwrap(&key.name, wrapped)).map(Some)
            }
            (Keeper::Store(store), _) => self.call_limit.run(|| store.get(&key.name)),
            _ => {
                bail!(Precondition, "the key {} was made with another type of KMS; restore its config entry", key.name)
            }
        }
    }

    pub fn remove(&self, key: &Key) -> Result<()> {
        let Keeper::Store(store) = &self.keeper else { return Ok(()) };
        fail_point::entering("remove a key");
        self.call_limit.run(|| store.delete(&key.name)).map(|()| fail_point::passed())
    }
}

impl Keeper {
    fn open(entry: Entry, encryption: &Encryption, secrets: SecretLookup<'_>) -> Result<Self> {
        let tenant = &encryption.tenant;
        Ok(match entry.kind {
            ProviderKind::Passphrase => Self::Passphrase(passphrase_of(secrets)?),
            ProviderKind::Metadata => Self::Master(Master::find(&entry, tenant, secrets)?),
            ProviderKind::Vault(login) => {
                Self::Store(Box::new(vault::Vault::connect(entry, login, encryption, secrets)?))
            }
            ProviderKind::Azure => Self::Store(Box::new(azure::KeyVault::connect(&entry, secrets)?)),
            ProviderKind::Kmip => Self::Wrapper(Box::new(kmip::Kmip::new(&entry, secrets)?)),
            ProviderKind::Aws => Self::Wrapper(Box::new(aws::Kms::with_access_key(&entry, secrets)?)),
            ProviderKind::AwsSts => Self::Wrapper(Box::new(aws::Kms::with_role(&entry, tenant, secrets)?)),
            ProviderKind::Ibm => Self::Wrapper(Box::new(ibm::KeyProtect::connect(&entry, secrets)?)),
        })
    }
}

/// A volume whose key can be written and not read would be lost.
fn ensure_returned(found: Option<SecretString>, given: &SecretString) -> Result<()> {
    let is_same = found.is_some_and(|found| found.expose_secret() == given.expose_secret());
    ensure!(is_same, Unavailable, "it does not return the key that it was just given");
    Ok(())
}
