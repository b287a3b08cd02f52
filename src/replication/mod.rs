//! The rules for mirroring volumes to another site, alone or in groups.
//!
//! A volume's record says who protects it, and travels with the image. What a volume's role is,
//! only Ceph says.

mod group;
mod group_record;
mod locked_group;
mod member;
mod progress;
mod promotion;
mod roles;
mod schedule;

pub use group::VolumeGroup;
pub use progress::{Health, SyncInfo};
pub use promotion::Promotion;

use std::time::Instant;

use crate::config::Secrets;
use crate::error::{Error, Result, bail, error};
use crate::id::{ClusterId, GroupId};
use crate::legacy::{Reference, VolumeRef};
use crate::volume::{Protector, ReplicationClass, Volumes};
use group_record::Role;
use member::Member;

/// What is mirrored.
pub enum Subject {
    Volume(VolumeRef),
    Group(GroupId),
}

impl Subject {
    pub fn cluster(&self) -> &ClusterId {
        match self {
            Self::Volume(volume) => volume.cluster(),
            Self::Group(group) => &group.cluster,
        }
    }
}

pub struct Request {
    pub subject: Subject,
    /// May be empty.
    pub replication_id: String,
    pub class: ReplicationClass,
    pub force: bool,
    pub secrets: Secrets,
}

/// `None` for a string that names no volume group of any driver that this one replaces.
pub fn parse_group_id(text: &str) -> Result<Option<GroupId>> {
    match Reference::parse(text)? {
        Some(Reference::Own(id)) => Ok(Some(id)),
        Some(Reference::Legacy(_)) => {
            bail!(Precondition, "{text} is ceph-csi's, whose volume groups this driver does not serve")
        }
        None => Ok(None),
    }
}

impl Volumes {
    pub fn enable_replication(&self, request: &Request) -> Result<()> {
        let enable = |member: &mut Member<'_>| member.enable(&request.class);
        match &request.subject {
            Subject::Volume(volume) => self.alone(volume, request, enable),
            Subject::Group(id) => self.with_group(id, request, |group| {
                group.protect(request)?;
                group.all(enable).map(drop)
            }),
        }
    }

    pub fn disable_replication(&self, request: &Request) -> Result<()> {
        let disable = |member: &mut Member<'_>| member.disable(&request.class);
        match &request.subject {
            Subject::Volume(volume) => {
                self.alone(volume, request, |member| disable(member).and_then(|()| member.release()))
            }
            Subject::Group(id) => self.with_group(id, request, |group| {
                group.all_that_exist(disable)?;
                group.unprotect()
            }),
        }
    }

    pub fn promote(&self, request: &Request) -> Result<Promotion> {
        let asked = Instant::now();
        let promote = |member: &mut Member<'_>| member.promote(request.force, asked);
        // Afterwards, so that a missing mgr cannot keep the caller from using force.
        let schedule = |member: &mut Member<'_>| member.add_schedule(&request.class);
        match &request.subject {
            Subject::Volume(volume) => self.alone(volume, request, |member| {
                let promotion = promote(member)?;
                schedule(member).map(|()| promotion)
            }),
            Subject::Group(id) => self.with_group(id, request, |group| {
                group.find_newcomers()?;
                group.set_role(request, Role::Primary)?;
                let promotion = Promotion::of_group(group.each(promote));
                let scheduled = group.all_that_exist(schedule);
                if let Ok(Promotion::Done) = promotion { scheduled.and(promotion) } else { promotion }
            }),
        }
    }

    pub fn demote(&self, request: &Request) -> Result<()> {
        let demote = |member: &mut Member<'_>| member.demote(request.force);
        match &request.subject {
            Subject::Volume(volume) => self.alone(volume, request, demote),
            Subject::Group(id) => self.with_group(id, request, |group| {
                // No member is demoted while another is still written to.
                if !request.force {
                    group.all_that_exist(|member| member.ensure_idle())?;
                }
                group.set_role(request, Role::Secondary)?;
                group.all(demote).map(drop)
            }),
        }
    }

    /// Says whether all sites are demoted and have the same data.
    pub fn resync(&self, request: &Request) -> Result<bool> {
        let resync = |member: &mut Member<'_>| member.resync(request.force);
        match &request.subject {
            Subject::Volume(volume) => self.alone(volume, request, resync),
            Subject::Group(id) => self.with_group(id, request, |group| {
                group.ensure_role_if_empty(Role::Secondary)?;
                Ok(group.all(resync)?.into_iter().all(|is_ready| is_ready))
            }),
        }
    }

    pub fn sync_info(&self, request: &Request) -> Result<SyncInfo> {
        let info = |member: &mut Member<'_>| member.sync_info();
        match &request.subject {
            Subject::Volume(volume) => self.alone(volume, request, info)?.if_known(),
            Subject::Group(id) => self.with_group(id, request, |group| {
                group.ensure_role_if_empty(Role::Primary)?;
                SyncInfo::of_group(group.all(info)?).if_known()
            }),
        }
    }

    /// The volumes in question. Each has the same ID on every site.
    pub fn replicated_volumes(&self, request: &Request) -> Result<Vec<VolumeRef>> {
        match &request.subject {
            Subject::Volume(volume) => Member::find(self, volume, &request.secrets)?
                .map(|_| vec![volume.clone()])
                .ok_or_else(|| not_found(volume)),
            Subject::Group(id) => Ok(self.existing_group(id, &request.secrets)?.record.members),
        }
    }

    fn alone<T>(
        &self,
        volume: &VolumeRef,
        request: &Request,
        work: impl FnOnce(&mut Member<'_>) -> Result<T>,
    ) -> Result<T> {
        let caller = Protector::ReplicationId(request.replication_id.clone());
        let work = |member: &mut Member<'_>| member.ensure_no_rival().and_then(|()| work(member));
        Member::with(self, volume, &caller, &request.secrets, work)?.ok_or_else(|| not_found(volume))
    }
}

fn not_found(volume: &VolumeRef) -> Error {
    error!(NotFound, "volume {volume} does not exist")
}
