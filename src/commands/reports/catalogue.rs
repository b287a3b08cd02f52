//! Everything that is in a pool, its trash included, and which of it is a volume.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::ceph::{Pool, TrashEntry};
use crate::cephcsi::identify;
use crate::commands::selection::membership::cluster_name_of;
use crate::commands::{Membership, Scope};
use crate::config::Secrets;
use crate::error::{Kind, Result, error};
use crate::id::{ImageName, VolumeRef};
use crate::params::OWNER_KEYS;
use crate::resolve;
use crate::resolve::lookup;
use crate::session::{Backend, Session};
use crate::store::VolumeImage;
use crate::store::migration::cutover;

pub struct Item {
    pub name: ImageName,
    pub trash: Option<TrashEntry>,
    /// `None` if it has no header, and an error if its record cannot be read.
    pub image: Result<Option<VolumeImage>>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub id: VolumeRef,
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    pub pool: String,
    pub rados_namespace: String,
    pub image: String,
    pub size_bytes: u64,
    pub request_name: String,
    /// Whether the orchestrator with this `--instanceid` made it.
    pub own_instance: bool,
    /// The `--clustername` of the orchestrator that made it.
    pub cluster_name: Option<String>,
    pub namespace: Option<String>,
    pub claim: Option<String>,
    pub persistent_volume: Option<String>,
    pub deleted: bool,
    pub retained_until: Option<String>,
}

pub fn items(scope: &Scope, pool: &Pool) -> Result<Vec<Item>> {
    let trash = pool.trash()?;
    let mut listed: Vec<_> =
        pool.images().map(|listed| listed.map(|(name, id)| (name, id, None))).collect::<Result<_, _>>()?;
    // One that is on its way to the trash is in both lists.
    listed.retain(|(_, id, _)| trash.iter().all(|entry| entry.id != *id));
    listed.extend(trash.into_iter().map(|entry| (entry.name.clone(), entry.id.clone(), Some(entry))));
    let read = |(name, id, trash)| match VolumeImage::read(pool, &name, id) {
        Err(error) if error.kind() != Kind::Precondition => Err(error),
        image => Ok(Item { name, trash, image }),
    };
    scope.in_parallel(pool, listed, read)
}

struct Known {
    id: VolumeRef,
    request_name: String,
    own_instance: bool,
}

impl Known {
    /// The record's word counts, if there is one.
    fn by(id: &VolumeRef, image: &VolumeImage, backend: &Backend) -> Self {
        match &image.record {
            Some(record) => Self {
                id: record.reference(),
                request_name: record.request_name.clone(),
                own_instance: record.instance == backend.instance.as_str(),
            },
            None => Self { id: id.clone(), request_name: image.name.to_string(), own_instance: true },
        }
    }
}

impl Summary {
    /// `None` unless the image is a volume, or one that can be undeleted.
    pub fn of(backend: &Backend, session: &Session, image: &VolumeImage) -> Result<Option<Self>> {
        let known = match &image.record {
            Some(_) if image.is_away() => return Ok(None),
            Some(record) if !record.state().is_live() && record.retained_until.is_none() => return Ok(None),
            Some(record) if record.handle.is_none() && !image.is_where_its_id_leads() => return Ok(None),
            Some(_) if lookup::is_unlisted_copy(session, image)? => return Ok(None),
            Some(record) => Known::by(&record.reference(), image, backend),
            None => match identify(session, image, &backend.instance)? {
                Some(found) if !found.is_snapshot => Known {
                    id: VolumeRef::CephCsi(found.handle),
                    request_name: found.request_name,
                    own_instance: found.is_own,
                },
                _ => return Ok(None),
            },
        };
        Ok(Some(Self::describe(image, known)))
    }

    /// What people know it as: its claim, or else its name.
    pub fn title(&self) -> String {
        match self.namespace.as_ref().zip(self.claim.as_ref()) {
            Some((namespace, claim)) => format!("{namespace}/{claim}"),
            None => self.request_name.clone(),
        }
    }

    /// `POOL/[NAMESPACE/]IMAGE`
    pub fn spec(&self) -> String {
        let parts = [&self.pool, &self.rados_namespace, &self.image].map(String::as_str);
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
    }

    /// For an image that has a record, in any state.
    pub fn by_record(backend: &Backend, image: &VolumeImage) -> Result<Self> {
        Ok(Self::describe(image, Known::by(&image.own_record()?.reference(), image, backend)))
    }

    fn describe(image: &VolumeImage, Known { id, request_name, own_instance }: Known) -> Self {
        let [claim, namespace, persistent_volume] = OWNER_KEYS.map(|key| image.label(key));
        let until = image.record.as_ref().and_then(|record| record.retained_until);
        Self {
            id,
            cluster_id: image.pool.cluster().id().to_string(),
            pool: image.pool.name().to_owned(),
            rados_namespace: image.pool.namespace().to_string(),
            image: image.name.to_string(),
            size_bytes: image.capacity(),
            request_name,
            own_instance,
            cluster_name: cluster_name_of(image),
            namespace,
            claim,
            persistent_volume,
            deleted: image.record.is_some() && !image.state().is_live(),
            retained_until: until
                .map(|seconds| timestamp(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(1 << 37)))),
        }
    }
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

impl Item {
    /// What an admin has trashed is no volume any more, whatever its record says.
    pub fn volume(&self, backend: &Backend, session: &Session) -> Result<Option<(Summary, &VolumeImage)>> {
        let Ok(Some(image)) = &self.image else { return Ok(None) };
        let summary = Summary::of(backend, session, image)?.filter(|summary| summary.deleted || self.trash.is_none());
        Ok(summary.map(|summary| (summary, image)))
    }
}

/// What a search of the pools has found.
pub struct Found<T> {
    pub entries: Vec<T>,
    /// How many images could not be read, and are left out. Unless this is 0, the entries may be incomplete.
    pub unreadable: usize,
}

/// Retained ones too, and those of every orchestrator.
pub fn volumes(backend: &Backend, scope: &Scope) -> Result<Vec<(Summary, VolumeImage)>> {
    Ok(search_volumes(backend, scope)?.entries)
}

/// Like [`volumes`], for a caller that must know whether the list is complete.
pub fn search_volumes(backend: &Backend, scope: &Scope) -> Result<Found<(Summary, VolumeImage)>> {
    let (mut all, mut unreadable) = (Vec::new(), 0);
    let mut landed = Vec::new();
    for (session, pool) in scope.all_pools(backend)? {
        for item in items(scope, &pool)? {
            // Until a move that was killed at its end is finished, neither of its images is listed.
            if let Some(image) =
                item.image.as_ref().ok().and_then(Option::as_ref).filter(|image| cutover::is_underway(image))
            {
                match cutover::finish(&session, image) {
                    Ok((session, image)) => {
                        landed.extend(Summary::of(backend, &session, &image)?.map(|summary| (summary, image)))
                    }
                    Err(error)
                        if error.kind() == Kind::Unavailable
                            && image.own_record()?.instance == backend.instance.as_str() =>
                    {
                        return Err(error.about(format_args!("cannot finish the move of {image}")));
                    }
                    Err(error) => {
                        tracing::warn!("left out: {error}");
                        unreadable += 1;
                    }
                }
            }
            if let Err(error) = &item.image {
                tracing::warn!("left out: {error}");
                unreadable += 1;
            }
            all.extend(item.volume(backend, &session)?.map(|(summary, image)| (summary, image.clone())));
        }
    }
    for (summary, image) in landed {
        if all.iter().all(|(_, listed)| listed.image_id != image.image_id) {
            all.push((summary, image));
        }
    }
    Ok(Found { entries: all, unreadable })
}

/// The live volumes of the orchestrator that the flags name.
pub fn own_volumes(backend: &Backend, scope: &Scope) -> Result<Vec<(Summary, VolumeImage)>> {
    let mut all = volumes(backend, scope)?;
    all.retain(|(volume, _)| volume.own_instance && !volume.deleted);
    scope.membership.ensure_clear(all.iter().map(|(volume, _)| volume.cluster_name.as_deref()))?;
    all.retain(|(volume, _)| scope.membership.admits(volume.cluster_name.as_deref()));
    Ok(all)
}

/// Live, retained or kept for its snapshots, and any cluster's. It adopts nothing.
pub fn volume_with_id(backend: &Backend, volume: &VolumeRef) -> Result<(Summary, VolumeImage)> {
    let secrets = Secrets::default();
    let found = match volume {
        VolumeRef::Own(id) => lookup::holder(&lookup::connect(backend, id, &secrets)?, id)?,
        VolumeRef::CephCsi(handle) => resolve::find_ceph_csi_image(backend, handle, None, &secrets)?,
    };
    if let Some(image) = found {
        return Ok((Summary::describe(&image, Known::by(volume, &image, backend)), image));
    }
    let mut clusters = backend.config.mapped_clusters(volume.cluster())?;
    clusters.extend(backend.config.cluster(volume.cluster()).map(|entry| entry.id.clone()));
    clusters.dedup();
    let scope = Scope { clusters, pools: Vec::new(), membership: Membership::default() };
    let found = volumes(backend, &scope)?.into_iter().find(|(summary, _)| summary.id == *volume);
    found.ok_or_else(|| error!(NotFound, "volume {volume} does not exist, and has not been retained"))
}
