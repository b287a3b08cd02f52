//! The keys of a reverted volume, whose LUKS header is the snapshot's again.
//!
//! No key is given up here. The volume's other keys are retired, and the next rotation removes the keys that no
//! snapshot needs.

use secrecy::{ExposeSecret, SecretString};

use super::RevertRequest;
use crate::cephcsi::{encryption_of, entry_of};
use crate::error::{Result, bail};
use crate::id::{Generation, Handle};
use crate::kms::{Encryption, Key, Provider};
use crate::session::{Backend, Session};
use crate::store::locks::LockedName;
use crate::store::{VolumeImage, lifecycle};

#[derive(Default)]
pub struct Plan {
    /// The keys that open the snapshot's LUKS header. Empty if they are not known.
    current: Vec<Key>,
    unstored: Option<(Provider, Key, SecretString)>,
}

/// Finds the keys that open the snapshot. It writes nothing. `ceph_csi_handle` is set if ceph-csi took the snapshot.
pub fn plan(
    backend: &Backend,
    session: &Session,
    image: &VolumeImage,
    request: &RevertRequest,
    ceph_csi_handle: Option<&Handle>,
) -> Result<Plan> {
    let Some(own) = image.encryption() else { return Ok(Plan::default()) };
    let (holder, recorded) = (&request.holder, request.record.as_ref());
    let Some(handle) = ceph_csi_handle else {
        let current = recorded.and_then(|record| record.encryption.as_ref()).map(|encryption| encryption.keys.clone());
        return Ok(Plan { current: current.unwrap_or_default(), unstored: None });
    };

    // A snapshot of ceph-csi's has its key under a name of its own, which goes with it.
    let theirs = match recorded {
        Some(record) => record.encryption_on(holder),
        None => encryption_of(holder, entry_of(holder)?.map(|(_, entry)| entry).as_ref(), &handle.to_string())?,
    };
    let Some(theirs) = theirs else { return Ok(Plan::default()) };
    let provider = backend.key_provider(session, own)?;
    let of_snapshot =
        backend.key_provider(session, &Encryption { kms: theirs.kms.clone().or(own.kms.clone()), ..theirs.clone() })?;
    let mut passphrase = None;
    for key in theirs.all_keys() {
        passphrase = of_snapshot.fetch(key)?;
        if passphrase.is_some() {
            break;
        }
    }
    let Some(passphrase) = passphrase else {
        bail!(Precondition, "the key of snapshot {} is not in its KMS", request.title)
    };
    for key in own.all_keys() {
        if provider.fetch(key)?.is_some_and(|known| known.expose_secret() == passphrase.expose_secret()) {
            return Ok(Plan { current: vec![key.clone()], unstored: None });
        }
    }
    provider.ensure_may_learn_from(&of_snapshot)?;
    let key = provider.describe(
        format!("{}.{}{}", image.own_record()?.id, Generation::random()?, Generation::random()?),
        &passphrase,
    )?;
    Ok(Plan { current: vec![key.clone()], unstored: Some((provider, key, passphrase)) })
}

impl Plan {
    /// Returns what the record is to say once the data is the snapshot's.
    pub fn store(self, lock: &LockedName, image: &mut VolumeImage) -> Result<Option<Encryption>> {
        let Some(mut encryption) = image.encryption().cloned() else { return Ok(None) };
        if let Some((provider, key, passphrase)) = &self.unstored {
            encryption.retired.push(key.clone());
            lifecycle::set_encryption(image, encryption.clone())?;
            provider.store_while(&[(key.clone(), passphrase.clone())], || lock.confirm())?;
        }
        if !self.current.is_empty() {
            encryption.retired.append(&mut encryption.keys);
            encryption.retired.retain(|key| !self.current.contains(key));
            encryption.keys = self.current;
        }
        Ok(Some(encryption))
    }
}
