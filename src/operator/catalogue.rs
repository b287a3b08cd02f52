//! Everything that is in a pool, its trash included, and which of it is a volume.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::Scope;
use crate::ceph::{Pool, TrashEntry};
use crate::config::Secrets;
use crate::error::{Kind, Result, error};
use crate::id::ImageName;
use crate::legacy::{self, VolumeRef};
use crate::volume::{Backend, OWNER_KEYS, Session, State, Stored};

pub struct Item {
    pub name: ImageName,
    pub trash: Option<TrashEntry>,
    /// `None` if it has no header, and an error if its record cannot be read.
    pub stored: Result<Option<Stored>>,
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
    pub namespace: Option<String>,
    pub claim: Option<String>,
    pub persistent_volume: Option<String>,
    pub deleted: bool,
    pub retained_until: Option<String>,
}

pub fn items(scope: &Scope, pool: &Pool) -> Result<Vec<Item>> {
    let trash = pool.trash()?;
    let mut listed: Vec<_> =
        pool.images().map(|image| image.map(|(name, id)| (name, id, None))).collect::<Result<_, _>>()?;
    // One that is on its way to the trash is in both lists.
    listed.retain(|(_, id, _)| trash.iter().all(|entry| entry.id != *id));
    listed.extend(trash.into_iter().map(|entry| (entry.name.clone(), entry.id.clone(), Some(entry))));
    let read = |(name, id, trash)| match Stored::read(pool, &name, id) {
        Err(error) if error.kind != Kind::Precondition => Err(error),
        stored => Ok(Item { name, trash, stored }),
    };
    scope.track(pool, listed).map(read).collect()
}

struct Known {
    id: VolumeRef,
    request_name: String,
    own_instance: bool,
}

impl Known {
    /// The record's word counts, if there is one.
    fn by(id: &VolumeRef, stored: &Stored, backend: &Backend) -> Self {
        match &stored.record {
            Some(record) => Self {
                id: record.reference(),
                request_name: record.request_name.clone(),
                own_instance: record.instance == backend.instance.as_str(),
            },
            None => Self { id: id.clone(), request_name: stored.name.to_string(), own_instance: true },
        }
    }
}

impl Summary {
    /// `None` unless the image is a volume, or one that can be undeleted.
    pub fn of(backend: &Backend, session: &Session, stored: &Stored) -> Result<Option<Self>> {
        let known = match &stored.record {
            Some(record) if record.state != State::Live && record.retained_until.is_none() => return Ok(None),
            Some(record) if record.handle.is_none() && !stored.is_where_its_id_leads() => return Ok(None),
            Some(record) => Known::by(&record.reference(), stored, backend),
            None => match legacy::identify(session, stored, &backend.instance)? {
                Some(found) if !found.is_snapshot => Known {
                    id: VolumeRef::Legacy(found.handle),
                    request_name: found.request_name,
                    own_instance: found.is_own,
                },
                _ => return Ok(None),
            },
        };
        Self::describe(session, stored, known).map(Some)
    }

    fn describe(session: &Session, stored: &Stored, Known { id, request_name, own_instance }: Known) -> Result<Self> {
        let owner =
            stored.pool.header(&stored.image_id, &OWNER_KEYS)?.map(|header| header.metadata).unwrap_or_default();
        let [claim, namespace, persistent_volume] =
            OWNER_KEYS.map(|key| owner.get(key).map(|value| String::from_utf8_lossy(value).into_owned()));
        let until = stored.record.as_ref().and_then(|record| record.retained_until);
        Ok(Self {
            id,
            cluster_id: session.cluster.id().to_string(),
            pool: stored.pool.name().to_owned(),
            rados_namespace: stored.pool.namespace().to_string(),
            image: stored.name.to_string(),
            size_bytes: stored.capacity(),
            request_name,
            own_instance,
            namespace,
            claim,
            persistent_volume,
            deleted: stored.state().is_some_and(|state| state != State::Live),
            retained_until: until
                .map(|seconds| timestamp(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(1 << 37)))),
        })
    }
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

impl Item {
    /// What an admin has trashed is no volume any more, whatever its record says.
    pub fn volume(&self, backend: &Backend, session: &Session) -> Result<Option<(Summary, &Stored)>> {
        let Ok(Some(stored)) = &self.stored else { return Ok(None) };
        let summary = Summary::of(backend, session, stored)?.filter(|summary| summary.deleted || self.trash.is_none());
        Ok(summary.map(|summary| (summary, stored)))
    }
}

/// Retained ones too.
pub fn volumes(backend: &Backend, scope: &Scope) -> Result<Vec<(Summary, Stored)>> {
    let mut all = Vec::new();
    for (session, pool) in scope.all_pools(backend)? {
        for item in items(scope, &pool)? {
            item.stored.as_ref().err().into_iter().for_each(|error| tracing::warn!("left out: {error}"));
            all.extend(item.volume(backend, &session)?.map(|(summary, stored)| (summary, stored.clone())));
        }
    }
    Ok(all)
}

/// Live or retained. It adopts nothing.
pub fn find_volume(
    backend: &Backend,
    volume: &VolumeRef,
    progress: &indicatif::ProgressBar,
) -> Result<(Summary, Stored)> {
    let secrets = Secrets::default();
    let found = match volume {
        VolumeRef::Own(id) => backend.connect(&id.cluster, &secrets)?.holder(id)?,
        VolumeRef::Legacy(handle) => backend.legacy_image(handle, None, &secrets)?,
    };
    if let Some(stored) = found {
        let session = backend.connect(stored.pool.cluster().id(), &secrets)?;
        return Summary::describe(&session, &stored, Known::by(volume, &stored, backend))
            .map(|summary| (summary, stored));
    }
    let mut clusters = vec![backend.config.static_cluster(volume.cluster())?, volume.cluster().clone()];
    clusters.dedup();
    clusters.retain(|cluster| backend.config.cluster(cluster).is_ok());
    let scope = Scope { clusters, pools: Vec::new(), progress: progress.clone() };
    let found = volumes(backend, &scope)?.into_iter().find(|(summary, _)| summary.id == *volume);
    found.ok_or_else(|| error!(NotFound, "volume {volume} does not exist, and has not been retained"))
}
