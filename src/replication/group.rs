//! Volume groups: making, changing, reading and deleting them.

use super::group_record::{Role, StoredGroup};
use super::locked_group::LockedGroup;
use super::member::Member;
use crate::ceph::Mirroring;
use crate::config::Secrets;
use crate::error::{Error, Result, ensure, error};
use crate::id::{GroupId, ImageName, Token, VolumeId};
use crate::legacy::VolumeRef;
use crate::volume::{GroupClass, Page, PageRequest, ReplicationClass, Volume, Volumes};

pub struct VolumeGroup {
    pub id: GroupId,
    pub volumes: Vec<Volume>,
}

impl Volumes {
    pub fn create_group(
        &self,
        request_name: &str,
        class: &GroupClass,
        members: &[VolumeRef],
        replication: &ReplicationClass,
        secrets: &Secrets,
    ) -> Result<VolumeGroup> {
        let name = ImageName::derive(&class.prefix, &self.backend.instance, request_name);
        VolumeId::check_room(&class.cluster, &name)?;
        let session = self.backend.connect(&class.cluster, secrets)?;
        let pool =
            session.pool(&class.pool)?.ok_or_else(|| error!(Invalid, "pool \"{}\" does not exist", class.pool))?;
        let token = Token::new(pool.number(), &class.pool, pool.namespace(), session.site_mark()?);
        let id = GroupId { cluster: class.cluster.clone(), token, name };
        let new = StoredGroup::new(&pool, id, self.backend.instance.as_str(), Vec::new());
        self.lock_group(new, secrets, |group| {
            let present = &group.stored.record.members;
            let is_same =
                present.iter().all(|one| members.contains(one)) && members.iter().all(|one| present.contains(one));
            ensure!(
                is_same || !group.stored.exists(),
                Conflict,
                "a volume group named {request_name:?} exists, of other volumes; use another name"
            );
            group.set_members(members, replication)
        })
    }

    /// `members` is the whole list.
    pub fn modify_group(
        &self,
        id: &GroupId,
        members: &[VolumeRef],
        class: &ReplicationClass,
        secrets: &Secrets,
    ) -> Result<VolumeGroup> {
        self.lock_existing_group(id, secrets, |group| group.set_members(members, class))
    }

    pub fn group(&self, id: &GroupId, secrets: &Secrets) -> Result<VolumeGroup> {
        ensure!(
            self.find_group(id, secrets)?.is_none_or(|stored| stored.exists()),
            NotFound,
            "volume group {id} has been deleted here"
        );
        let members = self.existing_group(id, secrets)?.record.members;
        let volumes =
            members.iter().map(|member| self.describe_member(member, secrets)?.ok_or_else(|| missing(member)));
        Ok(VolumeGroup { id: id.clone(), volumes: volumes.collect::<Result<_>>()? })
    }

    pub fn delete_group(&self, id: &GroupId, secrets: &Secrets) -> Result<()> {
        let Some(stored) = self.find_group(id, secrets)?.filter(StoredGroup::exists) else { return Ok(()) };
        self.lock_group(stored, secrets, |group| {
            let left = group.all_that_exist(|member| Ok(member.stored.to_string()))?;
            ensure!(left.is_empty(), Precondition, "group {id} still has {}; empty it first", left.join(", "));
            group.stored.remove()
        })
    }

    /// Leaves out the members that are missing.
    pub fn list_groups(&self, request: &PageRequest, secrets: &Secrets) -> Result<Page<VolumeGroup>> {
        let mut pager = request.pager();
        for session in self.sessions(secrets, |_| true)? {
            for pool in session?.all_pools()? {
                for StoredGroup { record, .. } in StoredGroup::all(&pool)? {
                    if !record.dormant
                        && record.instance == self.backend.instance.as_str()
                        && record.id.cluster == *pool.cluster().id()
                    {
                        pager.add_named(&pool, &record.id.name.clone(), vec![(String::new(), record)]);
                    }
                }
            }
        }
        let (Page { entries: records, next_token }, mut entries) = (pager.finish()?, Vec::new());
        for record in records {
            let mut volumes = Vec::new();
            for member in &record.members {
                match self.describe_member(member, secrets)? {
                    None => tracing::warn!("{}", missing(member)),
                    Some(volume) => volumes.push(volume),
                }
            }
            entries.push(VolumeGroup { id: record.id, volumes });
        }
        Ok(Page { entries, next_token })
    }

    fn describe_member(&self, member: &VolumeRef, secrets: &Secrets) -> Result<Option<Volume>> {
        let Some((_, stored)) = Member::find(self, member, secrets)? else { return Ok(None) };
        let bare = || Volume {
            id: member.clone(),
            size: stored.header.size,
            context: Default::default(),
            source: None,
            topology: Default::default(),
        };
        if stored.record.is_some() { stored.volume().map(Some) } else { Ok(Some(bare())) }
    }
}

/// To the caller, "not found" would mean the group.
pub(super) fn missing(member: &VolumeRef) -> Error {
    error!(Precondition, "the group's member {member} does not exist; take it out of the group")
}

impl LockedGroup<'_> {
    /// Checks all new members before it changes anything.
    fn set_members(&mut self, wanted: &[VolumeRef], given: &ReplicationClass) -> Result<VolumeGroup> {
        let (id, before) = (self.stored.record.id.clone(), self.stored.record.members.clone());
        let protection = self.stored.record.protection.clone();
        let mut class = protection.as_ref().map(|protection| protection.class.clone()).unwrap_or_default();
        class.flatten |= given.flatten;

        let mut members = Vec::new();
        for volume in wanted {
            members.extend((!members.contains(volume)).then(|| volume.clone()));
        }
        let checked = self.visit(&members, |member| {
            ensure!(
                member.session.cluster.fsid()? == self.stored.pool.cluster().fsid()?,
                Invalid,
                "{} is in another cluster than the group",
                member.stored
            );
            if member.mirroring == Mirroring::Off && !member.is_claimed() {
                member.ensure_parent_is_no_obstacle(&class)
            } else {
                Ok(())
            }
        });
        for (volume, outcome) in members.iter().zip(checked) {
            outcome?.ok_or_else(|| error!(Invalid, "volume {volume} does not exist"))?;
        }

        let leavers: Vec<_> = before.into_iter().filter(|volume| !members.contains(volume)).collect();
        self.stored.record.members = [&members[..], &leavers].concat();
        self.save()?;
        let is_primary = protection.as_ref().is_some_and(|protection| protection.role == Role::Primary);
        let joined = self.visit(&members, |member| {
            if is_primary && member.mirroring != Mirroring::Secondary {
                member.enable(&class)?;
                member.add_schedule(&class)?;
            }
            member.claim()
        });
        let left = self.visit_own(&leavers, |member| {
            // Without the group's claim, its mirroring is not the group's to end.
            if member.is_claimed() && protection.is_some() && member.mirroring != Mirroring::Secondary {
                member.disable(&class)?;
            }
            member.release()?;
            Ok(member.is_claimed())
        });
        joined.into_iter().try_for_each(|outcome| outcome.map(drop)).map_err(Error::unsettled)?;
        let record = &mut self.stored.record;
        record.leavers.retain(|volume| !members.contains(volume));
        for (volume, still_claimed) in leavers.into_iter().zip(left) {
            record.leavers.extend(still_claimed.map_err(Error::unsettled)?.unwrap_or(false).then_some(volume));
        }
        record.members = members;
        self.save()?;
        self.volumes.group(&id, self.secrets)
    }
}
