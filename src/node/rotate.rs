//! Key rotation. Under the volume's name lock, which keeps out snapshots and clones, in this order:
//!
//! 1. Add the new key to the record, and then to the KMS.
//! 2. Add it to the LUKS header, and see that it opens that.
//! 3. Take the other keys out of the header, and list them as retired.
//! 4. Remove the retired keys that nothing needs, from the KMS and then from the record.
//!
//! At every moment the record names a key that opens the header. A retry first does the last two
//! steps for whichever that is.

use std::slice;

use secrecy::{ExposeSecret, SecretString};

use super::source::encryption_of;
use super::unlock::first_key;
use super::{Handle, Node, stagings};
use crate::ceph::{Mirroring, NameLock};
use crate::config::Secrets;
use crate::crypt::{Encryption, Key, Provider, new_passphrase};
use crate::error::{Error, Result, ensure, error};
use crate::host::luks::{Luks, Origin};
use crate::id::Generation;
use crate::legacy::VolumeRef;
use crate::snapshot::Inventory;
use crate::volume::{Context, Stored};

struct Rotation<'a> {
    lock: &'a NameLock,
    stored: Stored,
    encryption: Encryption,
    provider: Provider,
    luks: Luks<'a>,
}

impl Node {
    /// `chosen` is the new passphrase, if the caller has one.
    pub fn rotate_key(
        &self,
        handle: &Handle,
        context: &Context,
        chosen: Option<SecretString>,
        secrets: &Secrets,
    ) -> Result<()> {
        let volume = VolumeRef::parse(handle.as_str())?;
        let volume = volume
            .ok_or_else(|| error!(NotFound, "{handle} is no volume ID, and a static volume's key cannot be rotated"))?;
        let (session, found) = self.backend.live_volume(&volume, context.image_name(), secrets)?;
        let lock = NameLock::take(&found.pool, found.name.as_str())?;
        NameLock::hold_during(slice::from_ref(&lock), || {
            let stored = found.reread()?.ok_or_else(|| error!(Busy, "{found} has just been removed"))?;
            let options = context.node_options(Some(&stored.own_record()?.parameters))?;
            let mut encryption = encryption_of(&stored, handle, &options)?
                .ok_or_else(|| error!(Invalid, "{stored} is not encrypted"))?;
            let provider = self.backend.key_provider(&session, &encryption)?;
            ensure!(
                !matches!(provider, Provider::Passphrase(_)),
                Precondition,
                "{stored} is opened by the secret's own passphrase, which cannot be rotated"
            );
            let image = stored.peek()?;
            stored.ensure_not_secondary(&image)?;
            encryption.shared |= image.mirroring()? != Mirroring::Off;

            let staging = stagings(&self.settings.driver_name)?
                .into_iter()
                .find(|staging| staging.handle.as_str() == handle.as_str());
            let device =
                staging.ok_or_else(|| error!(Precondition, "{stored} is not staged on this node"))?.mapping.device;
            ensure!(!device.is_read_only()?, Precondition, "{stored} is staged read-only");
            let luks = Luks::on(&device)?.ok_or_else(|| error!(Precondition, "{stored} has no LUKS header"))?;
            Rotation { lock: &lock, stored, encryption, provider, luks }.run(chosen)
        })
    }
}

impl Rotation<'_> {
    fn run(&mut self, chosen: Option<SecretString>) -> Result<()> {
        let opens = |passphrase: &SecretString| Ok(self.luks.accepts(passphrase)?.then(|| passphrase.clone()));
        let (key, present) = first_key(&self.provider, &self.encryption, opens)?;
        self.keep_only(key, &present)?;
        let origin = if chosen.is_some() { Origin::Chosen } else { Origin::Generated };
        let new = chosen.map_or_else(new_passphrase, Ok)?;
        if new.expose_secret() == present.expose_secret() {
            return Ok(());
        }
        let name = format!("{}.{}{}", self.stored.own_record()?.id, Generation::random()?, Generation::random()?);
        let key = self.provider.describe(name, &new)?;
        self.encryption.keys.push(key.clone());
        self.save()?;
        self.provider.store(&key, &new).map_err(Error::unsettled)?;
        self.lock.confirm()?;
        self.luks.add_key(&present, &new, origin)?;
        ensure!(self.luks.accepts(&new)?, Unavailable, "the new key does not open {}; the old one stays", self.stored);
        self.keep_only(key, &new)
    }

    /// `passphrase` is known to open the header.
    fn keep_only(&mut self, key: Key, passphrase: &SecretString) -> Result<()> {
        let others: Vec<Key> = self.encryption.keys.iter().filter(|other| **other != key).cloned().collect();
        for other in &others {
            if let Some(old) =
                self.provider.fetch(other)?.filter(|old| old.expose_secret() != passphrase.expose_secret())
            {
                self.lock.confirm()?;
                self.luks.remove_key(&old)?;
            }
        }
        self.encryption.retired.retain(|retired| *retired != key);
        self.encryption.retired.extend(others);
        self.encryption.keys = vec![key];
        self.save()?;
        self.remove_unneeded()
    }

    fn remove_unneeded(&mut self) -> Result<()> {
        // Nothing says which key a snapshot that was made by hand has.
        if self.encryption.retired.is_empty()
            || !Inventory::read(&self.stored, &self.stored.peek()?)?.foreign_names().is_empty()
        {
            return Ok(());
        }
        let snapshots = self.stored.snapshot_records("")?;
        let in_snapshots: Vec<&Key> = snapshots
            .iter()
            .flat_map(|snapshot| &snapshot.encryption)
            .flat_map(|encryption| &encryption.keys)
            .collect();
        // A mirror snapshot may pair this record with the header from just before.
        let for_mirror = self.encryption.retired.last().filter(|_| self.encryption.shared).cloned();
        let is_needed = |key: &Key| in_snapshots.contains(&key) || for_mirror.as_ref() == Some(key);
        let (needed, unneeded): (Vec<_>, Vec<_>) = self.encryption.retired.iter().cloned().partition(is_needed);
        if !self.encryption.shared {
            self.lock.confirm()?;
            unneeded.iter().try_for_each(|key| self.provider.remove(key))?;
        }
        self.encryption.retired = needed;
        self.save()
    }

    fn save(&mut self) -> Result<()> {
        self.stored.set_encryption(self.encryption.clone())
    }
}
