//! Opens an encrypted volume's device, after making its LUKS header if the volume is new.

use std::slice;

use secrecy::SecretString;

use super::format::ensure_header;
use super::source::Source;
use crate::ceph::NameLock;
use crate::crypt::{Encryption, Key, Provider};
use crate::error::{Result, bail, error};
use crate::host::Device;
use crate::host::luks::{Luks, Opened, Origin};
use crate::host::mapping::Label;
use crate::legacy;
use crate::volume::Backend;

/// Returns the device that workloads are to use. That of a plain volume is `device` itself.
pub fn unlock(backend: &Backend, source: &mut Source, device: &Device, label: &Label) -> Result<Device> {
    let Some(known) = source.encryption.clone() else { return Ok(device.clone()) };
    if let Some(opened) = Opened::on(device)? {
        return Ok(opened.device);
    }
    // The record has been read again since the mapping, and may have a new key.
    let mut encryption = Encryption { kms: known.kms.clone(), ..source.stored.encryption().unwrap_or(&known).clone() };
    legacy::complete_encryption(&source.stored, &mut encryption)?;
    let provider = backend.key_provider(&source.session, &encryption)?;
    if !Luks::on(device)?.is_some_and(|luks| luks.header.has_keys) {
        let (_, passphrase) = first_key(&provider, &encryption, |passphrase| Ok(Some(passphrase.clone())))?;
        let origin = if matches!(provider, Provider::Passphrase(_)) { Origin::Chosen } else { Origin::Generated };
        // Nodes that share a new raw block volume all come here.
        let turn = NameLock::take(&source.stored.pool, &format!("luks@{}", source.stored.image_id))?;
        NameLock::hold_during(slice::from_ref(&turn), || {
            source.confirm()?;
            turn.confirm()?;
            ensure_header(source, device, &passphrase, origin)
        })?;
    }
    let luks = Luks::on(device)?.ok_or_else(|| error!(Internal, "cryptsetup left no header on {device}"))?;
    let opened = first_key(&provider, &encryption, |passphrase| luks.open(label, passphrase));
    let (key, opened) = opened.map_err(|error| error.about(&source.stored))?;
    let is_news = |recorded: &&Encryption| {
        !recorded.keys.contains(&key) || (&recorded.kms, &recorded.tenant) != (&encryption.kms, &encryption.tenant)
    };
    if let Some(mut recorded) = source.stored.encryption().filter(is_news).cloned() {
        // After a rollback or a failover, the header may be older than the record.
        recorded.retired.retain(|retired| *retired != key);
        recorded.keys.retain(|listed| *listed != key);
        recorded.keys.insert(0, key);
        source.stored.set_encryption(Encryption { kms: encryption.kms, tenant: encryption.tenant, ..recorded })?;
    }
    Ok(opened.device)
}

/// The first key for whose passphrase `attempt` gives a value.
pub fn first_key<T>(
    provider: &Provider,
    encryption: &Encryption,
    attempt: impl Fn(&SecretString) -> Result<Option<T>>,
) -> Result<(Key, T)> {
    let mut has_any = false;
    for key in encryption.all_keys() {
        let Some(passphrase) = provider.fetch(key)? else { continue };
        has_any = true;
        if let Some(value) = attempt(&passphrase)? {
            return Ok((key.clone(), value));
        }
    }
    let names: Vec<&str> = encryption.keys.iter().map(|key| key.name.as_str()).collect();
    match provider {
        Provider::Passphrase(_) => bail!(
            Precondition,
            "encryptionPassphrase does not open it; it must be the one that it was first staged with"
        ),
        _ if has_any => bail!(Precondition, "none of its keys {names:?} opens its LUKS header"),
        _ => bail!(Precondition, "its keys {names:?} are not in the KMS"),
    }
}
