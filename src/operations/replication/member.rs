//! One volume under its name's lock, on behalf of the owner of its replication.

use super::locked_group::find_group;
use super::records::send_records;
use crate::ceph::{Image, Mirroring};
use crate::config::Secrets;
use crate::error::{Result, bail, error};
use crate::id::{Reference, VolumeRef};
use crate::operations::Controller;
use crate::progress::ensure_awaited;
use crate::resolve;
use crate::resolve::finishing;
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::markers::{deletion, presence};
use crate::store::{ReplicationOwner, VolumeImage, lifecycle};

pub struct Member<'a> {
    pub controller: &'a Controller,
    pub session: Session,
    pub image: VolumeImage,
    pub mirroring: Mirroring,
    caller: &'a ReplicationOwner,
    /// It has been taken out of its group on this site, which its record cannot say.
    has_left: bool,
}

impl Member<'_> {
    /// A secondary copy of ceph-csi's is served without a record, since it cannot be given one.
    pub fn find(
        controller: &Controller,
        volume: &VolumeRef,
        secrets: &Secrets,
    ) -> Result<Option<(Session, VolumeImage)>> {
        let backend = &controller.backend;
        if let Reference::CephCsi(_) = volume
            && let Some(image) = finishing::find_image(backend, volume, None, secrets)?
            && (image.record.is_none() || image.state().is_live())
            && image.peek()?.mirroring()? == Mirroring::Secondary
        {
            return Ok(Some((backend.connect(image.pool.cluster().id(), secrets)?, image)));
        }
        let found = resolve::find_or_adopt(backend, volume, None, secrets)?;
        found.iter().try_for_each(|(_, image)| image.own_record().map(drop))?;
        Ok(found)
    }

    /// `None` if the volume does not exist.
    pub fn with<T>(
        controller: &Controller,
        volume: &VolumeRef,
        caller: &ReplicationOwner,
        secrets: &Secrets,
        work: impl FnOnce(&mut Member<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some((session, found)) = Self::find(controller, volume, secrets)? else { return Ok(None) };
        let _lock = LockedName::take(&found.pool, &found.name)?;
        ensure_awaited()?;
        let image = found.reread()?.ok_or_else(|| error!(Busy, "{found} has just been removed or replaced; retry"))?;
        image.ensure_not_deleted()?;
        let mirroring = image.peek()?.mirroring()?;
        // rbd-mirror may remove this image later, and a delete at this site must then know that it has been here.
        if mirroring != Mirroring::Off {
            presence::mark_if_foreign(&image);
            // A resync may have brought back a volume that was deleted at this site.
            if let Some(record) = &image.record
                && image.is_original() != Some(true)
            {
                deletion::forget(record, &image.pool)?;
            }
            if let Reference::CephCsi(handle) = volume {
                presence::mark_handle_if_foreign(&image, handle);
            }
        }
        let has_left = match image.record.as_ref().and_then(|record| record.replication_owner.as_ref()) {
            Some(ReplicationOwner::Group(group)) => {
                find_group(controller, group, secrets)?.is_some_and(|group| group.record.leavers.contains(volume))
            }
            _ => false,
        };
        work(&mut Member { controller, session, image, mirroring, caller, has_left }).map(Some)
    }

    fn replication_owner(&self) -> Option<&ReplicationOwner> {
        self.image.record.as_ref()?.replication_owner.as_ref()
    }

    /// Whether the record names a group, which [`Self::ensure_no_rival`] has found to be the caller.
    pub fn is_claimed(&self) -> bool {
        matches!(self.replication_owner(), Some(ReplicationOwner::Group(_)))
    }

    pub fn ensure_no_rival(&self) -> Result<()> {
        let owner = match (self.replication_owner(), self.caller) {
            (None, _) => return Ok(()),
            _ if self.has_left => return Ok(()),
            (Some(ReplicationOwner::Group(own)), ReplicationOwner::Group(other)) if own.is_same_group(other) => {
                return Ok(());
            }
            (Some(ReplicationOwner::Group(group)), _) => format!("the volume group {group}"),
            // It protects nothing: its call was cut short, or the volume has been undeleted.
            (Some(ReplicationOwner::ReplicationId(_)), _) if self.mirroring == Mirroring::Off => return Ok(()),
            (Some(ReplicationOwner::ReplicationId(own)), ReplicationOwner::ReplicationId(other))
                if own.is_empty() || own == other =>
            {
                return Ok(());
            }
            (Some(ReplicationOwner::ReplicationId(id)), _) if id.is_empty() => {
                "a replication of its own, which has no ID".to_owned()
            }
            (Some(ReplicationOwner::ReplicationId(id)), _) => format!("the replication ID {id:?}"),
        };
        bail!(Precondition, "{} is protected by {owner}; go through that, or end it first", self.image)
    }

    /// Notes the caller in the record.
    pub fn claim(&mut self) -> Result<()> {
        self.write(Some(self.caller.clone()), false).and_then(|()| send_records(self))
    }

    /// From now on another site may depend on the volume's keys.
    pub fn claim_for_mirroring(&mut self) -> Result<()> {
        self.write(Some(self.caller.clone()), true).and_then(|()| send_records(self))
    }

    /// For a volume that may have been mirrored by hand.
    pub fn note_shared_keys(&mut self) -> Result<()> {
        self.write(self.replication_owner().cloned(), true)
    }

    pub fn release(&mut self) -> Result<()> {
        self.write(None, false).and_then(|()| send_records(self))
    }

    /// A secondary's record is the primary's to change.
    fn write(&mut self, replication_owner: Option<ReplicationOwner>, shares_keys: bool) -> Result<()> {
        if self.image.record.is_none() || self.mirroring == Mirroring::Secondary {
            return Ok(());
        }
        let shares_keys = shares_keys || self.mirroring != Mirroring::Off;
        lifecycle::set_replication_owner(&mut self.image, replication_owner, shares_keys)
    }

    /// For a change.
    pub fn open(&self) -> Result<Image> {
        Image::open(&self.image.pool, &self.image.image_id)
    }
}
