//! Group snapshots. Each has an RBD group of its own, which holds its volumes only for the
//! moment of the snapshot. Under the locks of the group and of all volumes, in this order:
//!
//! 1. Create the group with a pending record, and give each volume a pending snapshot record.
//! 2. Add the images, snapshot the group, and take them out again.
//! 3. Make the volumes' records live, and then the group's.
//!
//! A group that is not live is torn down by whoever meets it next.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::create::{check_cluster, ensure_live, locked_source, make_live, owner_names};
use super::delete::{delete_snapshot, with_holder};
use crate::ceph::{Features, Pool};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, ensure, error};
use crate::id::{
    Generation, GroupSnapshotId, ImageName, PoolName, Reference, SnapshotId, SnapshotKey, Token, VolumeId, VolumeRef,
};
use crate::operations::Controller;
use crate::operations::chain_limits::{Purpose, limit_snapshots};
use crate::operations::takeover::group_snapshot as of_ceph_csi;
use crate::params::SnapshotClass;
use crate::progress::{self, step};
use crate::resolve::{find_group_snapshot, finishing};
use crate::session::Session;
use crate::store::locks::GroupSnapshotLock;
use crate::store::{
    FoundSnapshot, GroupSnapshotEntry, GroupSnapshotRecord, Phase, Snapshot, SnapshotRecord, User, VolumeImage,
    ensure_users_will_stay, ensure_writers_answer, find_snapshot_record, remove_snapshots, snapshot_records, users_of,
};
use crate::{fail_point, resolve};

pub struct GroupRequest {
    pub name: String,
    pub sources: Vec<VolumeRef>,
    pub class: SnapshotClass,
    pub secrets: Secrets,
}

pub struct GroupSnapshot {
    pub id: Reference<GroupSnapshotId>,
    pub members: Vec<Snapshot>,
}

fn set_of<T: ToString>(ids: impl IntoIterator<Item = T>) -> BTreeSet<String> {
    ids.into_iter().map(|id| id.to_string()).collect()
}

pub fn create_group_snapshot(controller: &Controller, request: &GroupRequest) -> Result<GroupSnapshot> {
    let ids = request
        .sources
        .iter()
        .map(|source| resolve::require_volume_id_or_adopt(&controller.backend, source, &request.secrets));
    let ids = ids.collect::<Result<Vec<_>>>()?;
    // In one order for all callers, so that two groups never wait for each other's locks.
    let mut sources: Vec<&VolumeId> = ids.iter().collect();
    sources.sort_by_cached_key(|id| (id.image.to_string(), id.to_string()));
    let Some(first) = sources.first() else { bail!(Invalid, "source_volume_ids is required") };
    ensure!(set_of(&sources).len() == sources.len(), Invalid, "source_volume_ids names a volume twice");
    let session = finishing::connect(&controller.backend, first, &request.secrets)?;
    for id in &sources {
        let is_here =
            finishing::connect(&controller.backend, id, &request.secrets)?.cluster.id() == session.cluster.id();
        ensure!(is_here, Precondition, "the volumes of a group snapshot must have one clusterID");
    }
    let name = ImageName::derive(&request.class.prefix, &controller.backend.instance, &request.name);
    VolumeId::check_length(session.cluster.id(), &name)?;

    check_cluster(controller, &request.class, &session, first)?;
    let pool = match &request.class.pool {
        Some(pool) => session.pool(pool)?.ok_or_else(|| error!(Precondition, "pool \"{pool}\" does not exist"))?,
        None => {
            finishing::find_image_by_id(&session, first)?
                .ok_or_else(|| error!(NotFound, "volume {first} does not exist"))?
                .pool
        }
    };
    if let Some(finished) = of_ceph_csi::begun(controller, &session, &pool, request)? {
        return Ok(finished);
    }
    for id in &sources {
        finishing::find_image_by_id(&session, id)?
            .map_or(Ok(()), |holder| abandon_unfinished_groups(controller, &session, &holder))?;
    }
    let lock = GroupSnapshotLock::take(&pool, &name)?;
    progress::ensure_awaited()?;
    if let Some(earlier) = GroupSnapshotEntry::read(&pool, &name)? {
        if let Some(record) = earlier.live_record() {
            let same = set_of(record.members.iter().map(|member| &member.volume)) == set_of(&sources);
            ensure!(
                same,
                Conflict,
                "a group snapshot named {:?} exists, of other volumes; use another name",
                request.name
            );
            return describe(&session, record);
        }
        tear_down(controller, &session, &lock, earlier).map_err(Error::after_write)?;
    }
    snapshot_together(controller, &session, &pool, &name, &sources, request).map_err(|error| {
        // The caller gets no ID, and so could never ask for the remains to be deleted.
        let remains = GroupSnapshotEntry::read(&pool, &name);
        let cleared = remains
            .and_then(|remains| remains.map_or(Ok(()), |remains| tear_down(controller, &session, &lock, remains)));
        if cleared.is_ok() { error } else { error.after_write() }
    })
}

fn snapshot_together(
    controller: &Controller,
    session: &Session,
    pool: &Pool,
    name: &ImageName,
    sources: &[&VolumeId],
    request: &GroupRequest,
) -> Result<GroupSnapshot> {
    let (locks, holders): (Vec<_>, Vec<_>) =
        sources.iter().map(|id| locked_source(session, id)).collect::<Result<_>>()?;
    for ((lock, holder), id) in locks.iter().zip(&holders).zip(sources) {
        ensure_live(holder, id)?;
        limit_snapshots(lock, controller, session, holder, Purpose::Snapshot)?;
        if let Some(group) = holder.peek()?.group()? {
            bail!(Precondition, "{holder} is in the RBD group {group:?}, and can be in only one");
        }
    }
    for holder in &holders {
        // librbd opens the members by itself, and takes their exclusive locks.
        holder.pool.ensure_lock_can_be_taken(&holder.image_id)?;
    }
    ensure_pausable(&holders)?;
    holders.iter().try_for_each(ensure_writers_answer)?;

    let (generation, cluster) = (Generation::random()?, session.cluster.id().clone());
    let key = SnapshotKey::new(&controller.backend.instance, &request.name, generation);
    let token = Token::new(pool.number(), &PoolName::new(pool.name())?, pool.namespace(), generation);
    let id = GroupSnapshotId { cluster, token, group: name.clone(), key: key.clone() };
    let ids: Vec<_> = sources.iter().map(|&volume| SnapshotId { volume: volume.clone(), key: key.clone() }).collect();
    let mut entry =
        GroupSnapshotEntry::create(pool, GroupSnapshotRecord::pending(id.clone(), &request.name, ids.clone()))?;

    let mut records = Vec::new();
    for (holder, member) in holders.iter().zip(ids) {
        let mut record =
            SnapshotRecord::pending(member, &request.name, String::new(), owner_names(controller, &request.class));
        record.group = Some(id.clone());
        record.save(holder)?;
        entry.group.add(&holder.pool, &holder.name)?;
        records.push(record);
    }
    fail_point::named("group_snapshot.take");
    step(format_args!("snapshotting group {pool}/{name}"));
    entry.group.snapshot(key.as_str())?;
    ensure_pausable(&holders)?;
    holders.iter().try_for_each(ensure_writers_answer)?;

    let mut members = Vec::new();
    for (holder, mut record) in holders.iter().zip(records) {
        entry.group.release(&holder.pool, &holder.image_id)?;
        let snapshot = holder.peek()?.snapshots()?.into_iter().find(|snapshot| entry.group.made(snapshot));
        record.name = snapshot.ok_or_else(|| error!(Internal, "the group's snapshot has left out {holder}"))?.name;
        members.push(make_live(holder, record)?);
    }
    entry.set_state(Phase::Live)?;
    Ok(GroupSnapshot { id: Reference::Own(id), members })
}

pub fn get_group_snapshot(
    controller: &Controller,
    id: &Reference<GroupSnapshotId>,
    members: &[String],
    secrets: &Secrets,
) -> Result<GroupSnapshot> {
    let id = match id {
        Reference::Own(id) => id,
        Reference::CephCsi(handle) => return of_ceph_csi::get(controller, handle, members, secrets),
    };
    let session = controller.backend.connect(&id.cluster, secrets)?;
    let entry = find_group_snapshot(&session, id)?;
    let Some(record) = entry.as_ref().and_then(GroupSnapshotEntry::live_record) else {
        let moved = if entry.is_none() { moved_members(&session, id, members)? } else { Vec::new() };
        ensure!(!moved.is_empty() && moved.len() == members.len(), NotFound, "group snapshot {id} does not exist");
        let members = moved.iter().map(FoundSnapshot::describe).collect::<Result<_>>()?;
        return Ok(GroupSnapshot { id: Reference::Own(id.clone()), members });
    };
    check_members(&record.members, members)?;
    describe(&session, record)
}

pub fn delete_group_snapshot(
    controller: &Controller,
    id: &Reference<GroupSnapshotId>,
    members: &[String],
    secrets: &Secrets,
) -> Result<()> {
    let id = match id {
        Reference::Own(id) => id,
        Reference::CephCsi(handle) => return of_ceph_csi::delete(controller, handle, members, secrets),
    };
    let session = controller.backend.connect(&id.cluster, secrets)?;
    if find_group_snapshot(&session, id)?.is_none() {
        finishing::confirm_group_is_gone(&session, id, &parse_members(members))?;
    }
    tear_down_if(controller, &session, id, |entry| {
        entry.record.as_ref().map_or(Ok(()), |record| check_members(&record.members, members)).map(|()| true)
    })?;
    moved_members(&session, id, members)?
        .iter()
        .try_for_each(|member| delete_snapshot(controller, &Reference::Own(member.record.id.clone()), secrets))
}

/// The group's record stays in its pool, and goes with it. Its members' records still say whose they are.
fn moved_members(session: &Session, group: &GroupSnapshotId, named: &[String]) -> Result<Vec<FoundSnapshot>> {
    let mut found = Vec::new();
    for id in parse_members(named) {
        let member = finishing::find_snapshot(&finishing::follow(session, &id.volume)?, &id)?;
        found.extend(member.filter(|member| member.record.group.as_ref() == Some(group)));
    }
    Ok(found)
}

fn parse_members(named: &[String]) -> Vec<SnapshotId> {
    named.iter().filter_map(|text| SnapshotId::parse(text).ok()?).collect()
}

/// A group snapshot that was cut short may still hold the volume in its RBD group.
pub fn abandon_unfinished_groups(controller: &Controller, session: &Session, volume: &VolumeImage) -> Result<()> {
    for id in snapshot_records(volume, "")?.into_iter().filter_map(|record| record.group) {
        // A volume is not moved while its group snapshot is unfinished.
        if volume.has_moved() && !session.cluster.answers_to(&id.cluster) {
            continue;
        }
        if find_group_snapshot(session, &id)?.is_some_and(|entry| entry.live_record().is_none()) {
            tear_down_if(controller, session, &id, |entry| Ok(entry.live_record().is_none()))?;
        }
    }
    Ok(())
}

/// Asks `is_due` under the group's lock.
fn tear_down_if(
    controller: &Controller,
    session: &Session,
    id: &GroupSnapshotId,
    is_due: impl FnOnce(&GroupSnapshotEntry) -> Result<bool>,
) -> Result<()> {
    let Some(found) = find_group_snapshot(session, id)? else { return Ok(()) };
    let lock = GroupSnapshotLock::take(&found.pool, &id.group)?;
    match find_group_snapshot(session, id)? {
        Some(entry) if is_due(&entry)? => tear_down(controller, session, &lock, entry),
        _ => Ok(()),
    }
}

fn tear_down(
    controller: &Controller,
    session: &Session,
    _lock: &GroupSnapshotLock,
    mut entry: GroupSnapshotEntry,
) -> Result<()> {
    entry.set_state(Phase::Pending)?;
    for member in entry.record.iter().flat_map(|record| &record.members) {
        with_holder(controller, session, member, |holder| {
            let Some(record) = find_snapshot_record(holder, &member.key)? else { return Ok(()) };
            if record.state == Phase::Pending {
                entry.group.release(&holder.pool, &holder.image_id)?;
            }
            remove_snapshots(holder, |snapshot| entry.group.made(snapshot) || record.describes(snapshot))?;
            record.erase(holder)
        })?;
    }
    step(format_args!("removing a group from pool {}", entry.pool));
    Ok(entry.group.remove()?)
}

/// librbd holds back writes only by taking an image's lock.
fn ensure_pausable(holders: &[VolumeImage]) -> Result<()> {
    for holder in
        holders.iter().filter(|holder| holders.len() > 1 && !holder.header.features.contains(Features::EXCLUSIVE_LOCK))
    {
        let users = users_of(holder, &holder.peek()?)?;
        ensure_users_will_stay(holder, &users, 0)?;
        ensure!(
            users.is_empty(),
            Precondition,
            "{holder} is in use by {} and lacks the feature exclusive-lock, so its writes cannot be held back; \
             unstage it, and use `rbd feature enable`",
            User::list(&users)
        );
    }
    Ok(())
}

pub fn check_members(members: &[impl Display], named: &[String]) -> Result<()> {
    let members = set_of(members);
    ensure!(
        named.is_empty() || set_of(named) == members,
        Invalid,
        "snapshot_ids must be the group snapshot's members: {members:?}"
    );
    Ok(())
}

fn describe(session: &Session, record: &GroupSnapshotRecord) -> Result<GroupSnapshot> {
    let member = |id: &SnapshotId| {
        let damaged = |error: Error| {
            if error.kind() == Kind::NotFound {
                error.with_kind(Kind::Precondition).about("a member is lost")
            } else {
                error
            }
        };
        finishing::require_snapshot(&finishing::follow(session, &id.volume)?, id).map_err(damaged)?.describe()
    };
    Ok(GroupSnapshot {
        id: Reference::Own(record.id.clone()),
        members: record.members.iter().map(member).collect::<Result<_>>()?,
    })
}
