//! From what an orchestrator calls a volume to its image, or to our ID of it.

use super::adopt::{adopt_volume, usable_id};
use super::locate::{Undecided, locate_and_read, try_locate};
use super::lookup;
use crate::cephcsi::journal::Kind;
use crate::config::Secrets;
use crate::error::{self, Result, error};
use crate::id::{Handle, Reference, VolumeId, VolumeRef};
use crate::session::{Backend, Session};
use crate::store::VolumeImage;

/// Adopts nothing, and so passes over what has no record.
pub fn find(backend: &Backend, reference: &VolumeRef, secrets: &Secrets) -> Result<Option<VolumeImage>> {
    match reference {
        Reference::Own(id) => lookup::volume(&lookup::connect(backend, id, secrets)?, id),
        Reference::CephCsi(handle) => match try_locate(backend, handle, Kind::Volume, None, secrets) {
            Ok(Some(located)) => Ok(located.read()?.filter(|image| image.record.is_some())),
            Ok(None) | Err(Undecided::Unproven(_)) => Ok(None),
            Err(Undecided::Failed(error)) => Err(error),
        },
    }
}

/// The image or its tombstone. It adopts nothing.
pub fn find_ceph_csi_image(
    backend: &Backend,
    handle: &Handle,
    named: Option<&str>,
    secrets: &Secrets,
) -> Result<Option<VolumeImage>> {
    Ok(locate_and_read(backend, handle, Kind::Volume, named, secrets)?.map(|(_, image)| image))
}

/// As [`find_or_adopt`], for a call that cannot do without the volume.
pub fn require_or_adopt(
    backend: &Backend,
    reference: &VolumeRef,
    named: Option<&str>,
    secrets: &Secrets,
) -> Result<(Session, VolumeImage)> {
    find_or_adopt(backend, reference, named, secrets)?
        .ok_or_else(|| error!(NotFound, "volume {reference} does not exist"))
}

/// A live volume, or `None` if it is certainly gone. An image of ceph-csi's gets its record here.
///
/// `named` is the image that the volume's attributes name, which is proof where the journal is lost.
pub fn find_or_adopt(
    backend: &Backend,
    reference: &VolumeRef,
    named: Option<&str>,
    secrets: &Secrets,
) -> Result<Option<(Session, VolumeImage)>> {
    let handle = match reference {
        Reference::Own(id) => {
            let session = lookup::connect(backend, id, secrets)?;
            let Some(image) = lookup::volume(&session, id)? else { return Ok(None) };
            image.ensure_not_deleted()?;
            return Ok(Some((session.within(image.pool.namespace()), image)));
        }
        Reference::CephCsi(handle) => handle,
    };
    let found = locate_and_read(backend, handle, Kind::Volume, named, secrets)?;
    let Some((located, image)) = found.filter(|(_, image)| !image.state().is_retired()) else {
        return Ok(None);
    };
    let image = match adopt_volume(backend, &located, image.clone(), handle) {
        // A user who may only read can still map it, as a static volume.
        Err(refusal) if refusal.kind() == error::Kind::Denied && image.record.is_none() => image,
        adopted => adopted?,
    };
    image.ensure_not_deleted()?;
    Ok(Some((located.session, image)))
}

/// `None` if a volume of ceph-csi's is certainly gone. Ours is not looked for.
pub fn volume_id_or_adopt(backend: &Backend, reference: &VolumeRef, secrets: &Secrets) -> Result<Option<VolumeId>> {
    let handle = match reference {
        Reference::Own(id) => return Ok(Some(id.clone())),
        Reference::CephCsi(handle) => handle,
    };
    let Some((located, image)) = locate_and_read(backend, handle, Kind::Volume, None, secrets)? else {
        return Ok(None);
    };
    usable_id(backend, &located, &adopt_volume(backend, &located, image, handle)?, secrets).map(Some)
}

pub fn require_volume_id_or_adopt(backend: &Backend, reference: &VolumeRef, secrets: &Secrets) -> Result<VolumeId> {
    volume_id_or_adopt(backend, reference, secrets)?
        .ok_or_else(|| error!(NotFound, "volume {reference} does not exist"))
}
