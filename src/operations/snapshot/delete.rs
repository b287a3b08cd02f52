//! DeleteSnapshot. Under the volume's name lock, in this order:
//!
//! 1. Remove the RBD snapshot. Its clones keep their data, since RBD holds on to it for them.
//! 2. Remove its record, which leads a retry to the rest.
//! 3. List it in the volume's marker of deleted snapshots, so that the import of a backup does not bring it back.
//! 4. Dispose of a tombstone that has no snapshot left.

use crate::ceph::SnapshotKind;
use crate::config::Secrets;
use crate::error::{Result, bail};
use crate::id::{GroupSnapshotId, SnapshotId, SnapshotRef};
use crate::operations::Controller;
use crate::operations::takeover::delete_ceph_csi_snapshot;
use crate::operations::volume::delete::dispose;
use crate::resolve;
use crate::resolve::{Resolved, find_group_snapshot, finishing};
use crate::session::Session;
use crate::store::locks::GroupSnapshotLock;
use crate::store::markers::{deleted_snapshots, presence};
use crate::store::snapshot::inventory;
use crate::store::{Phase, VolumeImage, find_snapshot_record, remove_snapshots};

pub fn delete_snapshot(controller: &Controller, snapshot: &SnapshotRef, secrets: &Secrets) -> Result<()> {
    match finishing::resolve_snapshot(&controller.backend, snapshot, secrets)? {
        Resolved::Own(id, session) => delete_own_snapshot(controller, &session, id),
        Resolved::CephCsi(handle, located) => delete_ceph_csi_snapshot(controller, handle, located.as_deref(), secrets),
    }
}

fn delete_own_snapshot(controller: &Controller, session: &Session, id: &SnapshotId) -> Result<()> {
    // The group's lock comes before the volume's.
    let mut group = None;
    with_holder(controller, session, id, |holder| match find_snapshot_record(holder, &id.key)? {
        None => ensure_gone(holder, id),
        Some(record) => {
            group.clone_from(&record.group);
            if group.is_none() { inventory::remove(holder, &record) } else { Ok(()) }
        }
    })?;
    group.map_or(Ok(()), |group| delete_member(controller, &session.in_cluster(&group.cluster)?, &group, id))
}

/// The group goes before its last member, which alone leads a retry to it.
fn delete_member(controller: &Controller, session: &Session, group: &GroupSnapshotId, id: &SnapshotId) -> Result<()> {
    let found = find_group_snapshot(session, group)?;
    let _lock = found.map(|found| GroupSnapshotLock::take(&found.pool, &group.group)).transpose()?;
    with_holder(controller, session, id, |holder| {
        let Some(record) = find_snapshot_record(holder, &id.key)? else { return Ok(()) };
        if let Some(mut entry) = find_group_snapshot(session, group)? {
            let mut others = entry.record.iter().flat_map(|record| &record.members).filter(|member| *member != id);
            let find =
                |member: &SnapshotId| finishing::find_snapshot(&finishing::follow(session, &member.volume)?, member);
            if others.find_map(|member| find(member).transpose()).transpose()?.is_none() {
                entry.set_state(Phase::Pending)?;
                entry.group.remove()?;
            }
        }
        remove_snapshots(holder, |snapshot| record.describes(snapshot))?;
        record.erase(holder)
    })
}

/// Runs `remove` on the snapshot's image, if that exists, and then disposes of a tombstone
/// that has no snapshot left.
pub fn with_holder(
    controller: &Controller,
    session: &Session,
    id: &SnapshotId,
    remove: impl FnOnce(&VolumeImage) -> Result<()>,
) -> Result<()> {
    let session = &finishing::follow(session, &id.volume)?;
    let Some((lock, holder)) = resolve::find_and_lock(session, &id.volume)? else {
        let pools = finishing::confirm_volume_is_gone(session, &id.volume)?;
        for namesake in resolve::images_with_name_of(session, &id.volume)? {
            ensure_gone(&namesake, id)?;
        }
        // The volume's image may have been lost, and may yet be restored from a backup that has this snapshot.
        for pool in &pools {
            deleted_snapshots::mark(pool, id);
        }
        return Ok(());
    };
    if resolve::is_backup_of_deleted_volume(session, &holder, None)? {
        return Ok(());
    }
    presence::mark_if_foreign(&holder);
    if holder.is_left_to_primary(&holder.peek()?)? {
        return Ok(());
    }
    remove(&holder)?;
    deleted_snapshots::mark(&holder.pool, id);
    if !holder.state().is_retired() {
        return Ok(());
    }
    // The background may have trimmed it meanwhile.
    holder.reread()?.map_or(Ok(()), |mut tombstone| dispose(controller, session, &lock, &mut tombstone))
}

/// A snapshot that has lost its record is still there.
fn ensure_gone(image: &VolumeImage, id: &SnapshotId) -> Result<()> {
    if !image.pool.has_snapshots(&image.image_id)? {
        return Ok(());
    }
    for snapshot in image.peek()?.snapshots()? {
        // The name of a group's member does not tell.
        let may_be_it = match snapshot.kind {
            SnapshotKind::User => snapshot.name.ends_with(id.key.as_str()),
            kind => kind == SnapshotKind::Group && image.record.is_none(),
        };
        if may_be_it {
            bail!(
                Precondition,
                "{image} has the snapshot {} but no record of it; remove it with `rbd snap rm` if you are sure",
                snapshot.name
            );
        }
    }
    Ok(())
}
