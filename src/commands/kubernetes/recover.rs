//! `recover`: all that the pools know of one orchestrator's volumes and snapshots.

use std::collections::HashSet;

use crate::cephcsi::{Identity, identify, is_encrypted};
use crate::commands::Scope;
use crate::commands::reports::catalogue::Summary;
use crate::commands::reports::snapshots::{owner_in, owner_on_image};
use crate::commands::selection::naming::{Prefer, VolumeName, find_volume};
use crate::error::{Kind, Result, bail, ensure};
use crate::host::filesystem::{Filesystem, Superblock};
use crate::id::{Reference, SnapshotId};
use crate::operations::catalog::{cluster_name_of, read_pool};
use crate::params::{Access, AccessMode, Strings};
use crate::resolve::finishing;
use crate::session::{Backend, Session};
use crate::store::{Phase, SnapshotRecord, VolumeImage, snapshot_records};

pub struct RecoveredVolume {
    pub summary: Summary,
    pub access: Access,
    /// `None` if it has none yet.
    pub filesystem: Option<Filesystem>,
    pub is_encrypted: bool,
    pub attributes: Strings,
    pub topology: Strings,
}

pub struct RecoveredSnapshot {
    pub id: String,
    pub request_name: String,
    cluster_name: Option<String>,
    /// The names of the orchestrator's objects, by the end of their keys.
    pub owner: Strings,
    /// If it is known.
    pub block: Option<bool>,
}

#[derive(Default)]
pub struct Recovered {
    pub volumes: Vec<RecoveredVolume>,
    pub snapshots: Vec<RecoveredSnapshot>,
    pub unreadable: usize,
}

/// Only those that are `wanted`, if there are any.
pub fn recover(backend: &Backend, scope: &Scope, wanted: &[String]) -> Result<Recovered> {
    let (mut found, instance) = (read_pools(backend, scope)?, &backend.instance);
    let id_of = |text: &String| match VolumeName::parse(text)? {
        name @ VolumeName::Other(_) if SnapshotId::parse(text)?.is_none() => {
            Ok(find_volume(backend, (&name, Prefer::Live), &scope.membership)?.0.id.to_string())
        }
        _ => Ok(text.clone()),
    };
    let ids = &wanted.iter().map(id_of).collect::<Result<Vec<_>>>()?;
    let mut membership = scope.membership.clone();
    if !ids.is_empty() {
        membership = membership.or_unnamed();
        found.retain(|id, _| ids.iter().any(|wanted| wanted == id));
    }
    for id in ids {
        let Some((_, name)) = found.objects().find(|(other, _)| other == id) else {
            bail!(NotFound, "instance \"{instance}\" has no volume or snapshot {id}")
        };
        membership.ensure_not_foreign(id, name)?;
    }
    membership.ensure_clear(found.objects().map(|(_, name)| name))?;
    found.retain(|_, name| membership.admits(name));
    ensure!(
        found.objects().next().is_some() || found.unreadable > 0,
        NotFound,
        "instance \"{instance}\" has no volumes there; check --instanceid and --clustername"
    );
    Ok(found)
}

impl Recovered {
    pub fn only(mut self, is_wanted: impl Fn(&str) -> bool) -> Self {
        self.retain(|id, _| is_wanted(id));
        self
    }

    /// Has the one volume that there is printed for this claim, in the place of its own.
    pub fn give_to(&mut self, (namespace, claim): &(String, String)) -> Result<()> {
        let [volume] = &mut self.volumes[..] else { bail!(Invalid, "--claim needs --id with one volume") };
        (volume.summary.namespace, volume.summary.claim) = (Some(namespace.clone()), Some(claim.clone()));
        Ok(())
    }

    /// The ID and the cluster's name of each.
    fn objects(&self) -> impl Iterator<Item = (String, Option<&str>)> {
        let volumes =
            self.volumes.iter().map(|volume| (volume.summary.id.to_string(), volume.summary.cluster_name.as_deref()));
        volumes.chain(self.snapshots.iter().map(|snapshot| (snapshot.id.clone(), snapshot.cluster_name.as_deref())))
    }

    fn retain(&mut self, keep: impl Fn(&str, Option<&str>) -> bool) {
        self.volumes.retain(|volume| keep(&volume.summary.id.to_string(), volume.summary.cluster_name.as_deref()));
        self.snapshots.retain(|snapshot| keep(&snapshot.id, snapshot.cluster_name.as_deref()));
    }
}

fn read_pools(backend: &Backend, scope: &Scope) -> Result<Recovered> {
    let (mut all, mut seen) = (Recovered::default(), HashSet::new());
    for (session, pool) in scope.all_pools(backend)? {
        let fsid = session.cluster.fsid()?;
        for item in scope.track(&pool, read_pool(&pool)?).filter(|item| item.trash.is_none()) {
            let read = || {
                let Some(image) = item.image.clone()? else { return Ok((None, Vec::new())) };
                let own = item.volume(backend, &session)?.filter(|volume| volume.own_instance && !volume.is_deleted());
                Result::<_>::Ok((
                    own.map(|own| volume(Summary::describe(&own), &image)).transpose()?,
                    snapshots(backend, &session, &image)?,
                ))
            };
            match read() {
                Ok((None, snapshots)) if snapshots.is_empty() => {}
                // Config entries that lead to one cluster show the same images.
                Ok(_) if !seen.insert((fsid.clone(), pool.to_string(), item.name.clone())) => {}
                Ok((volume, snapshots)) => {
                    all.volumes.extend(volume);
                    all.snapshots.extend(snapshots);
                }
                Err(error) if error.kind() == Kind::Unavailable => return Err(error),
                Err(error) => {
                    tracing::warn!("left out: {error}");
                    all.unreadable += 1;
                }
            }
        }
    }
    Ok(all)
}

fn volume(summary: Summary, image: &VolumeImage) -> Result<RecoveredVolume> {
    let (opened, mut start) = (image.peek()?, vec![0; Superblock::PROBE_BYTES.min(image.header.size as usize)]);
    opened.read(0, &mut start)?;
    let filesystem = Superblock::parse(&start).map(|superblock| superblock.filesystem);
    let is_encrypted = image.encryption().is_some() || is_encrypted(image, None)?;
    let access = match image.record.as_ref().and_then(|record| record.access.clone()) {
        Some(access) => access,
        None if is_encrypted => {
            tracing::warn!(
                "{image} is encrypted, and is taken for a filesystem; mend its volumeMode if it is raw block"
            );
            Access::new(vec![AccessMode::OneNode], false)
        }
        None => Access::new(vec![AccessMode::OneNode], filesystem.is_none() && opened.has_data(true)?),
    };
    let mut attributes = image.record.as_ref().map(|record| record.parameters.clone()).unwrap_or_default();
    for (key, value) in [("clusterID", &summary.cluster_id), ("pool", &summary.pool), ("imageName", &summary.image)] {
        attributes.insert(key.to_owned(), value.clone());
    }
    let topology = image.record.as_ref().map(|record| record.topology.clone()).unwrap_or_default();
    Ok(RecoveredVolume {
        summary,
        is_encrypted,
        filesystem: filesystem.filter(|_| !access.block),
        access,
        attributes,
        topology,
    })
}

fn snapshots(backend: &Backend, session: &Session, image: &VolumeImage) -> Result<Vec<RecoveredSnapshot>> {
    let Some(volume) = &image.record else {
        let found = identify(session, image, &backend.instance)?.filter(|found| found.is_snapshot && found.is_own);
        let describe = |found: Identity| {
            Ok(RecoveredSnapshot {
                id: found.handle.to_string(),
                request_name: found.request_name,
                cluster_name: cluster_name_of(image),
                owner: owner_on_image(image)?,
                block: None,
            })
        };
        return found.map(describe).into_iter().collect();
    };
    if volume.instance != backend.instance.as_str()
        || volume.state().is_being_filled()
        || !image.is_where_its_id_leads()
    {
        return Ok(Vec::new());
    }
    if finishing::is_unlisted_copy(session, image)? {
        return Ok(Vec::new());
    }
    let records = snapshot_records(image, "")?
        .into_iter()
        .filter(|record| record.state == Phase::Live && record.purpose.is_known_to_orchestrator());
    let describe = |record: SnapshotRecord| {
        Ok(RecoveredSnapshot {
            owner: if record.handle.is_some() { owner_on_image(image)? } else { owner_in(&record) },
            id: Reference::as_issued(record.id, record.handle.as_ref()).to_string(),
            request_name: record.request_name,
            cluster_name: cluster_name_of(image),
            block: volume.access.as_ref().map(|access| access.block),
        })
    };
    records.map(describe).collect()
}
