//! A volume group under its lock, and work on all of its members.
//!
//! No mirror carries a group's record. On a site other than the one that issued its ID, the
//! group is pieced together from the records of its volumes.

use super::Request;
use super::group::missing;
use super::member::Member;
use crate::config::Secrets;
use crate::error::{Result, bail, ensure};
use crate::id::{Generation, GroupId, VolumeRef, digest};
use crate::operations::Controller;
use crate::progress::ensure_awaited;
use crate::resolve::finishing;
use crate::session::Session;
use crate::store::locks::VolumeGroupLock;
use crate::store::{Protection, ReplicationOwner, Role, VolumeGroupEntry, scan_pool};
use crate::{parallel, resolve};

const PARALLEL_MEMBERS: usize = 8;

pub struct LockedGroup<'a> {
    pub controller: &'a Controller,
    pub secrets: &'a Secrets,
    pub entry: VolumeGroupEntry,
    lock: &'a VolumeGroupLock,
}

/// What this Ceph cluster puts into the IDs of its groups.
pub fn issuer_generation(session: &Session) -> Result<Generation> {
    Ok(Generation(digest(&[session.cluster.fsid()?.to_string().as_bytes()])))
}

/// The volumes whose records name the group.
fn members_on_record(session: &Session, id: &GroupId) -> Result<Vec<VolumeRef>> {
    let mut members = Vec::new();
    for pool in session.all_pools()? {
        scan_pool(&pool, "", |image| {
            let record = image.record.as_ref().filter(|record| record.state().is_live());
            let is_member =
                |owner: &ReplicationOwner| matches!(owner, ReplicationOwner::Group(group) if group.is_same_group(id));
            let record = record.filter(|record| record.replication_owner.as_ref().is_some_and(is_member));
            if let Some(record) = record
                && (record.handle.is_some() || image.is_where_its_id_leads())
                && !finishing::is_unlisted_copy(session, image)?
            {
                members.push(record.reference());
            }
            Ok(true)
        })?
        .log();
    }
    Ok(members)
}

pub fn find_group(controller: &Controller, id: &GroupId, secrets: &Secrets) -> Result<Option<VolumeGroupEntry>> {
    resolve::find_volume_group(&controller.backend.connect(&id.cluster, secrets)?, id)
}

pub fn existing_group(controller: &Controller, id: &GroupId, secrets: &Secrets) -> Result<VolumeGroupEntry> {
    let found = match find_group(controller, id, secrets)? {
        Some(entry) if entry.exists() => return Ok(entry),
        dormant => dormant,
    };
    let session = controller.backend.connect(&id.cluster, secrets)?;
    let (members, is_foreign) = (members_on_record(&session, id)?, id.token.generation != issuer_generation(&session)?);
    match resolve::pools_for(&session, &id.token)?.first() {
        Some(pool) if found.is_some() || is_foreign || !members.is_empty() => {
            Ok(VolumeGroupEntry::new(pool, id.clone(), controller.backend.instance.as_str(), members))
        }
        _ => bail!(NotFound, "volume group {id} does not exist"),
    }
}

/// `fallback` stands in if the pool has no record of the group.
pub fn lock_group<T>(
    controller: &Controller,
    fallback: VolumeGroupEntry,
    secrets: &Secrets,
    work: impl FnOnce(&mut LockedGroup<'_>) -> Result<T>,
) -> Result<T> {
    let name = fallback.record.id.name.clone();
    let lock = VolumeGroupLock::take(&fallback.pool, &name)?;
    ensure_awaited()?;
    let entry = match VolumeGroupEntry::read(&fallback.pool, &name)? {
        Some(mut entry) if !entry.exists() => {
            entry.record.one_instant = fallback.record.one_instant;
            entry.record.members = fallback.record.members;
            entry.record.leavers.retain(|volume| !entry.record.members.contains(volume));
            entry
        }
        found => found.unwrap_or(fallback),
    };
    work(&mut LockedGroup { controller, secrets, entry, lock: &lock })
}

pub fn lock_existing_group<T>(
    controller: &Controller,
    id: &GroupId,
    secrets: &Secrets,
    work: impl FnOnce(&mut LockedGroup<'_>) -> Result<T>,
) -> Result<T> {
    lock_group(controller, existing_group(controller, id, secrets)?, secrets, work)
}

/// Refuses a group that another replication ID protects.
pub fn with_group<T>(
    controller: &Controller,
    id: &GroupId,
    request: &Request,
    work: impl FnOnce(&mut LockedGroup<'_>) -> Result<T>,
) -> Result<T> {
    lock_existing_group(controller, id, &request.secrets, |group| {
        let owner = group.entry.record.protection.as_ref().map_or("", |protection| &protection.replication_id);
        ensure!(
            owner.is_empty() || owner == request.replication_id,
            Precondition,
            "group {id} is protected by the replication ID {owner:?}; go through that, or end it first"
        );
        work(group)
    })
}

impl LockedGroup<'_> {
    pub fn save(&mut self) -> Result<()> {
        self.entry.record.dormant = false;
        self.entry.save()
    }

    /// Keeps the role that the group has. A new one is the primary, as its volumes will be.
    pub fn protect(&mut self, request: &Request) -> Result<()> {
        let role = self.entry.record.protection.as_ref().map_or(Role::Primary, |protection| protection.role);
        self.set_role(request, role)
    }

    pub fn set_role(&mut self, request: &Request, role: Role) -> Result<()> {
        let protection = &mut self.entry.record.protection;
        *protection =
            Some(Protection::new(request.replication_id.clone(), role, request.class.clone(), protection.take()));
        self.save()
    }

    pub fn unprotect(&mut self) -> Result<()> {
        let Some(protection) = self.entry.record.protection.take() else { return Ok(()) };
        self.entry.record.elsewhere = protection.role == Role::Secondary;
        self.save()
    }

    /// Members answer for themselves.
    pub fn ensure_role_if_empty(&self, wanted: Role) -> Result<()> {
        let record = &self.entry.record;
        match record.protection.as_ref().map(|protection| protection.role) {
            role if role == Some(wanted) || !record.members.is_empty() => Ok(()),
            Some(Role::Primary) => bail!(Invalid, "group {} is the primary; demote it first", record.id),
            Some(Role::Secondary) => bail!(Invalid, "group {} is a secondary copy; ask the primary's site", record.id),
            None => bail!(Invalid, "group {} is not mirrored; enable its replication first", record.id),
        }
    }

    /// Adds the volumes that have joined on another site.
    pub fn find_newcomers(&mut self) -> Result<()> {
        let record = &mut self.entry.record;
        let mut found =
            members_on_record(&self.controller.backend.connect(&record.id.cluster, self.secrets)?, &record.id)?;
        record.leavers.retain(|volume| found.contains(volume));
        found.retain(|volume| !record.members.contains(volume) && !record.leavers.contains(volume));
        record.members.extend(found);
        record.one_instant &= record.members.len() < 2;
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
        let caller = ReplicationOwner::Group(self.entry.record.id.clone());
        // A member may be reached through a newer connection, which the group's next holder would not fence.
        let work = |member: &mut Member<'_>| self.lock.confirm().and_then(|()| work(member));
        parallel::map(volumes.iter().collect(), PARALLEL_MEMBERS, |volume| {
            Member::with(self.controller, volume, &caller, self.secrets, work).map(Option::flatten)
        })
    }

    /// A missing member is an error.
    pub fn each<T: Send>(&self, work: impl Fn(&mut Member<'_>) -> Result<T> + Sync) -> Vec<Result<T>> {
        let members = &self.entry.record.members;
        let outcomes = members.iter().zip(self.visit(members, work));
        outcomes.map(|(member, outcome)| outcome?.ok_or_else(|| missing(member))).collect()
    }

    pub fn all<T: Send>(&self, work: impl Fn(&mut Member<'_>) -> Result<T> + Sync) -> Result<Vec<T>> {
        self.each(work).into_iter().collect()
    }

    pub fn all_that_exist<T: Send>(&self, work: impl Fn(&mut Member<'_>) -> Result<T> + Sync) -> Result<Vec<T>> {
        self.visit_own(&self.entry.record.members, work).into_iter().filter_map(Result::transpose).collect()
    }
}
