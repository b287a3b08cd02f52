//! An encrypted volume's keys, from its creation to its removal.
//!
//! A record names a key before the key is stored, and until after it has been removed.

use secrecy::SecretString;

use super::create::Creation;
use super::record::Record;
use super::{Backend, OWNER_KEYS, Session, State, Stored};
use crate::ceph::Mirroring;
use crate::crypt::{Encryption, HEADER_BYTES, Provider, new_passphrase};
use crate::error::{Error, Kind, Result, ensure};

/// The keys of a volume that is about to be made.
pub struct NewKeys {
    provider: Provider,
    encryption: Encryption,
    passphrases: Vec<SecretString>,
}

impl Backend {
    pub fn key_provider(&self, session: &Session, encryption: &Encryption) -> Result<Provider> {
        Provider::open(&self.kms, encryption, &|name| {
            self.config.key_secret(session.cluster.id(), &session.secrets, name)
        })
    }

    /// For a deleted volume that has no snapshot left. It does nothing while the volume is retained.
    pub(super) fn remove_keys(&self, session: &Session, stored: &mut Stored) -> Result<()> {
        let Some(record) = stored.record.clone().filter(|record| record.retention_left().is_zero()) else {
            return Ok(());
        };
        // A clone of ceph-csi's may carry its parent's wrapped key, and have its own in Vault.
        let is_in_vault = |encryption: &Encryption| {
            !encryption.keys.is_empty() && encryption.kms.as_ref().is_some_and(|id| self.kms.is_vault(id))
        };
        let Some(encryption) = record.encryption.clone().filter(|found| found.has_outside_keys() || is_in_vault(found))
        else {
            return Ok(());
        };
        // An admin may have trashed a tombstone.
        if !stored.snapshot_records("")?.is_empty() {
            return Ok(());
        }
        // From here on it can neither turn back nor be undeleted.
        let record = Record { state: State::Discarded, retained_until: None, ..record };
        stored.commit(record.clone())?;
        let names: Vec<&str> = encryption.all_keys().map(|key| key.name.as_str()).collect();
        let remove = |provider: Provider| encryption.all_keys().try_for_each(|key| provider.remove(key));
        if encryption.shared || stored.peek()?.mirroring()? != Mirroring::Off {
            tracing::warn!("the keys {names:?} stay in the KMS, since another site may have a copy of {stored}");
        } else if let Err(error) = self.key_provider(session, &encryption).and_then(remove) {
            // The tenant's token may have gone with its namespace, for good.
            ensure!(
                error.kind != Kind::Unavailable,
                Unavailable,
                "the keys of {stored} must be removed first: {error}"
            );
            tracing::warn!("the keys {names:?} stay in the KMS: {error}");
        }
        stored.commit(Record {
            encryption: Some(Encryption { keys: Vec::new(), retired: Vec::new(), ..encryption }),
            ..record
        })
    }
}

impl Stored {
    pub fn encryption(&self) -> Option<&Encryption> {
        self.record.as_ref()?.encryption.as_ref()
    }

    /// A copy that was made by hand has its source's LUKS header, and shares that one's keys.
    pub fn inherited_encryption(&self) -> Result<Option<Encryption>> {
        Ok(self
            .foreign_record()?
            .and_then(|record| record.encryption)
            .map(|encryption| Encryption { shared: true, ..encryption }))
    }

    /// The volume's size, as its user knows it.
    pub fn capacity(&self) -> u64 {
        capacity_of(self.header.size, self.encryption())
    }

    pub fn set_encryption(&mut self, encryption: Encryption) -> Result<()> {
        let record = Record { encryption: Some(encryption), ..self.own_record()?.clone() };
        if self.record.as_ref() == Some(&record) { Ok(()) } else { self.commit(record) }
    }
}

pub fn capacity_of(image_bytes: u64, encryption: Option<&Encryption>) -> u64 {
    image_bytes.saturating_sub(encryption.map_or(0, |encryption| encryption.header_bytes))
}

impl Creation<'_> {
    pub(super) fn header_bytes(&self) -> u64 {
        if self.request.class.node.encryption.is_some() { HEADER_BYTES } else { 0 }
    }

    /// The size of the new image, for a source image of this size.
    pub(super) fn size_of_copy(&self, image_bytes: u64, source: Option<&Encryption>) -> Result<u64> {
        ensure!(
            source.is_some() == self.request.class.node.encryption.is_some(),
            Invalid,
            "the source is {}encrypted, and a copy must be the same; use another class",
            if source.is_some() { "" } else { "not " }
        );
        let capacity =
            self.request.range.choose_for_copy(capacity_of(image_bytes, source), self.request.class.object_size())?;
        Ok(capacity + self.header_bytes())
    }

    /// Writes nothing. A copy has its source's LUKS header, and so keeps that one's passphrases under names of its own.
    pub(super) fn plan_keys(&self, record: &Record, source: Option<&Encryption>) -> Result<Option<NewKeys>> {
        let (class, backend) = (&self.request.class, &self.volumes.backend);
        let Some(options) = &class.node.encryption else { return Ok(None) };
        let tenant = class.owner.get(OWNER_KEYS[1]).cloned().unwrap_or_default();
        let mut encryption =
            Encryption { kms: Some(options.kms.clone()), tenant, header_bytes: HEADER_BYTES, ..Encryption::default() };
        let provider = backend.key_provider(self.session, &encryption)?;
        let mut passphrases = Vec::new();
        match source {
            None => passphrases.push(new_passphrase()?),
            Some(source) => {
                let of_source = backend.key_provider(self.session, source)?;
                // The shared passphrase must not go where a tenant can read it, and cannot stand for another.
                let is_alike =
                    matches!(of_source, Provider::Passphrase(_)) == matches!(provider, Provider::Passphrase(_));
                ensure!(
                    is_alike,
                    Invalid,
                    "of the source and its copy, both must have the default KMS, or each a key of its own"
                );
                for key in source.all_keys() {
                    passphrases.extend(of_source.fetch(key)?);
                }
                ensure!(!passphrases.is_empty(), Precondition, "the source's key is not in its KMS");
            }
        }
        for (index, passphrase) in passphrases.iter().enumerate() {
            let name = if index == 0 { record.id.to_string() } else { format!("{}.{index}", record.id) };
            encryption.keys.push(provider.describe(name, passphrase)?);
        }
        Ok(Some(NewKeys { provider, encryption, passphrases }))
    }
}

/// Returns the record that makes `image` a volume. Until that is written, a retry removes the image with its keys.
pub(super) fn store_keys(image: &mut Stored, record: Record, keys: Option<NewKeys>) -> Result<Record> {
    let Some(NewKeys { provider, encryption, passphrases }) = keys else { return Ok(record) };
    let record = Record { encryption: Some(encryption.clone()), ..record };
    if encryption.has_outside_keys() {
        image.commit(Record { state: State::Discarded, ..record.clone() }).map_err(Error::unsettled)?;
        encryption
            .keys
            .iter()
            .zip(&passphrases)
            .try_for_each(|(key, passphrase)| provider.store(key, passphrase))
            .map_err(Error::unsettled)?;
    }
    Ok(record)
}
