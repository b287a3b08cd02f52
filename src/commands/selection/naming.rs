//! What an operator calls a volume: its ID, its claim, its PV, its image, or the name that it was asked for under.

use std::fmt;

use crate::commands::Scope;
use crate::commands::reports::catalogue::{Summary, volumes};
use crate::config::Secrets;
use crate::error::{Result, bail, ensure};
use crate::id::VolumeRef;
use crate::operations::catalog;
use crate::operations::catalog::Membership;
use crate::session::Backend;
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
        VolumeName::Id(id) => {
            let volume = catalog::find_by_id(backend, id, &Secrets::default())?;
            (Summary::describe(&volume), volume.image)
        }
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
