//! One volume under its name's lock, on behalf of whoever protects it.

use std::slice;

use crate::ceph::{Image, MirrorMode, Mirroring, NameLock};
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, error};
use crate::legacy::{Reference, VolumeRef};
use crate::volume::record::Record;
use crate::volume::{Protector, Session, State, Stored, Volumes};

pub struct Member<'a> {
    pub volumes: &'a Volumes,
    pub session: Session,
    pub stored: Stored,
    pub lock: &'a NameLock,
    pub mirroring: Mirroring,
    caller: &'a Protector,
    /// It has been taken out of its group on this site, which its record cannot say.
    has_left: bool,
}

impl Member<'_> {
    /// A secondary copy of ceph-csi's is served without a record, since it cannot be given one.
    pub fn find(volumes: &Volumes, volume: &VolumeRef, secrets: &Secrets) -> Result<Option<(Session, Stored)>> {
        let backend = &volumes.backend;
        if let Reference::Legacy(handle) = volume
            && let Some(stored) = backend.legacy_image(handle, None, secrets)?
            && stored.state().is_none_or(|state| state == State::Live)
            && stored.peek()?.mirroring()? == Mirroring::Secondary
        {
            return Ok(Some((backend.connect(stored.pool.cluster().id(), secrets)?, stored)));
        }
        match backend.live_volume(volume, None, secrets) {
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            found => {
                found.and_then(|(session, stored)| stored.own_record().map(drop).map(|()| Some((session, stored))))
            }
        }
    }

    /// `None` if the volume does not exist.
    pub fn with<T>(
        volumes: &Volumes,
        volume: &VolumeRef,
        caller: &Protector,
        secrets: &Secrets,
        work: impl FnOnce(&mut Member<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some((session, found)) = Self::find(volumes, volume, secrets)? else { return Ok(None) };
        let lock = NameLock::take(&found.pool, found.name.as_str())?;
        NameLock::hold_during(slice::from_ref(&lock), || {
            let stored =
                found.reread()?.ok_or_else(|| error!(Busy, "{found} has just been removed or replaced; retry"))?;
            stored.ensure_not_deleted()?;
            let mirroring = stored.peek()?.mirroring()?;
            let has_left = match stored.record.as_ref().and_then(|record| record.protector.as_ref()) {
                Some(Protector::Group(group)) => {
                    volumes.find_group(group, secrets)?.is_some_and(|group| group.record.leavers.contains(volume))
                }
                _ => false,
            };
            work(&mut Member { volumes, session, stored, lock: &lock, mirroring, caller, has_left }).map(Some)
        })
    }

    fn protector(&self) -> Option<&Protector> {
        self.stored.record.as_ref()?.protector.as_ref()
    }

    /// Whether the record names a group, which [`Self::ensure_no_rival`] has found to be the caller.
    pub fn is_claimed(&self) -> bool {
        matches!(self.protector(), Some(Protector::Group(_)))
    }

    pub fn ensure_no_rival(&self) -> Result<()> {
        let owner = match (self.protector(), self.caller) {
            (None, _) => return Ok(()),
            _ if self.has_left => return Ok(()),
            (Some(Protector::Group(own)), Protector::Group(other)) if own.is_same_group(other) => return Ok(()),
            (Some(Protector::Group(group)), _) => format!("the volume group {group}"),
            // It protects nothing: its call was cut short, or the volume has been undeleted.
            (Some(Protector::ReplicationId(_)), _) if self.mirroring == Mirroring::Off => return Ok(()),
            (Some(Protector::ReplicationId(own)), Protector::ReplicationId(other))
                if own.is_empty() || own == other =>
            {
                return Ok(());
            }
            (Some(Protector::ReplicationId(id)), _) if id.is_empty() => {
                "a replication of its own, which has no ID".to_owned()
            }
            (Some(Protector::ReplicationId(id)), _) => format!("the replication ID {id:?}"),
        };
        bail!(Precondition, "{} is protected by {owner}; go through that, or end it first", self.stored)
    }

    /// Notes the caller in the record.
    pub fn claim(&mut self) -> Result<()> {
        self.write(Some(self.caller.clone()), false)
    }

    /// From now on another site may depend on the volume's keys.
    pub fn claim_for_mirroring(&mut self) -> Result<()> {
        self.write(Some(self.caller.clone()), true)
    }

    /// For a volume that may have been mirrored by hand.
    pub fn note_shared_keys(&mut self) -> Result<()> {
        self.write(self.protector().cloned(), true)
    }

    pub fn release(&mut self) -> Result<()> {
        self.write(None, false)
    }

    /// A secondary's record is the primary's to change.
    fn write(&mut self, protector: Option<Protector>, shares_keys: bool) -> Result<()> {
        let Some(present) = self.stored.record.clone().filter(|_| self.mirroring != Mirroring::Secondary) else {
            return Ok(());
        };
        let mut record = Record { protector, ..present.clone() };
        if let Some(encryption) = &mut record.encryption {
            encryption.shared |= shares_keys || self.mirroring != Mirroring::Off;
        }
        if record == present {
            return Ok(());
        }
        self.stored.commit(record)?;
        if self.mirroring == Mirroring::Primary {
            let image = self.open()?;
            // Failing this, the record travels with the next one.
            if image.mirror_mode()? == MirrorMode::Snapshot
                && let Err(cause) = image.take_mirror_snapshot()
            {
                tracing::warn!("{cause}");
            }
        }
        Ok(())
    }

    /// For a change.
    pub fn open(&self) -> Result<Image> {
        let image = Image::open(&self.stored.pool, &self.stored.image_id)?;
        self.lock.confirm().map(|()| image)
    }
}
