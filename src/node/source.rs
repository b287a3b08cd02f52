//! The image that a stage request means, and who else is using it.

use super::presence::PASSING_USER;
use super::site::Handle;
use crate::ceph::{Features, Image, Watcher, windows};
use crate::config::Secrets;
use crate::error::{Result, bail, ensure, error};

use crate::crypt::Encryption;
use crate::legacy::{self, VolumeRef};
use crate::progress::{poll, step};
use crate::volume::{Backend, Context, Fencing, NodeOptions, Session, Stored, User, is_among};

pub struct Source {
    pub session: Session,
    pub stored: Stored,
    pub options: NodeOptions,
    pub image: Image,
    pub fencing: Fencing,
    pub encryption: Option<Encryption>,
}

impl Source {
    pub fn find(backend: &Backend, handle: &Handle, context: &Context, secrets: &Secrets) -> Result<Self> {
        let (session, stored) = match backend.static_volume(handle.as_str(), context, secrets)? {
            Some(found) => found,
            None => {
                let Some(volume) = VolumeRef::parse(handle.as_str())? else {
                    bail!(
                        NotFound,
                        "{:?} is not a volume ID; for an image name, set the attribute staticVolume to true",
                        handle.as_str()
                    )
                };
                backend.live_volume(&volume, context.image_name(), secrets)?
            }
        };
        if stored.record.as_ref().is_none_or(|record| record.handle.is_some()) {
            legacy::ensure_unrestricted(&stored)?;
        }
        stored.ensure_not_deleted()?;
        let options = context.node_options(stored.record.as_ref().map(|record| &record.parameters))?;

        let image = stored.peek()?;
        stored.ensure_usable_here(&image)?;
        let encryption = encryption_of(&stored, handle, &options)?;
        Ok(Self { session, stored, options, image, fencing: Fencing::Off, encryption })
    }

    /// Fails if the image has more users than the `own` mappings of this staging.
    pub fn ensure_no_other_user(&self, own: usize) -> Result<()> {
        step(format_args!("checking who uses {}", self.stored));
        let mut users = Vec::new();
        poll(PASSING_USER, || {
            users = self.stored.rivals(&self.image)?;
            // A node does not leave by itself.
            let nodes = users.iter().filter(|user| user.node.is_some()).count();
            Result::<_>::Ok((users.len() <= own || nodes > own).then_some(()))
        })?;
        ensure!(
            users.len() <= own,
            Precondition,
            "{} is in use by {}; unstage it there first. A client that has died stops counting after 30 s",
            self.stored,
            User::list(&users)
        );
        Ok(())
    }

    /// The lock of a client that has died is broken by blocklisting it. Where that is denied, only
    /// the kernel's log would say so.
    pub fn ensure_lock_can_be_had(&self, watchers: &[Watcher]) -> Result<()> {
        let Stored { pool, image_id, header, .. } = &self.stored;
        if header.features.contains(Features::EXCLUSIVE_LOCK)
            && let Some(owner) = pool.lock_owner(image_id)?
            && !is_among(owner, watchers)
        {
            ensure!(
                pool.cluster().may_blocklist()?,
                Denied,
                "{} is locked by the dead client.{}, and this Ceph user may not blocklist it; give the user the cap mon 'profile rbd'",
                self.stored,
                owner.0
            );
        }
        Ok(())
    }

    /// After mapping, which goes by name: the name was the same image's throughout, and a delete
    /// that has not seen the mapping has not begun.
    pub fn confirm(&mut self) -> Result<()> {
        self.stored = self
            .stored
            .reread()?
            .ok_or_else(|| error!(Busy, "{} was removed while it was being mapped", self.stored))?;
        ensure!(
            !self.stored.header.features.contains(Features::NON_PRIMARY),
            Busy,
            "{} has just been demoted",
            self.stored
        );
        self.stored.ensure_not_deleted()
    }

    pub fn has_data_from(&self, offset: u64) -> Result<bool> {
        step(format_args!("looking for data in {}", self.stored));
        let image = self.stored.peek()?;
        for window in windows(offset..image.size()?) {
            if !image.allocated(window)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the image or an ancestor has any data, as of now.
    pub fn has_data(&self) -> Result<bool> {
        step(format_args!("looking for data in {}", self.stored));
        Ok(self.stored.peek()?.has_data(true)?)
    }
}

/// The record has the last word. No attribute makes an encrypted volume plain, or passes a plain one as encrypted.
pub fn encryption_of(stored: &Stored, handle: &Handle, options: &NodeOptions) -> Result<Option<Encryption>> {
    let found = match (&stored.record, &options.encryption) {
        (Some(record), None) => return Ok(record.encryption.clone()),
        (None, None) => return stored.inherited_encryption(),
        (Some(record), Some(_)) => record.encryption.clone(),
        (None, Some(_)) => match stored.inherited_encryption()? {
            Some(inherited) if !legacy::is_encrypted(stored, None)? => Some(inherited),
            _ => Some(legacy::encryption_by_handle(stored, handle.as_str())?),
        },
    };
    let mut encryption = found
        .ok_or_else(|| error!(Precondition, "the attributes say encrypted, but {stored} was made in the clear"))?;
    encryption.kms = encryption.kms.or_else(|| Some(options.encryption.as_ref()?.kms.clone()));
    Ok(Some(encryption))
}
