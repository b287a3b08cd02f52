//! The image that a stage request means, and who else is using it.

use crate::ceph::{Features, Image, Watcher};
use crate::cephcsi::{encryption_by_handle, is_encrypted};
use crate::config::Secrets;
use crate::error::{Result, bail, ensure, error};
use crate::id::VolumeRef;
use crate::kms::Encryption;
use crate::kms::EncryptionType;
use crate::node::device::client_notes::PASSING_USER;
use crate::node::handle::Handle;
use crate::params::{Access, Context, NodeOptions};
use crate::progress::{poll, step};
use crate::resolve;
use crate::session::{Backend, Session};
use crate::store::{Contents, Publication, User, VolumeImage, ensure_users_will_stay, is_among, lifecycle, users_of};

pub struct Source {
    pub session: Session,
    pub image: VolumeImage,
    pub options: NodeOptions,
    pub opened: Image,
    pub publication: Publication,
    pub encryption: Option<Encryption>,
    /// How it is being staged, if that is for writing.
    pub access: Option<Access>,
}

impl Source {
    pub fn find(backend: &Backend, handle: &Handle, context: &Context, secrets: &Secrets) -> Result<Self> {
        let (session, image) = match resolve::find_static(backend, handle.as_str(), context, secrets)? {
            Some(found) => found,
            None => {
                let Some(volume) = VolumeRef::parse(handle.as_str())? else {
                    bail!(
                        NotFound,
                        "{:?} is not a volume ID; for an image name, set the attribute staticVolume to true",
                        handle.as_str()
                    )
                };
                resolve::require_or_adopt(backend, &volume, context.image_name(), secrets)?
            }
        };
        image.ensure_whole()?;
        let options = context.node_options(image.record.as_ref().map(|record| &record.parameters))?;

        let opened = image.peek()?;
        image.ensure_usable_here(&opened)?;
        let encryption = encryption_of(&image, handle, &options)?;
        Ok(Self { session, image, options, opened, publication: Publication::default(), encryption, access: None })
    }

    pub fn has_luks(&self) -> bool {
        self.encryption.as_ref().is_some_and(|encryption| encryption.kind == EncryptionType::Luks)
    }

    pub fn has_fscrypt(&self) -> bool {
        self.encryption.as_ref().is_some_and(|encryption| encryption.kind == EncryptionType::Fscrypt)
    }

    /// Fails if the image has more users than the `own` mappings of this staging.
    pub fn ensure_no_other_user(&self, own: usize) -> Result<()> {
        step(format_args!("checking who uses {}", self.image));
        let mut users = Vec::new();
        poll(PASSING_USER, || {
            users = users_of(&self.image, &self.opened)?;
            // A node does not leave by itself.
            let nodes = users.iter().filter(|user| user.node.is_some()).count();
            Result::<_>::Ok((users.len() <= own || nodes > own).then_some(()))
        })?;
        ensure_users_will_stay(&self.image, &users, own)?;
        ensure!(
            users.len() <= own,
            Precondition,
            "{} is in use by {}; unstage it there first. A client that has died stops counting after 30 s",
            self.image,
            User::list(&users)
        );
        Ok(())
    }

    /// The lock of a client that has died is broken by blocklisting it. Where that is denied, only
    /// the kernel's log would say so.
    pub fn ensure_lock_can_be_had(&self, watchers: &[Watcher]) -> Result<()> {
        let VolumeImage { pool, image_id, header, .. } = &self.image;
        if header.features.contains(Features::EXCLUSIVE_LOCK)
            && let Some(owner) = pool.lock_owner(image_id)?
            && !is_among(owner.client, watchers)
        {
            ensure!(
                pool.cluster().may_blocklist()?,
                Denied,
                "{} is locked by the dead client.{}, and this Ceph user may not blocklist it; give the user the cap mon 'profile rbd'",
                self.image,
                owner.client.0
            );
        }
        Ok(())
    }

    /// After mapping, which goes by name: the name was the same image's throughout, and a delete
    /// that has not seen the mapping has not begun.
    pub fn confirm(&mut self) -> Result<()> {
        self.image = self
            .image
            .reread()?
            .ok_or_else(|| error!(Busy, "{} was removed or moved while it was being mapped", self.image))?;
        ensure!(
            !self.image.header.features.contains(Features::NON_PRIMARY),
            Busy,
            "{} has just been demoted",
            self.image
        );
        self.image.ensure_whole()
    }

    /// Records that a workload may have written to it, before any can.
    pub fn note_use(&mut self) -> Result<()> {
        // Nodes that share a new volume race to do this, and the loser finds it done.
        self.record_use().or_else(|_| self.confirm().and_then(|()| self.record_use()))
    }

    fn record_use(&mut self) -> Result<()> {
        lifecycle::mark_used(&mut self.image, self.access.as_ref())
    }

    pub fn has_data_from(&self, offset: u64) -> Result<bool> {
        step(format_args!("looking for data in {}", self.image));
        let opened = self.image.peek()?;
        for window in opened.data_windows(offset, true)? {
            if !opened.allocated(window)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the image or an ancestor has any data, as of now. Zeros do not count on a volume that is on record as unused.
    pub fn has_data(&self) -> Result<bool> {
        step(format_args!("looking for data in {}", self.image));
        let opened = self.image.peek()?;
        if !opened.has_data(true)? {
            return Ok(false);
        }
        // librbd cannot remove every object of a clone, so a revert to a blank snapshot leaves objects that hold zeros.
        let is_unused = matches!(self.image.contents(), Some(Contents::Blank | Contents::Formatting));
        Ok(!(is_unused && opened.reads_as_zeros()?))
    }
}

/// The record has the last word. No attribute makes an encrypted volume plain, or passes a plain one as encrypted.
pub fn encryption_of(image: &VolumeImage, handle: &Handle, options: &NodeOptions) -> Result<Option<Encryption>> {
    let found = match (&image.record, &options.encryption) {
        (Some(record), None) => return Ok(record.encryption.clone()),
        (None, None) => return image.inherited_encryption(),
        // An image that ceph-csi has given fscrypt shows no sign of it.
        (Some(record), Some(options))
            if options.kind == EncryptionType::Fscrypt && record.encryption.is_none() && record.handle.is_some() =>
        {
            Some(encryption_by_handle(image, handle.as_str())?)
        }
        (Some(record), Some(_)) => record.encryption.clone(),
        (None, Some(_)) => match image.inherited_encryption()? {
            Some(inherited) if !is_encrypted(image, None)? => Some(inherited),
            _ => Some(encryption_by_handle(image, handle.as_str())?),
        },
    };
    let mut encryption =
        found.ok_or_else(|| error!(Precondition, "the attributes say encrypted, but {image} was made in the clear"))?;
    // Without ceph-csi's journal, only the attributes tell.
    if let (None, Some(options)) = (&encryption.kms, &options.encryption) {
        encryption.kms = Some(options.kms.clone());
        encryption.kind = options.kind;
    }
    Ok(Some(encryption))
}
