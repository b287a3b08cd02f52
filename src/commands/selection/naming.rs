//! What an operator calls a volume: its ID, its claim, its PV, its image, or the name that it was asked for under.

use std::fmt;

use crate::ceph::Pool;
use crate::commands::reports::catalogue::{Summary, volume_with_id, volumes};
use crate::commands::{Membership, Scope};
use crate::config::Secrets;
use crate::error::{Result, bail, ensure};
use crate::id::{Handle, Target, VolumeRef};
use crate::resolve;
use crate::resolve::lookup;
use crate::session::{Backend, Session};
use crate::store::VolumeImage;

#[derive(Clone, Debug)]
pub enum VolumeName {
    Id(VolumeRef),
    Other(String),
}

/// Which is meant, where a claim has had a volume that is retained and has another now.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Prefer {
    Live,
    Deleted,
}

impl VolumeName {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        ensure!(!text.is_empty(), Invalid, "expected an ID, NAMESPACE/CLAIM, or the name of a PV or an image");
        Ok(VolumeRef::parse(text)?.map_or_else(|| Self::Other(text.to_owned()), Self::Id))
    }

    pub fn fits(&self, volume: &Summary) -> bool {
        match self {
            Self::Id(id) => volume.id == *id,
            Self::Other(name) => {
                let in_pool = format!("{}/{}", volume.pool, volume.image);
                [&volume.title(), &volume.request_name, &volume.image, &in_pool, &volume.spec()].contains(&name)
                    || volume.persistent_volume.as_ref() == Some(name)
            }
        }
    }
}

impl fmt::Display for VolumeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Other(name) => name.fmt(f),
        }
    }
}

/// Live or retained, and not another cluster's. It adopts nothing.
pub fn find_volume(
    backend: &Backend,
    (name, prefer): (&VolumeName, Prefer),
    membership: &Membership,
) -> Result<(Summary, VolumeImage)> {
    let (summary, image) = match name {
        VolumeName::Id(id) => volume_with_id(backend, id)?,
        VolumeName::Other(_) => {
            let scope = Scope { clusters: Vec::new(), pools: Vec::new(), membership: membership.clone() };
            choose(volumes(backend, &scope)?, name, prefer, membership)?
        }
    };
    membership.ensure_not_foreign(format_args!("volume {name}"), summary.cluster_name.as_deref())?;
    Ok((summary, image))
}

/// The only volume of `all` that has this name. It fails if several volumes fit equally well.
pub fn choose(
    mut all: Vec<(Summary, VolumeImage)>,
    name: &VolumeName,
    prefer: Prefer,
    membership: &Membership,
) -> Result<(Summary, VolumeImage)> {
    all.retain(|(volume, _)| name.fits(volume));
    // Entries of the config that lead to one cluster show ceph-csi's images under a handle each.
    all.sort_by_cached_key(|(_, image)| image.image_id.to_string());
    all.dedup_by(|(_, one), (_, other)| {
        one.image_id == other.image_id && one.pool.is_same_as(&other.pool).unwrap_or(false)
    });
    let is_member = |volume: &Summary| membership.or_unnamed().admits(volume.cluster_name.as_deref());
    let is_preferred = |volume: &Summary| volume.deleted == (prefer == Prefer::Deleted);
    for narrows in [&is_member as &dyn Fn(&Summary) -> bool, &|volume| volume.own_instance, &is_preferred] {
        if all.iter().any(|(volume, _)| narrows(volume)) {
            all.retain(|(volume, _)| narrows(volume));
        }
    }
    if all.len() > 1 {
        let ids: Vec<_> = all.iter().map(|(volume, _)| volume.id.to_string()).collect();
        if ids.iter().all(|id| *id == ids[0]) {
            let images: Vec<_> = all.iter().map(|(_, image)| format!("{image} (RBD ID {})", image.image_id)).collect();
            bail!(
                Precondition,
                "several images have the record of {name}: {}; give each copy another name, after `rbd trash restore` \
                 if it is in the trash",
                images.join(", ")
            );
        }
        bail!(Invalid, "{} volumes are called {name}; give one of their IDs: {}", ids.len(), ids.join(", "));
    }
    let Some(found) = all.pop() else {
        bail!(NotFound, "no volume has the ID, claim, PV or image {:?}; `rbd-csi volumes` lists them", name.to_string())
    };
    Ok(found)
}

/// For a command that changes a live volume, and so needs its record. With `dry_run`, an image of ceph-csi's stays without.
pub fn adopted(
    backend: &Backend,
    (volume, image): (&Summary, VolumeImage),
    dry_run: bool,
) -> Result<(Session, VolumeImage)> {
    ensure!(
        !volume.deleted,
        Precondition,
        "{} has been deleted; `rbd-csi undelete` brings back a retained volume",
        volume.title()
    );
    ensure_id_leads_to(backend, &image)?;
    if dry_run {
        return Ok((session_of(backend, &image)?, image));
    }
    let (session, found) =
        resolve::require_or_adopt(backend, &volume.id, Some(image.name.as_str()), &Secrets::default())?;
    ensure_same_image(&image, &found)?;
    Ok((session, found))
}

/// Fails unless the ID in the image's record leads to this very image. A backup has its volume's record, and a command
/// that is given the backup must change neither image. An image without a record passes, because only ceph-csi's
/// journal in the image's own pool makes it a volume.
pub fn ensure_id_leads_to(backend: &Backend, image: &VolumeImage) -> Result<()> {
    let Some(record) = &image.record else { return Ok(()) };
    let secrets = Secrets::default();
    let found = match &record.handle {
        Some(handle) => resolve::find_ceph_csi_image(backend, handle, Some(image.name.original().as_str()), &secrets)?,
        None => lookup::holder(&lookup::connect(backend, &record.id, &secrets)?, &record.id)?,
    };
    let Some(found) = found else {
        bail!(NotFound, "{image} has the record of {}, but that ID leads to no image", record.reference())
    };
    ensure_same_image(image, &found)
}

/// `found` is the image that the ID of `given` has led to.
pub fn ensure_same_image(given: &VolumeImage, found: &VolumeImage) -> Result<()> {
    if given.image_id == found.image_id && given.pool.is_same_as(&found.pool)? {
        return Ok(());
    }
    ensure!(given.reread()?.is_some(), Busy, "{given} has just been moved or deleted; run this again");
    bail!(Precondition, "{given} is a copy of {found}, and is not the volume; use `rbd` to move or remove the copy")
}

/// Whether this is the pool in which ceph-csi looks for the handle's image.
pub fn is_pool_of_handle(pool: &Pool, handle: &Handle) -> bool {
    *pool.cluster().id() == handle.cluster
        && match &handle.target {
            Target::Journaled(number, _) => pool.number() == *number,
            Target::InTree(name, _) => pool.name() == name.as_str(),
        }
}

pub fn session_of(backend: &Backend, image: &VolumeImage) -> Result<Session> {
    Ok(backend.connect(image.pool.cluster().id(), &Secrets::default())?.within(image.pool.namespace()))
}
