//! Where ceph-csi has put an encrypted image's key.

use super::journal;
use crate::ceph::Mirroring;
use crate::crypt::{Encryption, Key};
use crate::error::{Result, ensure, error};
use crate::volume::{OWNER_KEYS, Stored};

/// Each in its present form, and in an old one.
const STATE_KEYS: [&str; 2] = ["rbd.csi.ceph.com/encrypted", ".rbd.csi.ceph.com/encrypted"];
const WRAPPED_KEYS: [&str; 2] = ["rbd.csi.ceph.com/dek", ".rbd.csi.ceph.com/dek"];
const HEADER_SIZE_KEY: &str = "rbd.csi.ceph.com/luks2HeaderSize";

fn first_of(stored: &Stored, keys: &[&str]) -> Result<Option<String>> {
    let found = stored.pool.header(&stored.image_id, keys)?.map(|header| header.metadata).unwrap_or_default();
    let mut values =
        keys.iter().filter_map(|key| found.get(*key)).map(|value| String::from_utf8_lossy(value).trim().to_owned());
    Ok(values.find(|value| !value.is_empty()))
}

pub fn is_encrypted(stored: &Stored, journal: Option<&journal::Entry>) -> Result<bool> {
    Ok(journal.and_then(journal::Entry::kms).is_some()
        || first_of(stored, &[STATE_KEYS, WRAPPED_KEYS].concat())?.is_some())
}

/// `handle` names the key, or salts it.
pub(super) fn encryption_of(
    stored: &Stored,
    journal: Option<&journal::Entry>,
    handle: &str,
) -> Result<Option<Encryption>> {
    if !is_encrypted(stored, journal)? {
        return Ok(None);
    }
    ensure!(
        !journal.is_some_and(journal::Entry::uses_fscrypt),
        Precondition,
        "ceph-csi has encrypted {stored} with fscrypt, which is not supported; use ceph-csi for it"
    );
    let mut encryption = encryption_by_handle(stored, handle)?;
    encryption.kms = journal.and_then(journal::Entry::kms).map(str::to_owned);
    journal.and_then(journal::Entry::owner).into_iter().for_each(|owner| owner.clone_into(&mut encryption.tenant));
    Ok(Some(encryption))
}

/// All that the image itself tells, which leaves out the KMS.
pub fn encryption_by_handle(stored: &Stored, handle: &str) -> Result<Encryption> {
    // Other providers keep another form here, and are refused by their names when they are needed.
    let wrapped = first_of(stored, &WRAPPED_KEYS)?.and_then(|text| serde_json::from_str(&text).ok());
    let header_bytes = first_of(stored, &[HEADER_SIZE_KEY])?.map_or(Ok(0), |text| text.parse());
    Ok(Encryption {
        kms: None,
        tenant: first_of(stored, &[OWNER_KEYS[1]])?.unwrap_or_default(),
        header_bytes: header_bytes
            .map_err(|_| error!(Precondition, "the metadata key {HEADER_SIZE_KEY} of {stored} is no number"))?,
        keys: vec![Key { name: handle.to_owned(), wrapped }],
        retired: Vec::new(),
        skips_tenants: true,
        shared: stored.peek()?.mirroring()? != Mirroring::Off,
    })
}

/// Adds what the image says now: ceph-csi may have had it back and rotated its key, or its tenant may have been named.
pub fn complete_encryption(stored: &Stored, encryption: &mut Encryption) -> Result<()> {
    let Some(handle) = stored.record.as_ref().and_then(|record| record.handle.as_ref()) else { return Ok(()) };
    let Encryption { tenant, mut keys, .. } = encryption_by_handle(stored, &handle.to_string())?;
    keys.retain(|key| key.wrapped.is_some() && encryption.all_keys().all(|known| known != key));
    encryption.retired.splice(..0, keys);
    if encryption.tenant.is_empty() {
        encryption.tenant = tenant;
    }
    Ok(())
}
