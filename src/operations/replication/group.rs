//! Volume groups: making, changing, reading and deleting them. A change of members goes in this order:
//!
//! 1. Check every new member, and change nothing if one is unfit.
//! 2. Write the group's record with the old and the new members together.
//! 3. Let each member's own record name the group, or stop naming it, and start or end its mirroring.
//! 4. Write the group's record with the new members alone.
//!
//! So a volume whose record names the group is always in the group's list, where a retry finds it.

use super::locked_group::{
    LockedGroup, existing_group, find_group, issuer_generation, lock_existing_group, lock_group,
};
use super::member::Member;
use super::roles::{self, ensure_parent_is_no_obstacle};
use super::schedule::add_schedule;
use crate::resolve;

use crate::ceph::Mirroring;
use crate::config::Secrets;
use crate::error::{Error, Result, ensure, error};
use crate::id::{GroupId, ImageName, Reference, Token, VolumeId, VolumeRef};
use crate::operations::Controller;
use crate::operations::paging::{Listed, Page, PageRequest};
use crate::operations::takeover::volume_group as of_ceph_csi;
use crate::operations::volume::describe::{Volume, describe_volume};
use crate::params::{GroupClass, ReplicationClass};
use crate::store::{GroupRecord, Role, VolumeGroupEntry};

pub struct VolumeGroup {
    pub id: Reference<GroupId>,
    pub volumes: Vec<Volume>,
}

pub fn create_group(
    controller: &Controller,
    request_name: &str,
    class: &GroupClass,
    members: &[VolumeRef],
    replication: &ReplicationClass,
    secrets: &Secrets,
) -> Result<VolumeGroup> {
    let name = ImageName::derive(&class.prefix, &controller.backend.instance, request_name);
    VolumeId::check_length(&class.cluster, &name)?;
    let session = controller.backend.connect(&class.cluster, secrets)?;
    let pool =
        session.pool(&class.pool)?.ok_or_else(|| error!(Precondition, "pool \"{}\" does not exist", class.pool))?;
    if let Some(handle) = of_ceph_csi::begun(controller, &pool, request_name)? {
        return of_ceph_csi::modify(controller, &handle, members, secrets);
    }
    let token = Token::new(pool.number(), &class.pool, pool.namespace(), issuer_generation(&session)?);
    let id = GroupId { cluster: class.cluster.clone(), token, name };
    let new = VolumeGroupEntry::new(&pool, id, controller.backend.instance.as_str(), Vec::new());
    lock_group(controller, new, secrets, |group| {
        let present = &group.entry.record.members;
        let is_same =
            present.iter().all(|one| members.contains(one)) && members.iter().all(|one| present.contains(one));
        ensure!(
            is_same || !group.entry.exists(),
            Conflict,
            "a volume group named {request_name:?} exists, of other volumes; use another name"
        );
        set_members(group, members, replication)
    })
}

/// `members` is the whole list.
pub fn modify_group(
    controller: &Controller,
    id: &Reference<GroupId>,
    members: &[VolumeRef],
    class: &ReplicationClass,
    secrets: &Secrets,
) -> Result<VolumeGroup> {
    match id {
        Reference::Own(id) => lock_existing_group(controller, id, secrets, |group| set_members(group, members, class)),
        Reference::CephCsi(handle) => of_ceph_csi::modify(controller, handle, members, secrets),
    }
}

pub fn get_group(controller: &Controller, id: &Reference<GroupId>, secrets: &Secrets) -> Result<VolumeGroup> {
    let id = match id {
        Reference::Own(id) => id,
        Reference::CephCsi(handle) => return of_ceph_csi::get(controller, handle, secrets),
    };
    ensure!(
        find_group(controller, id, secrets)?.is_none_or(|entry| entry.exists()),
        NotFound,
        "volume group {id} has been deleted here"
    );
    let members = existing_group(controller, id, secrets)?.record.members;
    let volumes =
        members.iter().map(|member| describe_member(controller, member, secrets)?.ok_or_else(|| missing(member)));
    Ok(VolumeGroup { id: Reference::Own(id.clone()), volumes: volumes.collect::<Result<_>>()? })
}

pub fn delete_group(controller: &Controller, id: &Reference<GroupId>, secrets: &Secrets) -> Result<()> {
    let id = match id {
        Reference::Own(id) => id,
        Reference::CephCsi(handle) => return of_ceph_csi::delete(controller, handle, secrets),
    };
    let Some(entry) = find_group(controller, id, secrets)?.filter(VolumeGroupEntry::exists) else {
        let session = controller.backend.connect(&id.cluster, secrets)?;
        let is_issuer = id.token.generation == issuer_generation(&session)?;
        return if is_issuer {
            Ok(())
        } else {
            resolve::ensure_right_cluster(&session, &resolve::pools_for(&session, &id.token)?)
        };
    };
    lock_group(controller, entry, secrets, |group| {
        let left = group.all_that_exist(|member| Ok(member.image.to_string()))?;
        ensure!(left.is_empty(), Precondition, "group {id} still has {}; empty it first", left.join(", "));
        group.entry.remove()
    })
}

impl Listed for GroupRecord {
    fn more_bytes(&self) -> usize {
        // The members are read only once the page is known.
        const USUAL_MEMBER_BYTES: usize = 2048;
        self.members.len() * USUAL_MEMBER_BYTES
    }
}

/// Leaves out the members that are missing.
pub fn list_groups(controller: &Controller, request: &PageRequest, secrets: &Secrets) -> Result<Page<VolumeGroup>> {
    let mut pager = request.pager();
    for cluster in controller.backend.all_clusters()? {
        let session = controller.backend.connect_for_listing(&cluster, secrets)?;
        for pool in session.all_pools()? {
            for VolumeGroupEntry { record, .. } in VolumeGroupEntry::all(&pool)? {
                if !record.dormant
                    && record.instance == controller.backend.instance.as_str()
                    && pool.cluster().answers_to(&record.id.cluster)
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
            match describe_member(controller, member, secrets)? {
                None => tracing::warn!("{}", missing(member)),
                Some(volume) => volumes.push(volume),
            }
        }
        entries.push(VolumeGroup { id: Reference::Own(record.id), volumes });
    }
    Ok(Page { entries, next_token })
}

fn describe_member(controller: &Controller, member: &VolumeRef, secrets: &Secrets) -> Result<Option<Volume>> {
    let Some((_, image)) = Member::find(controller, member, secrets)? else { return Ok(None) };
    let bare = || Volume {
        id: member.clone(),
        size: image.header.size,
        context: Default::default(),
        source: None,
        topology: Default::default(),
    };
    if image.record.is_some() { describe_volume(&image).map(Some) } else { Ok(Some(bare())) }
}

/// To the caller, "not found" would mean the group.
pub fn missing(member: &VolumeRef) -> Error {
    error!(Precondition, "the group's member {member} does not exist; take it out of the group")
}

/// Checks all new members before it changes anything.
fn set_members(group: &mut LockedGroup<'_>, wanted: &[VolumeRef], given: &ReplicationClass) -> Result<VolumeGroup> {
    let (id, before) = (group.entry.record.id.clone(), group.entry.record.members.clone());
    let protection = group.entry.record.protection.clone();
    let mut class = protection.as_ref().map(|protection| protection.class.clone()).unwrap_or_default();
    class.flatten |= given.flatten;

    let mut members = Vec::new();
    for volume in wanted {
        members.extend((!members.contains(volume)).then(|| volume.clone()));
    }
    let checked = group.visit(&members, |member| {
        ensure!(
            member.session.cluster.fsid()? == group.entry.pool.cluster().fsid()?,
            Invalid,
            "{} is in another cluster than the group",
            member.image
        );
        if member.mirroring == Mirroring::Off && !member.is_claimed() {
            ensure_parent_is_no_obstacle(member, &class)?;
        }
        // Such a one has joined on another site, and nothing may stand in the way of its failover.
        Ok(member.is_claimed() || member.mirroring == Mirroring::Secondary)
    });
    let mut all_have_joined = true;
    for (volume, outcome) in members.iter().zip(checked) {
        all_have_joined &= outcome?.ok_or_else(|| error!(Invalid, "volume {volume} does not exist"))?;
    }
    let record = &mut group.entry.record;
    ensure!(
        members.len() < 2 || !record.one_instant || given.per_volume || all_have_joined,
        Invalid,
        "Ceph mirrors each volume by itself, so {} volumes cannot fail over as of one instant; if the application \
         needs no write order across them, set groupConsistency to perVolume in the group's class",
        members.len()
    );
    record.one_instant &= members.len() < 2 && !given.per_volume;

    let leavers: Vec<_> = before.into_iter().filter(|volume| !members.contains(volume)).collect();
    group.entry.record.members = [&members[..], &leavers].concat();
    group.save()?;
    let is_primary = protection.as_ref().is_some_and(|protection| protection.role == Role::Primary);
    let joined = group.visit(&members, |member| {
        if is_primary && member.mirroring != Mirroring::Secondary {
            roles::enable(member, &class)?;
            add_schedule(member, &class)?;
        }
        member.claim()
    });
    let left = group.visit_own(&leavers, |member| {
        // Without the group's claim, its mirroring is not the group's to end.
        if member.is_claimed() && protection.is_some() && member.mirroring != Mirroring::Secondary {
            roles::disable(member, &class)?;
        }
        member.release()?;
        Ok(member.is_claimed())
    });
    joined.into_iter().try_for_each(|outcome| outcome.map(drop)).map_err(Error::after_write)?;
    let record = &mut group.entry.record;
    record.leavers.retain(|volume| !members.contains(volume));
    for (volume, still_claimed) in leavers.into_iter().zip(left) {
        record.leavers.extend(still_claimed.map_err(Error::after_write)?.unwrap_or(false).then_some(volume));
    }
    record.members = members;
    group.save()?;
    get_group(group.controller, &Reference::Own(id), group.secrets)
}
