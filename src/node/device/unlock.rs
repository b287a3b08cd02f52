//! An encrypted volume's keys on a node: writing its first LUKS header, and opening it.

use std::path::Path;

use secrecy::SecretString;

use super::header_turn::with_header;
use crate::cephcsi::complete_encryption;
use crate::error::{Result, bail, ensure, error};
use crate::host::luks::{Luks, Origin};
use crate::host::mapping::Label;
use crate::host::{Device, fscrypt};
use crate::kms::EncryptionType;
use crate::kms::{Encryption, Key, Provider, new_passphrase};
use crate::node::filesystem::format::ensure_header;
use crate::node::staging::source::Source;
use crate::node::volume_mount::VolumeMount;
use crate::session::Backend;
use crate::store::lifecycle;
use crate::store::locks::LuksFormatLock;

/// The keys that may open a volume, and where they are kept.
pub struct Keyring {
    encryption: Encryption,
    provider: Provider,
}

impl Keyring {
    /// `None` for a plain volume.
    pub fn of(backend: &Backend, source: &Source) -> Result<Option<Self>> {
        let Some(known) = &source.encryption else { return Ok(None) };
        // The record has been read again since the mapping, and may have a new key.
        let mut encryption = Encryption {
            kms: known.kms.clone(),
            kind: known.kind,
            ..source.image.encryption().unwrap_or(known).clone()
        };
        complete_encryption(&source.image, &mut encryption)?;
        Ok(Some(Self { provider: backend.key_provider(&source.session, &encryption)?, encryption }))
    }

    /// Fails if the device has no header and is not provably new.
    pub fn write_header_if_new(&self, node: &str, source: &mut Source, device: &Device, label: &Label) -> Result<()> {
        let has_header = || Luks::on(device).map(|luks| luks.is_some_and(|luks| luks.header.has_keys));
        if has_header()? {
            return Ok(());
        }
        let ((_, passphrase), origin) = (self.any_key()?, self.provider.origin());
        // Nodes that share a new raw block volume all come here.
        let lock = LuksFormatLock::take(&source.image.pool, &source.image.image_id)?;
        source.confirm()?;
        // Neither a reader nor one who comes second writes anything.
        if device.is_read_only()? || has_header()? {
            return ensure_header(source, (device, label), &passphrase, origin);
        }
        let image = source.image.clone();
        with_header(&lock, &image, node, || ensure_header(source, (device, label), &passphrase, origin))
    }

    /// Fails if no key can be fetched.
    pub fn ensure_has_key(&self) -> Result<()> {
        self.any_key().map(drop)
    }

    /// Fails unless a key opens the volume, which is staged and works.
    pub fn ensure_opens(&self, staged: &VolumeMount) -> Result<()> {
        if self.encryption.kind == EncryptionType::Fscrypt {
            return self.unlock_directory(&staged.mount.path, false).map(drop);
        }
        let device = &staged.mapping.device;
        let luks = Luks::on(device)?.ok_or_else(|| error!(Precondition, "{device} has lost its LUKS header"))?;
        first_key(&self.provider, &self.encryption, |passphrase| Ok(luks.accepts(passphrase)?.then_some(()))).map(drop)
    }

    fn any_key(&self) -> Result<(Key, SecretString)> {
        first_key(&self.provider, &self.encryption, |passphrase| Ok(Some(passphrase.clone())))
    }

    /// For a filesystem with fscrypt that is mounted at `root`. A writer sets up a new one. Returns the key that has opened it.
    pub fn unlock_directory(&self, root: &Path, is_writer: bool) -> Result<Key> {
        if let Some(directory) = fscrypt::Directory::find(root)? {
            let unlock = |passphrase: &SecretString| Ok(directory.unlock(passphrase)?.then_some(()));
            return first_key(&self.provider, &self.encryption, unlock).map(|(key, ())| key);
        }
        ensure!(is_writer, Precondition, "it has no encrypted directory yet; stage it for writing first");
        // ceph-csi stores it only now.
        if let [key] = &self.encryption.keys[..]
            && self.provider.fetch(key)?.is_none()
        {
            self.provider.store(key, &new_passphrase()?)?;
        }
        let (key, passphrase) = self.any_key()?;
        // A key that is wrapped or stored may still be a person's: ceph-csi's master passphrase.
        let origin = if self.provider.stores() { Origin::Generated } else { Origin::Chosen };
        fscrypt::Directory::set_up(root, &passphrase, origin).map(|_| key)
    }

    /// Returns the key that has opened the device, and the decrypted device. It writes nothing.
    pub fn unlock(&self, source: &Source, device: &Device, label: &Label) -> Result<(Key, Device)> {
        let luks = Luks::on(device)?.ok_or_else(|| error!(Internal, "cryptsetup left no header on {device}"))?;
        let opened = first_key(&self.provider, &self.encryption, |passphrase| luks.open(label, passphrase));
        opened.map(|(key, opened)| (key, opened.device)).map_err(|error| error.about(&source.image))
    }

    /// Makes `key` the record's current one. After a rollback or a failover, the header may be older than the record.
    pub fn record_working_key(self, source: &mut Source, key: Key) -> Result<()> {
        let header_bytes =
            if self.encryption.kind == EncryptionType::Fscrypt { 0 } else { self.encryption.header_bytes };
        // Without ceph-csi's journal, nothing but the attributes has told of fscrypt.
        if source.image.record.as_ref().is_some_and(|record| record.encryption.is_none()) {
            return lifecycle::set_encryption(&mut source.image, Encryption { header_bytes, ..self.encryption });
        }
        let Encryption { kms, tenant, kind, .. } = self.encryption;
        let is_news = |recorded: &&Encryption| {
            !recorded.keys.contains(&key) || (&recorded.kms, &recorded.tenant) != (&kms, &tenant)
        };
        let Some(mut recorded) = source.image.encryption().filter(is_news).cloned() else { return Ok(()) };
        recorded.retired.retain(|retired| *retired != key);
        recorded.keys.retain(|listed| *listed != key);
        recorded.keys.insert(0, key);
        lifecycle::set_encryption(&mut source.image, Encryption { kms, tenant, kind, header_bytes, ..recorded })
    }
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
        _ if provider.is_shared_passphrase() => bail!(
            Precondition,
            "encryptionPassphrase does not open it; it must be the one that it was first staged with"
        ),
        _ if has_any => bail!(Precondition, "none of its keys {names:?} opens it"),
        _ => bail!(Precondition, "its keys {names:?} are not in the KMS"),
    }
}
