//! The entry points for a reference, which is what an orchestrator calls a volume or a snapshot: an ID of this driver
//! or a handle of ceph-csi. Nothing here adopts an image.
//!
//! `image_name` is the image that the volume's attributes name. It identifies the image if ceph-csi's journal is lost.

use super::ceph_csi::handle::{HandleLocation, locate_handle, try_locate_handle};
use super::ceph_csi::located::Located;
use super::own_id::volume::{connect, find_image_by_id, find_volume_by_id};
use super::{AttemptedMoves, Lookup};
use crate::cephcsi::journal::JournalKind;
use crate::config::Secrets;
use crate::id::{CephCsiHandle, Reference, SnapshotId, SnapshotRef, VolumeId, VolumeRef};
use crate::session::{Backend, Session};
use crate::store::VolumeImage;

/// Where a reference leads.
pub enum Resolved<'a, Id> {
    /// An ID of this driver, with a session in the cluster that has the volume.
    Own(&'a Id, Session),
    /// A handle of ceph-csi, with the name of its image. The name is `None` if no pool knows the handle.
    CephCsi(&'a CephCsiHandle, Option<Box<Located>>),
}

pub fn resolve_volume<'a>(
    backend: &Backend,
    volume: &'a VolumeRef,
    image_name: Option<&str>,
    secrets: &Secrets,
    attempted: &AttemptedMoves,
) -> Lookup<Resolved<'a, VolumeId>> {
    match volume {
        Reference::Own(id) => Ok(Resolved::Own(id, connect(backend, id, secrets, attempted)?)),
        Reference::CephCsi(handle) => {
            let located = locate_handle(backend, handle, JournalKind::Volume, image_name, secrets, attempted)?;
            Ok(Resolved::CephCsi(handle, located.map(Box::new)))
        }
    }
}

pub fn resolve_snapshot<'a>(
    backend: &Backend,
    snapshot: &'a SnapshotRef,
    secrets: &Secrets,
    attempted: &AttemptedMoves,
) -> Lookup<Resolved<'a, SnapshotId>> {
    match snapshot {
        Reference::Own(id) => Ok(Resolved::Own(id, connect(backend, &id.volume, secrets, attempted)?)),
        Reference::CephCsi(handle) => {
            let located = locate_handle(backend, handle, JournalKind::Snapshot, None, secrets, attempted)?;
            Ok(Resolved::CephCsi(handle, located.map(Box::new)))
        }
    }
}

/// Finds the volume's image in any state, including the tombstone that keeps the snapshots of a deleted volume.
pub fn find_image(
    backend: &Backend,
    volume: &VolumeRef,
    image_name: Option<&str>,
    secrets: &Secrets,
    attempted: &AttemptedMoves,
) -> Lookup<Option<VolumeImage>> {
    match resolve_volume(backend, volume, image_name, secrets, attempted)? {
        Resolved::Own(id, session) => find_image_by_id(&session, id, attempted),
        Resolved::CephCsi(_, Some(located)) => Ok(located.read()?),
        Resolved::CephCsi(_, None) => Ok(None),
    }
}

/// Finds the volume. For an ID of this driver, the result is that of [`find_volume_by_id`]. For a handle of ceph-csi,
/// the result is the handle's image in any state, with or without a record.
pub fn find_volume(
    backend: &Backend,
    volume: &VolumeRef,
    image_name: Option<&str>,
    secrets: &Secrets,
    attempted: &AttemptedMoves,
) -> Lookup<Option<VolumeImage>> {
    match resolve_volume(backend, volume, image_name, secrets, attempted)? {
        Resolved::Own(id, session) => find_volume_by_id(&session, id, attempted),
        Resolved::CephCsi(_, Some(located)) => Ok(located.read()?),
        Resolved::CephCsi(_, None) => Ok(None),
    }
}

/// Like [`find_volume`], but also returns `None` for an image of ceph-csi that this driver has not adopted yet.
pub fn find_managed_volume(
    backend: &Backend,
    volume: &VolumeRef,
    secrets: &Secrets,
    attempted: &AttemptedMoves,
) -> Lookup<Option<VolumeImage>> {
    let Reference::CephCsi(handle) = volume else {
        return find_volume(backend, volume, None, secrets, attempted);
    };
    match try_locate_handle(backend, handle, JournalKind::Volume, None, secrets, attempted)? {
        HandleLocation::Found(located) => match located.read()? {
            Some(image) if image.record.is_some() => Ok(Some(image)),
            _ => Ok(None),
        },
        // The record of an adopted image would have proved that the image belongs to the handle.
        HandleLocation::Nowhere | HandleLocation::Unproven(_) => Ok(None),
    }
}
