//! Group snapshots. Each has an RBD group of its own, which holds its volumes only for the
//! moment of the snapshot. Under the locks of the group and of all volumes, in this order:
//!
//! 1. Create the group with a pending record, and give each volume a pending snapshot record.
//! 2. Add the images, snapshot the group, and take them out again.
//! 3. Make the volumes' records live, and then the group's.
//!
//! A group that is not live is torn down by whoever meets it next.

use std::collections::BTreeSet;
use std::slice;

use super::create::{ensure_live, make_live};
use super::group_record::{GroupRecord, StoredGroup};
use super::record::{Phase, SnapshotRecord};
use super::{Snapshot, remove_snapshots};
use crate::ceph::{Features, NameLock, Pool};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, ensure, error};
use crate::id::{Generation, GroupSnapshotId, ImageName, PoolName, SnapshotId, SnapshotKey, Token, VolumeId};
use crate::legacy::VolumeRef;
use crate::progress::step;
use crate::volume::{Purpose, Session, SnapshotClass, Stored, User, Volumes};

pub struct GroupRequest {
    pub name: String,
    pub sources: Vec<VolumeRef>,
    pub class: SnapshotClass,
    pub secrets: Secrets,
}

pub struct GroupSnapshot {
    pub id: GroupSnapshotId,
    pub members: Vec<Snapshot>,
}

fn set_of<T: ToString>(ids: impl IntoIterator<Item = T>) -> BTreeSet<String> {
    ids.into_iter().map(|id| id.to_string()).collect()
}

impl Volumes {
    pub fn create_group_snapshot(&self, request: &GroupRequest) -> Result<GroupSnapshot> {
        let ids = request.sources.iter().map(|source| self.backend.existing_volume_id(source, &request.secrets));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        // In one order for all callers, so that two groups never wait for each other's locks.
        let mut sources: Vec<&VolumeId> = ids.iter().collect();
        sources.sort_by_cached_key(|id| (id.image.to_string(), id.to_string()));
        let Some(first) = sources.first() else { bail!(Invalid, "source_volume_ids is required") };
        ensure!(set_of(&sources).len() == sources.len(), Invalid, "source_volume_ids names a volume twice");
        ensure!(
            sources.iter().all(|id| id.cluster == first.cluster),
            Precondition,
            "the volumes of a group snapshot must have one clusterID"
        );
        request.class.check_cluster(&first.cluster)?;
        let name = ImageName::derive(&request.class.prefix, &self.backend.instance, &request.name);
        VolumeId::check_room(&first.cluster, &name)?;

        let session = self.backend.connect(&first.cluster, &request.secrets)?;
        let pool = match &request.class.pool {
            Some(pool) => session.pool(pool)?.ok_or_else(|| error!(Invalid, "pool \"{pool}\" does not exist"))?,
            None => session.holder(first)?.ok_or_else(|| error!(NotFound, "volume {first} does not exist"))?.pool,
        };
        for id in &sources {
            session.holder(id)?.map_or(Ok(()), |holder| self.abandon_unfinished_groups(&session, &holder))?;
        }
        let lock = NameLock::take(&pool, name.as_str())?;
        NameLock::hold_during(slice::from_ref(&lock), || {
            if let Some(earlier) = StoredGroup::read(&pool, &name)? {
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
                self.tear_down(&session, &lock, earlier).map_err(Error::unsettled)?;
            }
            self.snapshot_together(&session, &pool, &name, &sources, request).map_err(|error| {
                // The caller gets no ID, and so could never ask for the remains to be deleted.
                let remains = StoredGroup::read(&pool, &name);
                let cleared = remains
                    .and_then(|remains| remains.map_or(Ok(()), |remains| self.tear_down(&session, &lock, remains)));
                if cleared.is_ok() { error } else { error.unsettled() }
            })
        })
    }

    fn snapshot_together(
        &self,
        session: &Session,
        pool: &Pool,
        name: &ImageName,
        sources: &[&VolumeId],
        request: &GroupRequest,
    ) -> Result<GroupSnapshot> {
        let (locks, holders): (Vec<_>, Vec<_>) =
            sources.iter().map(|id| session.locked_source(id)).collect::<Result<_>>()?;
        NameLock::hold_during(&locks, || {
            for (holder, id) in holders.iter().zip(sources) {
                ensure_live(holder, id)?;
                self.make_room(session, holder, Purpose::Snapshot)?;
                if let Some(group) = holder.peek()?.group()? {
                    bail!(Precondition, "{holder} is in the RBD group {group:?}, and can be in only one");
                }
            }
            ensure_pausable(&holders)?;

            let (generation, cluster) = (Generation::random()?, session.cluster.id().clone());
            let key = SnapshotKey::new(&self.backend.instance, &request.name, generation);
            let token = Token::new(pool.number(), &PoolName::new(pool.name())?, pool.namespace(), generation);
            let id = GroupSnapshotId { cluster, token, group: name.clone(), key: key.clone() };
            let ids: Vec<_> =
                sources.iter().map(|&volume| SnapshotId { volume: volume.clone(), key: key.clone() }).collect();
            let mut stored = StoredGroup::create(pool, GroupRecord::pending(id.clone(), &request.name, ids.clone()))?;

            let mut records = Vec::new();
            for (holder, member) in holders.iter().zip(ids) {
                let mut record =
                    SnapshotRecord::pending(member, &request.name, String::new(), self.owner(&request.class));
                record.group = Some(id.clone());
                record.save(holder)?;
                stored.group.add(&holder.pool, &holder.name)?;
                records.push(record);
            }
            locks.iter().try_for_each(NameLock::confirm)?;
            step(format_args!("snapshotting group {pool}/{name}"));
            stored.group.snapshot(key.as_str())?;
            ensure_pausable(&holders)?;

            let mut members = Vec::new();
            for (holder, mut record) in holders.iter().zip(records) {
                stored.group.release(&holder.pool, &holder.image_id)?;
                let snapshot = holder.peek()?.snapshots()?.into_iter().find(|snapshot| stored.group.made(snapshot));
                record.name =
                    snapshot.ok_or_else(|| error!(Internal, "the group's snapshot has left out {holder}"))?.name;
                members.push(make_live(holder, record)?);
            }
            stored.set_state(Phase::Live)?;
            Ok(GroupSnapshot { id, members })
        })
    }

    pub fn group_snapshot(&self, id: &GroupSnapshotId, members: &[String], secrets: &Secrets) -> Result<GroupSnapshot> {
        let session = self.backend.connect(&id.cluster, secrets)?;
        let stored = session.group(id)?;
        let Some(record) = stored.as_ref().and_then(StoredGroup::live_record) else {
            bail!(NotFound, "group snapshot {id} does not exist")
        };
        check_members(record, members)?;
        describe(&session, record)
    }

    pub fn delete_group_snapshot(&self, id: &GroupSnapshotId, members: &[String], secrets: &Secrets) -> Result<()> {
        let session = self.backend.connect(&id.cluster, secrets)?;
        self.tear_down_if(&session, id, |stored| {
            stored.record.as_ref().map_or(Ok(()), |record| check_members(record, members)).map(|()| true)
        })
    }

    /// A group snapshot that was cut short may still hold the volume in its RBD group.
    pub fn abandon_unfinished_groups(&self, session: &Session, volume: &Stored) -> Result<()> {
        for id in volume.snapshot_records("")?.into_iter().filter_map(|record| record.group) {
            if session.group(&id)?.is_some_and(|stored| stored.live_record().is_none()) {
                self.tear_down_if(session, &id, |stored| Ok(stored.live_record().is_none()))?;
            }
        }
        Ok(())
    }

    /// Asks `is_due` under the group's lock.
    fn tear_down_if(
        &self,
        session: &Session,
        id: &GroupSnapshotId,
        is_due: impl FnOnce(&StoredGroup) -> Result<bool>,
    ) -> Result<()> {
        let Some(found) = session.group(id)? else { return Ok(()) };
        let lock = NameLock::take(&found.pool, id.group.as_str())?;
        match session.group(id)? {
            Some(stored) if is_due(&stored)? => {
                NameLock::hold_during(slice::from_ref(&lock), || self.tear_down(session, &lock, stored))
            }
            _ => Ok(()),
        }
    }

    fn tear_down(&self, session: &Session, lock: &NameLock, mut stored: StoredGroup) -> Result<()> {
        // With the lock lost, what was read by name may be the finished work of a retry.
        lock.confirm()?;
        stored.set_state(Phase::Pending)?;
        for member in stored.record.iter().flat_map(|record| &record.members) {
            self.with_holder(session, member, |holder| {
                let Some(record) = holder.snapshot_record(&member.key)? else { return Ok(()) };
                if record.state == Phase::Pending {
                    stored.group.release(&holder.pool, &holder.image_id)?;
                }
                remove_snapshots(holder, |snapshot| stored.group.made(snapshot))?;
                record.erase(holder)
            })?;
        }
        step(format_args!("removing a group from pool {}", stored.pool));
        lock.confirm()?;
        Ok(stored.group.remove()?)
    }
}

/// librbd holds back writes only by taking an image's lock.
fn ensure_pausable(holders: &[Stored]) -> Result<()> {
    for holder in
        holders.iter().filter(|holder| holders.len() > 1 && !holder.header.features.contains(Features::EXCLUSIVE_LOCK))
    {
        let users = holder.users(&holder.peek()?)?;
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

fn check_members(record: &GroupRecord, named: &[String]) -> Result<()> {
    let members = set_of(&record.members);
    ensure!(
        named.is_empty() || set_of(named) == members,
        Invalid,
        "snapshot_ids must be the group snapshot's members: {members:?}"
    );
    Ok(())
}

fn describe(session: &Session, record: &GroupRecord) -> Result<GroupSnapshot> {
    let member = |id| {
        let damaged = |error: Error| {
            if error.kind == Kind::NotFound {
                error.with_kind(Kind::Precondition).about("a member is lost")
            } else {
                error
            }
        };
        session.existing_snapshot(id).map_err(damaged)?.describe()
    };
    Ok(GroupSnapshot { id: record.id.clone(), members: record.members.iter().map(member).collect::<Result<_>>()? })
}
