//! Where ceph-csi has put an encrypted image's key.

use super::journal;
use crate::ceph::{MetadataChanges, Mirroring};
use crate::error::{Result, error};
use crate::id::{Handle, InstanceId, Uuid};
use crate::kms::EncryptionType;
use crate::kms::{Encryption, Key, Wrapped};
use crate::params::OWNER_KEYS;
use crate::session::Session;
use crate::store::VolumeImage;

/// Each in its present form, and in an old one.
const STATE_KEYS: [&str; 2] = ["rbd.csi.ceph.com/encrypted", ".rbd.csi.ceph.com/encrypted"];
const WRAPPED_KEYS: [&str; 2] = ["rbd.csi.ceph.com/dek", ".rbd.csi.ceph.com/dek"];
const HEADER_SIZE_KEY: &str = "rbd.csi.ceph.com/luks2HeaderSize";

fn first_of(image: &VolumeImage, keys: &[&str]) -> Result<Option<String>> {
    let found = image.pool.header(&image.image_id, keys)?.map(|header| header.metadata).unwrap_or_default();
    let mut values =
        keys.iter().filter_map(|key| found.get(*key)).map(|value| String::from_utf8_lossy(value).trim().to_owned());
    Ok(values.find(|value| !value.is_empty()))
}

pub fn is_encrypted(image: &VolumeImage, journal: Option<&journal::Entry>) -> Result<bool> {
    Ok(journal.and_then(journal::Entry::kms).is_some()
        || first_of(image, &[STATE_KEYS, WRAPPED_KEYS].concat())?.is_some())
}

/// `handle` names the key, or salts it.
pub fn encryption_of(
    image: &VolumeImage,
    journal: Option<&journal::Entry>,
    handle: &str,
) -> Result<Option<Encryption>> {
    if !is_encrypted(image, journal)? {
        return Ok(None);
    }
    // A member of a group snapshot has borrowed the key of its volume.
    let lender = journal.and_then(|entry| Some((entry.group()?.cluster, Uuid::at_end_of(entry.source()?)?)));
    let lender = lender.map(|(cluster, uuid)| Handle::new(&cluster, image.pool.number(), &uuid).to_string());
    let mut encryption = encryption_by_handle(image, lender.as_deref().unwrap_or(handle))?;
    encryption.shared |= lender.is_some();
    if journal.is_some_and(journal::Entry::uses_fscrypt) {
        // It notes a header on their snapshots and clones, which have none.
        encryption.kind = EncryptionType::Fscrypt;
        encryption.header_bytes = 0;
    }
    encryption.kms = journal.and_then(journal::Entry::kms).map(str::to_owned);
    journal.and_then(journal::Entry::owner).into_iter().for_each(|owner| owner.clone_into(&mut encryption.tenant));
    Ok(Some(encryption))
}

/// All that the image itself tells, which leaves out the KMS.
pub fn encryption_by_handle(image: &VolumeImage, handle: &str) -> Result<Encryption> {
    let wrapped = first_of(image, &WRAPPED_KEYS)?.as_deref().map(Wrapped::from_ceph_csi);
    let header_bytes = first_of(image, &[HEADER_SIZE_KEY])?.map_or(Ok(0), |text| text.parse());
    Ok(Encryption {
        kms: None,
        tenant: first_of(image, &[OWNER_KEYS[1]])?.unwrap_or_default(),
        header_bytes: header_bytes
            .map_err(|_| error!(Precondition, "the metadata key {HEADER_SIZE_KEY} of {image} is no number"))?,
        keys: vec![Key { name: handle.to_owned(), wrapped, ..Key::default() }],
        skips_tenants: true,
        shared: image.peek()?.mirroring()? != Mirroring::Off,
        ..Encryption::default()
    })
}

/// The members of a group snapshot have no key but the one under their volume's handle.
pub fn has_lent_its_key(session: &Session, image: &VolumeImage, instance: &InstanceId) -> Result<bool> {
    if image.own_record()?.handle.is_none() || !image.encryption().is_some_and(Encryption::has_outside_keys) {
        return Ok(false);
    }
    let (snapshots, name) = (journal::snapshot_entries(session, &image.pool, instance)?, image.name.original());
    Ok(snapshots.iter().any(|entry| entry.group().is_some() && entry.source() == Some(name.as_str())))
}

/// The metadata by which ceph-csi finds this one key.
pub fn key_metadata(encryption: &Encryption, has_header: bool) -> MetadataChanges {
    let wrapped =
        encryption.keys.first().and_then(|key| key.wrapped.as_ref()).map(|wrapped| wrapped.for_ceph_csi().into());
    let state = if has_header { "encrypted" } else { "encryptionPrepared" };
    let header_bytes = (encryption.header_bytes > 0).then(|| encryption.header_bytes.to_string().into());
    let values = [(STATE_KEYS[0], Some(state.into())), (WRAPPED_KEYS[0], wrapped), (HEADER_SIZE_KEY, header_bytes)];
    let old_forms = [STATE_KEYS[1], WRAPPED_KEYS[1]].map(|key| (key, None));
    values.into_iter().chain(old_forms).map(|(key, value)| (key.to_owned(), value)).collect()
}

/// Adds what the image says now: ceph-csi may have had it back and rotated its key, or its tenant may have been named.
pub fn complete_encryption(image: &VolumeImage, encryption: &mut Encryption) -> Result<()> {
    let Some(handle) = image.record.as_ref().and_then(|record| record.handle.as_ref()) else { return Ok(()) };
    let Encryption { tenant, mut keys, .. } = encryption_by_handle(image, &handle.to_string())?;
    keys.retain(|key| key.wrapped.is_some() && encryption.all_keys().all(|known| known != key));
    encryption.retired.splice(..0, keys);
    if encryption.tenant.is_empty() {
        encryption.tenant = tenant;
    }
    Ok(())
}
