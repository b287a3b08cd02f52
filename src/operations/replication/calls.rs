//! The calls of the replication service. Each takes one volume, or all members of a group.
//!
//! A group's record is written before its members change, so a retry goes on with the rest.

use std::time::Instant;

use super::locked_group::{existing_group, with_group};
use super::member::Member;
use super::progress::{SyncInfo, sync_info};
use super::promotion::{self, Promotion};
use super::schedule::add_schedule;
use super::{Request, Subject, new_primary, roles};
use crate::error::{Error, Result, error};
use crate::id::VolumeRef;
use crate::operations::Controller;
use crate::store::{ReplicationOwner, Role};

pub fn enable_replication(controller: &Controller, request: &Request) -> Result<()> {
    let enable = |member: &mut Member<'_>| roles::enable(member, &request.class);
    match &request.subject {
        Subject::Volume(volume) => with_volume(controller, volume, request, enable),
        Subject::Group(id) => with_group(controller, id, request, |group| {
            group.protect(request)?;
            group.all(enable).map(drop)
        }),
    }
}

pub fn disable_replication(controller: &Controller, request: &Request) -> Result<()> {
    let disable = |member: &mut Member<'_>| roles::disable(member, &request.class);
    match &request.subject {
        Subject::Volume(volume) => {
            with_volume(controller, volume, request, |member| disable(member).and_then(|()| member.release()))
        }
        Subject::Group(id) => with_group(controller, id, request, |group| {
            group.all_that_exist(disable)?;
            group.unprotect()
        }),
    }
}

pub fn promote_replica(controller: &Controller, request: &Request) -> Result<Promotion> {
    let asked = Instant::now();
    let promote = |member: &mut Member<'_>| promotion::promote(member, request.force, asked);
    // Afterwards, so that a missing mgr cannot keep the caller from using force.
    let schedule = |member: &mut Member<'_>| add_schedule(member, &request.class);
    match &request.subject {
        Subject::Volume(volume) => with_volume(controller, volume, request, |member| {
            let promotion = promote(member)?;
            schedule(member).map(|()| promotion)
        }),
        Subject::Group(id) => with_group(controller, id, request, |group| {
            group.find_newcomers()?;
            group.set_role(request, Role::Primary)?;
            let promotion = Promotion::of_group(group.each(promote));
            let scheduled = group.all_that_exist(schedule);
            if let Ok(Promotion::Done) = promotion { scheduled.and(promotion) } else { promotion }
        }),
    }
}

pub fn demote_replica(controller: &Controller, request: &Request) -> Result<()> {
    let demote = |member: &mut Member<'_>| roles::demote(member, request.force);
    match &request.subject {
        Subject::Volume(volume) => with_volume(controller, volume, request, demote),
        Subject::Group(id) => with_group(controller, id, request, |group| {
            // No member is demoted while another member is still written to, or must wait for the other site.
            if !request.force {
                group.all_that_exist(|member| roles::ensure_may_be_demoted(member))?;
            }
            group.set_role(request, Role::Secondary)?;
            group.all(demote).map(drop)
        }),
    }
}

/// Says whether all sites are demoted and have the same data.
pub fn resync_replica(controller: &Controller, request: &Request) -> Result<bool> {
    let resync = |member: &mut Member<'_>| roles::resync(member, request.force);
    match &request.subject {
        Subject::Volume(volume) => with_volume(controller, volume, request, resync),
        Subject::Group(id) => with_group(controller, id, request, |group| {
            group.ensure_role_if_empty(Role::Secondary)?;
            Ok(group.all(resync)?.into_iter().all(|is_ready| is_ready))
        }),
    }
}

pub fn replication_info(controller: &Controller, request: &Request) -> Result<SyncInfo> {
    let info = |member: &mut Member<'_>| {
        let info = sync_info(member)?;
        // This is the only call that csi-addons keeps making for a primary.
        new_primary::unmark_if_caught_up(&member.image)?;
        Ok(info)
    };
    match &request.subject {
        Subject::Volume(volume) => with_volume(controller, volume, request, info)?.if_known(),
        Subject::Group(id) => with_group(controller, id, request, |group| {
            group.ensure_role_if_empty(Role::Primary)?;
            SyncInfo::of_group(group.all(info)?).if_known()
        }),
    }
}

/// The volumes in question. Each has the same ID on every site.
pub fn replicated_volumes(controller: &Controller, request: &Request) -> Result<Vec<VolumeRef>> {
    match &request.subject {
        Subject::Volume(volume) => Member::find(controller, volume, &request.secrets)?
            .map(|_| vec![volume.clone()])
            .ok_or_else(|| not_found(volume)),
        Subject::Group(id) => Ok(existing_group(controller, id, &request.secrets)?.record.members),
    }
}

fn with_volume<T>(
    controller: &Controller,
    volume: &VolumeRef,
    request: &Request,
    work: impl FnOnce(&mut Member<'_>) -> Result<T>,
) -> Result<T> {
    let caller = ReplicationOwner::ReplicationId(request.replication_id.clone());
    let work = |member: &mut Member<'_>| member.ensure_no_rival().and_then(|()| work(member));
    Member::with(controller, volume, &caller, &request.secrets, work)?.ok_or_else(|| not_found(volume))
}

fn not_found(volume: &VolumeRef) -> Error {
    error!(NotFound, "volume {volume} does not exist")
}
