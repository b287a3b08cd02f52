//! ceph-csi's volume groups. Each stays an RBD group, so that ceph-csi can have it back.
//!
//! The members are those that its journal lists, and the volumes in the RBD group. A new one joins only that. One that
//! leaves goes from the RBD group first, and from the journal then.

use super::absence::confirm_absence;
use crate::ceph::{Group, Pool};
use crate::cephcsi::GroupEntry;
use crate::cephcsi::journal::Kind;
use crate::config::Secrets;
use crate::error::{Error, Result, ensure, error};
use crate::id::{Handle, ImageName, Reference, VolumeRef};
use crate::operations::Controller;
use crate::operations::replication::VolumeGroup;
use crate::operations::volume::describe::describe_volume;
use crate::progress::ensure_awaited;
use crate::resolve;
use crate::store::VolumeImage;
use crate::store::locks::{LockedName, VolumeGroupLock};

struct Found {
    entry: GroupEntry,
    /// `None` if ceph-csi was cut short.
    group: Option<Group>,
}

impl Found {
    fn read(controller: &Controller, handle: &Handle, secrets: &Secrets) -> Result<Option<Self>> {
        let entry = resolve::find_ceph_csi_group(&controller.backend, handle, secrets)?;
        let Some(entry) = entry.filter(|entry| !entry.has_snapshots()) else { return Ok(None) };
        let group = entry.group_name().map(|name| Group::find(&entry.pool, &name)).transpose()?.flatten();
        Ok(Some(Self { entry, group }))
    }

    fn locked(controller: &Controller, handle: &Handle, secrets: &Secrets) -> Result<Option<(VolumeGroupLock, Self)>> {
        let Some(found) = Self::read(controller, handle, secrets)? else { return Ok(None) };
        let lock = VolumeGroupLock::take_for_handle(&found.entry.pool, &found.entry.handle())?;
        ensure_awaited()?;
        Ok(Self::read(controller, handle, secrets)?.map(|found| (lock, found)))
    }

    fn members(&self, controller: &Controller, secrets: &Secrets) -> Result<Vec<VolumeImage>> {
        let (mut images, home) = (Vec::new(), &self.entry.pool);
        for handle in self.entry.members() {
            let found = resolve::find_or_adopt(&controller.backend, &Reference::CephCsi(handle), None, secrets)?;
            images.extend(found.map(|(_, image)| image));
        }
        for (number, id) in self.group.as_ref().map_or(Ok(Vec::new()), Group::members)? {
            if images.iter().all(|image| image.image_id != id)
                && let Some(pool) = Pool::by_number(home.cluster(), number, home.namespace())?
                && let Some(name) = pool.image_name(&id)?
            {
                images.extend(
                    VolumeImage::read(&pool, &ImageName::new(&name)?, id)?.filter(|image| image.record.is_some()),
                );
            }
        }
        Ok(images)
    }
}

fn missing(handle: &Handle) -> Error {
    error!(NotFound, "volume group {handle} does not exist")
}

pub fn get(controller: &Controller, handle: &Handle, secrets: &Secrets) -> Result<VolumeGroup> {
    let members =
        Found::read(controller, handle, secrets)?.ok_or_else(|| missing(handle))?.members(controller, secrets)?;
    Ok(VolumeGroup {
        id: Reference::CephCsi(handle.clone()),
        volumes: members.iter().map(describe_volume).collect::<Result<_>>()?,
    })
}

/// `wanted` is the whole list. All are checked before anything changes.
pub fn modify(
    controller: &Controller,
    handle: &Handle,
    wanted: &[VolumeRef],
    secrets: &Secrets,
) -> Result<VolumeGroup> {
    let (_lock, found) = Found::locked(controller, handle, secrets)?.ok_or_else(|| missing(handle))?;
    let (mut leavers, mut newcomers) = (found.members(controller, secrets)?, Vec::new());
    for volume in wanted {
        let (_, image) = resolve::find_or_adopt(&controller.backend, volume, None, secrets)?
            .ok_or_else(|| error!(Invalid, "volume {volume} does not exist"))?;
        ensure!(image.pool.cluster().id() == &handle.cluster, Invalid, "{image} has another clusterID than the group");
        leavers.retain(|member| member.image_id != image.image_id);
        match image.peek()?.group()? {
            None => newcomers.push(image),
            Some(name) => ensure!(
                found.entry.group_name().is_some_and(|own| own.as_str() == name),
                Precondition,
                "{image} is in the RBD group {name:?}, and can be in only one"
            ),
        }
    }
    for image in &leavers {
        found.group.iter().try_for_each(|group| group.release(&image.pool, &image.image_id))?;
        let listed = found.entry.members();
        let is_meant = |member: &&Handle| {
            image.record.iter().flat_map(|record| &record.handle).any(|own| own.is_for_same_image(member))
        };
        listed.iter().filter(is_meant).try_for_each(|member| found.entry.remove_member(member))?;
    }
    for image in &newcomers {
        let group =
            found.group.as_ref().ok_or_else(|| error!(Precondition, "volume group {handle} has lost its RBD group"))?;
        let lock = LockedName::take(&image.pool, &image.name)?;
        image.reread()?.ok_or_else(|| error!(Busy, "{image} has just been removed; retry"))?.ensure_not_deleted()?;
        group.add(lock.pool(), &image.name)?;
    }
    get(controller, handle, secrets)
}

pub fn delete(controller: &Controller, handle: &Handle, secrets: &Secrets) -> Result<()> {
    let Some((_lock, found)) = Found::locked(controller, handle, secrets)? else {
        return confirm_absence(controller, handle, Kind::Snapshot, secrets);
    };
    let left: Vec<_> = found.members(controller, secrets)?.iter().map(ToString::to_string).collect();
    ensure!(left.is_empty(), Precondition, "group {handle} still has {}; empty it first", left.join(", "));
    found.group.map_or(Ok(()), Group::remove_with_snapshots)?;
    found.entry.remove(&controller.backend.instance)
}

/// The group that ceph-csi has made under this request's name.
pub fn begun(controller: &Controller, pool: &Pool, request_name: &str) -> Result<Option<Handle>> {
    let Some(entry) = GroupEntry::named(pool, &controller.backend.instance, request_name)? else { return Ok(None) };
    if entry.group_name().map(|name| Group::find(pool, &name)).transpose()?.flatten().is_some() {
        return Ok(Some(entry.handle()));
    }
    if entry.members().is_empty() {
        entry.remove(&controller.backend.instance)?;
    }
    Ok(None)
}
