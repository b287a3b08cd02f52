//! The keys of a volume that is being created, and the room for its LUKS header.
//!
//! A key is named in a discarded record before it goes to the KMS. So a retry removes the key together with the image.

use secrecy::SecretString;

use super::content_source::Original;
use super::create::{CreateRequest, Creation};
use crate::error::{Error, Result, ensure};
use crate::kms::EncryptionType;
use crate::kms::{DEFAULT_KMS, Encryption, HEADER_BYTES, Provider, new_passphrase};
use crate::params::{Capability, OWNER_KEYS};
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::{Record, VolumeImage, capacity_of, lifecycle, luks_header};

/// The keys of a volume that is about to be made.
pub struct NewKeys {
    provider: Provider,
    encryption: Encryption,
    passphrases: Vec<SecretString>,
}

impl NewKeys {
    pub fn header_bytes(&self) -> u64 {
        self.encryption.header_bytes
    }

    fn new(
        provider: Provider,
        mut encryption: Encryption,
        record: &Record,
        passphrases: Vec<SecretString>,
    ) -> Result<Self> {
        for (index, passphrase) in passphrases.iter().enumerate() {
            let name = if index == 0 { record.id.to_string() } else { format!("{}.{index}", record.id) };
            encryption.keys.push(provider.describe(name, passphrase)?);
        }
        Ok(Self { provider, encryption, passphrases })
    }
}

/// What the class asks for, as yet without keys.
fn wanted(creation: &Creation<'_>, capacity: u64) -> Option<Encryption> {
    let class = &creation.request.class;
    class.node.encryption.as_ref().map(|options| Encryption {
        kms: Some(options.kms.clone()),
        tenant: class.owner.get(OWNER_KEYS[1]).cloned().unwrap_or_default(),
        header_bytes: options.header_bytes(capacity),
        kind: options.kind,
        ..Encryption::default()
    })
}

/// For an empty volume. Writes nothing.
pub fn plan_keys(creation: &Creation<'_>, record: &Record, capacity: u64) -> Result<Option<NewKeys>> {
    let Some(encryption) = wanted(creation, capacity) else { return Ok(None) };
    let provider = creation.controller.backend.key_provider(creation.session, &encryption)?;
    NewKeys::new(provider, encryption, record, vec![new_passphrase()?]).map(Some)
}

/// Whether the copy is another tenant's or in another KMS, so that neither's key may open the other.
pub fn needs_own_volume_key(creation: &Creation<'_>, source: Option<&Encryption>) -> bool {
    let options = creation.request.class.node.encryption.as_ref();
    let Some(((source, copy), options)) = source.zip(wanted(creation, 0)).zip(options) else { return false };
    // What cannot be reencrypted could otherwise be restored nowhere.
    let is_unknown =
        source.tenant.is_empty() && (options.kind == EncryptionType::Fscrypt || options.cipher.integrity.is_some());
    // With the default KMS, one passphrase opens them all anyway.
    source.kms != copy.kms || (source.tenant != copy.tenant && !is_unknown && options.kms != DEFAULT_KMS)
}

/// The capacity of the copy and the size of its header. It refuses what no copy could honour.
pub fn size_of_copy(
    creation: &Creation<'_>,
    original: Original<'_>,
    source: Option<&Encryption>,
) -> Result<(u64, u64)> {
    let (CreateRequest { range, capabilities, class, .. }, image_bytes) = (creation.request, original.size());
    let ensure_same = |has: bool, wants: bool, what: &str| {
        let not = if has { "" } else { "not " };
        ensure!(has == wants, Invalid, "the source is {not}{what}, and a copy must be the same; use another class");
        Ok(())
    };
    ensure_same(source.is_some(), class.node.encryption.is_some(), "encrypted")?;
    let (present, minimum) = (capacity_of(image_bytes, source), Capability::minimum_bytes(capabilities));
    let capacity = range.choose_for_copy(present, minimum, class.object_size())?;
    let Some((source, options)) = source.zip(class.node.encryption.as_ref()) else { return Ok((capacity, 0)) };

    ensure_same(
        source.kind == EncryptionType::Fscrypt,
        options.kind == EncryptionType::Fscrypt,
        "encrypted with fscrypt",
    )?;
    let header = if source.kind == EncryptionType::Fscrypt {
        None
    } else {
        luks_header(&original.open()?)?.filter(|header| header.has_keys)
    };
    let (has_integrity, is_apart) =
        (header.is_some_and(|it| it.has_integrity), needs_own_volume_key(creation, Some(source)));
    ensure!(
        !((source.kind == EncryptionType::Fscrypt || has_integrity) && is_apart),
        Invalid,
        "with fscrypt or dm-integrity a copy cannot get keys of its own, so it must stay in its source's namespace and KMS"
    );
    let Some(header) = header else { return Ok((capacity, options.header_bytes(capacity).max(source.header_bytes))) };
    ensure_same(has_integrity, options.cipher.integrity.is_some(), "protected by dm-integrity")?;
    if has_integrity {
        ensure!(capacity == present, OutOfRange, "dm-integrity cannot grow; ask for {present} bytes");
        return Ok((capacity, source.header_bytes));
    }
    // After a short header, the source has more data than its record says.
    let surplus = if is_apart { image_bytes.saturating_sub(header.data_offset).saturating_sub(capacity) } else { 0 };
    Ok((capacity, (HEADER_BYTES + surplus).max(image_bytes.saturating_sub(capacity))))
}

/// The size of the new image, and its keys. Writes nothing.
///
/// A copy that keeps its source's LUKS header also keeps that one's passphrases, under names of its own.
pub fn plan_copy(
    creation: &Creation<'_>,
    record: &Record,
    (session, original): (&Session, Original<'_>),
    source: Option<&Encryption>,
) -> Result<(u64, Option<NewKeys>)> {
    let (backend, (capacity, header_bytes)) = (&creation.controller.backend, size_of_copy(creation, original, source)?);
    let Some((source, wanted)) = source.zip(wanted(creation, capacity)) else { return Ok((capacity, None)) };
    let encryption = Encryption { header_bytes, reencrypted: needs_own_volume_key(creation, Some(source)), ..wanted };
    let (provider, of_source) =
        (backend.key_provider(creation.session, &encryption)?, backend.key_provider(session, source)?);
    let mut passphrases =
        source.all_keys().filter_map(|key| of_source.fetch(key).transpose()).collect::<Result<Vec<_>>>()?;
    // ceph-csi stores the key of an fscrypt volume only at its first staging.
    ensure!(
        !passphrases.is_empty() || source.kind == EncryptionType::Fscrypt,
        Precondition,
        "the source's key is not in its KMS"
    );
    if encryption.reencrypted || passphrases.is_empty() {
        passphrases = vec![new_passphrase()?];
    } else {
        provider.ensure_may_learn_from(&of_source)?;
    }
    Ok((capacity + header_bytes, Some(NewKeys::new(provider, encryption, record, passphrases)?)))
}

/// Returns the record that makes `image` a volume. Until that is written, a retry removes the image with its keys.
pub fn store_keys(lock: &LockedName, image: &mut VolumeImage, record: Record, keys: Option<NewKeys>) -> Result<Record> {
    let Some(NewKeys { provider, encryption, passphrases }) = keys else { return Ok(record) };
    let mut record = record;
    record.encryption = Some(encryption.clone());
    if encryption.has_outside_keys() {
        lifecycle::name_new_keys(image, record.clone()).map_err(Error::after_write)?;
        let keys: Vec<_> = encryption.keys.into_iter().zip(passphrases).collect();
        provider.store_while(&keys, || lock.confirm()).map_err(Error::after_write)?;
    }
    Ok(record)
}
