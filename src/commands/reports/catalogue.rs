//! The description of a volume that the commands print, and the searches that return such descriptions.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::commands::Scope;
use crate::error::Result;
use crate::id::VolumeRef;
use crate::operations::catalog::{self, CatalogEntry, FoundVolume, SearchResult, cluster_name_of};
use crate::params::OWNER_KEYS;
use crate::session::{Backend, Session};
use crate::store::VolumeImage;

/// The fields that identify a volume in the output of every command.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSummary {
    pub id: VolumeRef,
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    pub pool: String,
    pub rados_namespace: String,
    pub image: String,
    pub size_bytes: u64,
    pub request_name: String,
    /// Whether the orchestrator with this `--instanceid` created the volume.
    pub own_instance: bool,
    /// The `--clustername` of the orchestrator that created the volume.
    pub cluster_name: Option<String>,
    pub namespace: Option<String>,
    pub claim: Option<String>,
    pub persistent_volume: Option<String>,
    pub deleted: bool,
    pub retained_until: Option<String>,
}

impl VolumeSummary {
    /// Describes the image's volume.
    /// Returns `None` unless the image is a live volume, or a deleted volume that can be undeleted.
    pub fn of(backend: &Backend, session: &Session, image: &VolumeImage) -> Result<Option<Self>> {
        Ok(FoundVolume::identify(backend, session, image)?.as_ref().map(Self::describe))
    }

    /// Works like [`Self::of`], but also returns `None` for an image that an admin has moved to the trash.
    pub fn of_entry(backend: &Backend, session: &Session, entry: &CatalogEntry) -> Result<Option<Self>> {
        Ok(entry.volume(backend, session)?.as_ref().map(Self::describe))
    }

    /// Returns the volume in the form that an operation takes. `image` is the image that this summary describes.
    pub fn with_image(&self, image: VolumeImage) -> FoundVolume {
        FoundVolume {
            id: self.id.clone(),
            request_name: self.request_name.clone(),
            own_instance: self.own_instance,
            image,
        }
    }

    /// Returns the name that people know the volume by: `NAMESPACE/CLAIM`, or else its name in CreateVolume.
    pub fn title(&self) -> String {
        match (&self.namespace, &self.claim) {
            (Some(namespace), Some(claim)) => format!("{namespace}/{claim}"),
            _ => self.request_name.clone(),
        }
    }

    /// Returns the RBD image spec, `POOL/[NAMESPACE/]IMAGE`.
    pub fn spec(&self) -> String {
        let parts = [&self.pool, &self.rados_namespace, &self.image].map(String::as_str);
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
    }

    /// Describes the volume of an image that has a record, whatever state the record is in.
    pub fn by_record(backend: &Backend, image: &VolumeImage) -> Result<Self> {
        Ok(Self::describe(&FoundVolume::by_record(backend, image)?))
    }

    pub fn describe(volume: &FoundVolume) -> Self {
        let image = &volume.image;
        let [claim, namespace, persistent_volume] = OWNER_KEYS.map(|key| image.label(key));
        let until = image.record.as_ref().and_then(|record| record.retained_until);
        Self {
            id: volume.id.clone(),
            cluster_id: image.pool.cluster().id().to_string(),
            pool: image.pool.name().to_owned(),
            rados_namespace: image.pool.namespace().to_string(),
            image: image.name.to_string(),
            size_bytes: image.capacity(),
            request_name: volume.request_name.clone(),
            own_instance: volume.own_instance,
            cluster_name: cluster_name_of(image),
            namespace,
            claim,
            persistent_volume,
            deleted: volume.is_deleted(),
            retained_until: until.map(timestamp_of_seconds),
        }
    }
}

fn timestamp_of_seconds(since_epoch: u64) -> String {
    // RFC 3339 cannot express a year after 9999, and this limit is in the year 6325.
    const LATEST: u64 = 1 << 37;
    timestamp(SystemTime::UNIX_EPOCH + Duration::from_secs(since_epoch.min(LATEST)))
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Returns the live and the retained volumes of every orchestrator.
pub fn volumes(backend: &Backend, scope: &Scope) -> Result<Vec<(VolumeSummary, VolumeImage)>> {
    Ok(search_volumes(backend, scope)?.entries)
}

/// Returns the same list as [`volumes`], and also the number of images that could not be read.
pub fn search_volumes(backend: &Backend, scope: &Scope) -> Result<SearchResult<(VolumeSummary, VolumeImage)>> {
    let found = catalog::search_volumes(backend, &scope.all_pools(backend)?)?;
    let entries = found.entries.into_iter().map(|volume| (VolumeSummary::describe(&volume), volume.image)).collect();
    Ok(SearchResult { entries, unreadable: found.unreadable })
}

/// Returns the live volumes of the orchestrator that the flags name.
pub fn own_volumes(backend: &Backend, scope: &Scope) -> Result<Vec<(VolumeSummary, VolumeImage)>> {
    let mut all = volumes(backend, scope)?;
    all.retain(|(volume, _)| volume.own_instance && !volume.deleted);
    scope.membership.ensure_unambiguous(all.iter().map(|(volume, _)| volume.cluster_name.as_deref()))?;
    all.retain(|(volume, _)| scope.membership.includes(volume.cluster_name.as_deref()));
    Ok(all)
}
