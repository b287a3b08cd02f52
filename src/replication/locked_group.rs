//! A volume group under its lock, and work on all of its members.
//!
//! No mirror carries a group's record. On a site other than the one that issued its ID, the
//! group is pieced together from the records of its volumes.

use std::slice;

use super::Request;
use super::group::missing;
use super::group_record::{Protection, Role, StoredGroup};
use super::member::Member;
use crate::ceph::NameLock;
use crate::config::Secrets;
use crate::error::{Result, bail, ensure};
use crate::id::{Generation, GroupId, digest};
use crate::legacy::VolumeRef;
use crate::parallel;
use crate::volume::{Protector, Session, State, Volumes};

const PARALLEL_MEMBERS: usize = 8;

pub struct LockedGroup<'a> {
    pub volumes: &'a Volumes,
    pub secrets: &'a Secrets,
    pub stored: StoredGroup,
    lock: &'a NameLock,
}

impl Session {
    /// What this Ceph cluster puts into the IDs of its groups.
    pub(super) fn site_mark(&self) -> Result<Generation> {
        Ok(Generation(digest(&[self.cluster.fsid()?.to_string().as_bytes()])))
    }

    /// The volumes whose records name the group.
    fn members_on_record(&self, id: &GroupId) -> Result<Vec<VolumeRef>> {
        let mut members = Vec::new();
        for pool in self.all_pools()? {
            self.scan(&pool, "", |stored| {
                let record = stored.record.as_ref().filter(|record| record.state == State::Live);
                let is_member =
                    |protector: &Protector| matches!(protector, Protector::Group(group) if group.is_same_group(id));
                let record = record.filter(|record| record.protector.as_ref().is_some_and(is_member));
                members.extend(
                    record
                        .filter(|record| record.handle.is_some() || stored.is_where_its_id_leads())
                        .map(|record| record.reference()),
                );
                Ok(true)
            })?;
        }
        Ok(members)
    }
}

impl Volumes {
    pub(super) fn find_group(&self, id: &GroupId, secrets: &Secrets) -> Result<Option<StoredGroup>> {
        self.backend.connect(&id.cluster, secrets)?.search(&id.token, |pool| StoredGroup::read(pool, &id.name))
    }

    pub(super) fn existing_group(&self, id: &GroupId, secrets: &Secrets) -> Result<StoredGroup> {
        let found = match self.find_group(id, secrets)? {
            Some(stored) if stored.exists() => return Ok(stored),
            dormant => dormant,
        };
        let session = self.backend.connect(&id.cluster, secrets)?;
        let (members, is_foreign) = (session.members_on_record(id)?, id.token.generation != session.site_mark()?);
        match session.pools_for(&id.token)?.first() {
            Some(pool) if found.is_some() || is_foreign || !members.is_empty() => {
                Ok(StoredGroup::new(pool, id.clone(), self.backend.instance.as_str(), members))
            }
            _ => bail!(NotFound, "volume group {id} does not exist"),
        }
    }

    /// `fallback` stands in if the pool has no record of the group.
    pub(super) fn lock_group<T>(
        &self,
        fallback: StoredGroup,
        secrets: &Secrets,
        work: impl FnOnce(&mut LockedGroup<'_>) -> Result<T>,
    ) -> Result<T> {
        let name = fallback.record.id.name.clone();
        let lock = NameLock::take(&fallback.pool, &format!("group@{name}"))?;
        NameLock::hold_during(slice::from_ref(&lock), || {
            let stored = match StoredGroup::read(&fallback.pool, &name)? {
                Some(mut stored) if !stored.exists() => {
                    stored.record.members = fallback.record.members;
                    stored.record.leavers.retain(|volume| !stored.record.members.contains(volume));
                    stored
                }
                found => found.unwrap_or(fallback),
            };
            work(&mut LockedGroup { volumes: self, secrets, stored, lock: &lock })
        })
    }

    pub(super) fn lock_existing_group<T>(
        &self,
        id: &GroupId,
        secrets: &Secrets,
        work: impl FnOnce(&mut LockedGroup<'_>) -> Result<T>,
    ) -> Result<T> {
        self.lock_group(self.existing_group(id, secrets)?, secrets, work)
    }

    /// Refuses a group that another replication ID protects.
    pub(super) fn with_group<T>(
        &self,
        id: &GroupId,
        request: &Request,
        work: impl FnOnce(&mut LockedGroup<'_>) -> Result<T>,
    ) -> Result<T> {
        self.lock_existing_group(id, &request.secrets, |group| {
            let owner = group.stored.record.protection.as_ref().map_or("", |protection| &protection.replication_id);
            ensure!(
                owner.is_empty() || owner == request.replication_id,
                Precondition,
                "group {id} is protected by the replication ID {owner:?}; go through that, or end it first"
            );
            work(group)
        })
    }
}

impl LockedGroup<'_> {
    pub fn save(&mut self) -> Result<()> {
        self.lock.confirm()?;
        self.stored.record.dormant = false;
        self.stored.save()
    }

    /// Keeps the role that the group has. A new one is the primary, as its volumes will be.
    pub fn protect(&mut self, request: &Request) -> Result<()> {
        let role = self.stored.record.protection.as_ref().map_or(Role::Primary, |protection| protection.role);
        self.set_role(request, role)
    }

    pub fn set_role(&mut self, request: &Request, role: Role) -> Result<()> {
        let (replication_id, class) = (request.replication_id.clone(), request.class.clone());
        self.stored.record.protection = Some(Protection { replication_id, role, class });
        self.save()
    }

    pub fn unprotect(&mut self) -> Result<()> {
        let Some(protection) = self.stored.record.protection.take() else { return Ok(()) };
        self.stored.record.elsewhere = protection.role == Role::Secondary;
        self.save()
    }

    /// Members answer for themselves.
    pub fn ensure_role_if_empty(&self, wanted: Role) -> Result<()> {
        let record = &self.stored.record;
        match record.protection.as_ref().map(|protection| protection.role) {
            role if role == Some(wanted) || !record.members.is_empty() => Ok(()),
            Some(Role::Primary) => bail!(Invalid, "group {} is the primary; demote it first", record.id),
            Some(Role::Secondary) => bail!(Invalid, "group {} is a secondary copy; ask the primary's site", record.id),
            None => bail!(Invalid, "group {} is not mirrored; enable its replication first", record.id),
        }
    }

    /// Adds the volumes that have joined on another site.
    pub fn find_newcomers(&mut self) -> Result<()> {
        let record = &mut self.stored.record;
        let mut found =
            self.volumes.backend.connect(&record.id.cluster, self.secrets)?.members_on_record(&record.id)?;
        record.leavers.retain(|volume| found.contains(volume));
        found.retain(|volume| !record.members.contains(volume) && !record.leavers.contains(volume));
        record.members.extend(found);
        Ok(())
    }

    /// One failure keeps no other volume from its turn. `None` stands for one that does not exist.
    pub fn visit<T: Send>(
        &self,
        volumes: &[VolumeRef],
        work: impl Fn(&mut Member<'_>) -> Result<T> + Sync,
    ) -> Vec<Result<Option<T>>> {
        self.visit_as(volumes, |member| member.ensure_no_rival().and_then(|()| work(member)).map(Some))
    }

    /// Also passes over the volumes that somebody else protects.
    pub fn visit_own<T: Send>(
        &self,
        volumes: &[VolumeRef],
        work: impl Fn(&mut Member<'_>) -> Result<T> + Sync,
    ) -> Vec<Result<Option<T>>> {
        self.visit_as(volumes, |member| member.ensure_no_rival().is_ok().then(|| work(member)).transpose())
    }

    fn visit_as<T: Send>(
        &self,
        volumes: &[VolumeRef],
        work: impl Fn(&mut Member<'_>) -> Result<Option<T>> + Sync,
    ) -> Vec<Result<Option<T>>> {
        let caller = Protector::Group(self.stored.record.id.clone());
        parallel::map(volumes.iter().collect(), PARALLEL_MEMBERS, |volume| {
            Member::with(self.volumes, volume, &caller, self.secrets, &work).map(Option::flatten)
        })
    }

    /// A missing member is an error.
    pub fn each<T: Send>(&self, work: impl Fn(&mut Member<'_>) -> Result<T> + Sync) -> Vec<Result<T>> {
        let members = &self.stored.record.members;
        let outcomes = members.iter().zip(self.visit(members, work));
        outcomes.map(|(member, outcome)| outcome?.ok_or_else(|| missing(member))).collect()
    }

    pub fn all<T: Send>(&self, work: impl Fn(&mut Member<'_>) -> Result<T> + Sync) -> Result<Vec<T>> {
        self.each(work).into_iter().collect()
    }

    pub fn all_that_exist<T: Send>(&self, work: impl Fn(&mut Member<'_>) -> Result<T> + Sync) -> Result<Vec<T>> {
        self.visit_own(&self.stored.record.members, work).into_iter().filter_map(Result::transpose).collect()
    }
}
