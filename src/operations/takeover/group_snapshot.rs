//! ceph-csi's group snapshots. Each is only a list in its journal, of snapshots that are ordinary ones.
//!
//! The members go first and the list last, since that leads a retry to the rest.

use super::absence::confirm_absence;
use crate::ceph::{Group, Pool};
use crate::cephcsi::GroupEntry;
use crate::cephcsi::journal::{Kind, Reservation};
use crate::config::Secrets;
use crate::error::{Error, Result, ensure, error};
use crate::id::{Handle, Reference};
use crate::operations::snapshot::{GroupRequest, GroupSnapshot, check_members, get_snapshot};
use crate::operations::{Controller, delete_snapshot};
use crate::resolve::find_ceph_csi_group;
use crate::session::Session;

fn find(controller: &Controller, handle: &Handle, secrets: &Secrets) -> Result<Option<GroupEntry>> {
    Ok(find_ceph_csi_group(&controller.backend, handle, secrets)?.filter(GroupEntry::has_snapshots))
}

pub fn get(controller: &Controller, handle: &Handle, named: &[String], secrets: &Secrets) -> Result<GroupSnapshot> {
    let entry =
        find(controller, handle, secrets)?.ok_or_else(|| error!(NotFound, "group snapshot {handle} does not exist"))?;
    check_members(&entry.members(), named)?;
    let describe = |member: Handle| {
        get_snapshot(controller, &Reference::CephCsi(member.clone()), secrets)?
            .ok_or_else(|| error!(Precondition, "a member is lost: snapshot {member} does not exist"))
    };
    let members = entry.members().into_iter().map(describe).collect::<Result<_>>()?;
    Ok(GroupSnapshot { id: Reference::CephCsi(handle.clone()), members })
}

pub fn delete(controller: &Controller, handle: &Handle, named: &[String], secrets: &Secrets) -> Result<()> {
    let Some(entry) = find(controller, handle, secrets)? else {
        return confirm_absence(controller, handle, Kind::Snapshot, secrets);
    };
    check_members(&entry.members(), named)?;
    for member in entry.members() {
        delete_snapshot(controller, &Reference::CephCsi(member), secrets)?;
    }
    entry.remove(&controller.backend.instance)
}

/// For a member that has lost its image, and still has its journal.
pub fn remove_if_last(controller: &Controller, group: &Handle, member: &Handle, secrets: &Secrets) -> Result<()> {
    let Some(entry) = find(controller, group, secrets)? else { return Ok(()) };
    for other in entry.members().into_iter().filter(|other| !other.is_for_same_image(member)) {
        if get_snapshot(controller, &Reference::CephCsi(other), secrets)?.is_some() {
            return Ok(());
        }
    }
    entry.remove(&controller.backend.instance)
}

/// What ceph-csi has finished under this request's name. What it has only begun is cleared away.
pub fn begun(
    controller: &Controller,
    session: &Session,
    pool: &Pool,
    request: &GroupRequest,
) -> Result<Option<GroupSnapshot>> {
    let (instance, GroupRequest { name, sources, secrets, .. }) = (&controller.backend.instance, request);
    let entry = GroupEntry::named(pool, instance, name)?;
    let finished = entry.as_ref().filter(|entry| entry.has_snapshots());
    if let Some(scaffold) = GroupEntry::named(pool, instance, &format!("{name}-vg"))? {
        let unlisted = if finished.is_some() { 0 } else { sources.len() };
        remove_scaffold(controller, session, &scaffold, unlisted, secrets).map_err(Error::after_write)?;
    }
    let Some(finished) = finished else { return entry.map_or(Ok(()), |entry| entry.remove(instance)).map(|()| None) };
    let group = get(controller, &finished.handle(), &[], secrets)?;
    let is_same =
        group.members.len() == sources.len() && group.members.iter().all(|member| sources.contains(&member.source));
    ensure!(is_same, Conflict, "a group snapshot named {name:?} exists, of other volumes; use another name");
    Ok(Some(group))
}

/// The volume group that ceph-csi makes for a moment, with that many snapshots that nobody has been told of.
fn remove_scaffold(
    controller: &Controller,
    session: &Session,
    scaffold: &GroupEntry,
    unlisted: usize,
    secrets: &Secrets,
) -> Result<()> {
    let (instance, pool) = (&controller.backend.instance, &scaffold.pool);
    if let Some(name) = scaffold.group_name() {
        for index in 0..unlisted {
            let reservation = Reservation::read(pool, Kind::Snapshot, instance, &format!("{name}-snap-{index}"))?;
            if let Some(entry) =
                reservation.as_ref().map(|reservation| reservation.entry(session)).transpose()?.flatten()
            {
                let member = Handle::new(session.cluster.id(), entry.pool.number(), &entry.uuid);
                delete_snapshot(controller, &Reference::CephCsi(member), secrets)?;
            }
            reservation.map_or(Ok(()), |reservation| reservation.remove())?;
        }
        Group::find(pool, &name)?.map_or(Ok(()), Group::remove_with_snapshots)?;
    }
    scaffold.remove(instance)
}
