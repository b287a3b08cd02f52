//! `recover`: all that the pools know of one orchestrator's volumes and snapshots.

use std::collections::HashSet;

use super::Scope;
use super::catalogue::{Summary, items};
use crate::error::{Kind, Result};
use crate::host::filesystem::{Filesystem, Superblock};
use crate::legacy::{self, Reference};
use crate::snapshot::Phase;
use crate::volume::{Access, AccessMode, Backend, Session, State, Stored, Strings};

const SNAPSHOT_OWNER_PREFIX: &str = "csi.storage.k8s.io/volumesnapshot";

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

pub fn recover(backend: &Backend, scope: &Scope) -> Result<Recovered> {
    let (mut all, mut seen) = (Recovered::default(), HashSet::new());
    for (session, pool) in scope.all_pools(backend)? {
        let fsid = session.cluster.fsid()?;
        for item in scope.track(&pool, items(scope, &pool)?).filter(|item| item.trash.is_none()) {
            let read = || {
                let Some(stored) = item.stored.clone()? else { return Ok((None, Vec::new())) };
                let own =
                    item.volume(backend, &session)?.filter(|(summary, _)| summary.own_instance && !summary.deleted);
                Result::<_>::Ok((
                    own.map(|(summary, _)| volume(summary, &stored)).transpose()?,
                    snapshots(backend, &session, &stored)?,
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
                Err(error) if error.kind == Kind::Unavailable => return Err(error),
                Err(error) => {
                    tracing::warn!("left out: {error}");
                    all.unreadable += 1;
                }
            }
        }
    }
    Ok(all)
}

fn volume(summary: Summary, stored: &Stored) -> Result<RecoveredVolume> {
    let (image, mut start) = (stored.peek()?, vec![0; Superblock::PROBE_BYTES.min(stored.header.size as usize)]);
    image.read(0, &mut start)?;
    let filesystem = Superblock::parse(&start).map(|superblock| superblock.filesystem);
    let is_encrypted = stored.encryption().is_some() || legacy::is_encrypted(stored, None)?;
    let access = match stored.record.as_ref().and_then(|record| record.access.clone()) {
        Some(access) => access,
        None if is_encrypted => {
            tracing::warn!(
                "{stored} is encrypted, and is taken for a filesystem; mend its volumeMode if it is raw block"
            );
            Access { modes: vec![AccessMode::OneNode], block: false }
        }
        None => Access { modes: vec![AccessMode::OneNode], block: filesystem.is_none() && image.has_data(true)? },
    };
    let mut attributes = stored.record.as_ref().map(|record| record.parameters.clone()).unwrap_or_default();
    for (key, value) in [("clusterID", &summary.cluster_id), ("pool", &summary.pool), ("imageName", &summary.image)] {
        attributes.insert(key.to_owned(), value.clone());
    }
    let topology = stored.record.as_ref().map(|record| record.topology.clone()).unwrap_or_default();
    Ok(RecoveredVolume {
        summary,
        is_encrypted,
        filesystem: filesystem.filter(|_| !access.block),
        access,
        attributes,
        topology,
    })
}

fn snapshots(backend: &Backend, session: &Session, stored: &Stored) -> Result<Vec<RecoveredSnapshot>> {
    // ceph-csi's snapshot is an image, with its owner in the metadata.
    let image_owner = || {
        let values = stored.pool.metadata_under(&stored.image_id, SNAPSHOT_OWNER_PREFIX)?.into_iter();
        Result::<Strings>::Ok(values.map(|(key, value)| (key, String::from_utf8_lossy(&value).into_owned())).collect())
    };
    let Some(volume) = &stored.record else {
        let found =
            legacy::identify(session, stored, &backend.instance)?.filter(|found| found.is_snapshot && found.is_own);
        let describe = |found: legacy::Identity| {
            Ok(RecoveredSnapshot {
                id: found.handle.to_string(),
                request_name: found.request_name,
                owner: image_owner()?,
                block: None,
            })
        };
        return found.map(describe).into_iter().collect();
    };
    if volume.instance != backend.instance.as_str() || volume.state == State::Copying || !stored.is_where_its_id_leads()
    {
        return Ok(Vec::new());
    }
    let records = stored.snapshot_records("")?.into_iter().filter(|record| record.state == Phase::Live);
    let describe = |record: crate::snapshot::SnapshotRecord| {
        let own = record
            .owner
            .into_iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(SNAPSHOT_OWNER_PREFIX)?.to_owned(), value)));
        Ok(RecoveredSnapshot {
            owner: if record.handle.is_some() { image_owner()? } else { own.collect() },
            id: Reference::as_issued(record.id, record.handle.as_ref()).to_string(),
            request_name: record.request_name,
            block: volume.access.as_ref().map(|access| access.block),
        })
    };
    records.map(describe).collect()
}
