//! `inspect`: what an ID says by itself, and what its image adds.

use indicatif::ProgressBar;
use serde::Serialize;

use super::catalogue::{Summary, find_volume};
use crate::ceph::{SnapshotKind, windows};
use crate::config::ConfigState;
use crate::error::{Error, Result, error};
use crate::id::{ClusterId, GroupId, GroupSnapshotId, SnapshotId, Token};
use crate::legacy::{Handle, Reference, VolumeRef};
use crate::volume::{Backend, Contents, Protector, Stored, ancestors};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Inspection {
    pub id: Decoded,
    /// A snapshot's ID shows its volume.
    pub volume: Option<Details>,
    /// Why the image could not be read.
    #[serde(skip)]
    pub failure: Option<Error>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Decoded {
    pub kind: &'static str,
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    pub pool_number: Option<u32>,
    /// The image or group; for a handle of ceph-csi's, the UUID that ends its name.
    pub name: String,
    pub generation: Option<String>,
    pub snapshot_key: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Details {
    #[serde(flatten)]
    pub summary: Summary,
    /// Its own objects, each counted whole.
    pub used_bytes: u64,
    pub features: String,
    pub contents: Option<Contents>,
    /// The KMS entry, if it is encrypted.
    pub kms: Option<String>,
    pub protector: Option<Protector>,
    pub repair_due: bool,
    pub published_to: Vec<String>,
    pub holders: Vec<Holder>,
    pub snapshots: Vec<SnapshotDetails>,
    /// Nearest first.
    pub parents: Vec<String>,
}

#[derive(Serialize)]
pub struct Holder {
    pub client: u64,
    pub address: String,
    pub node: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotDetails {
    /// `None` if the driver did not make it.
    pub id: Option<SnapshotId>,
    pub name: String,
    pub size_bytes: u64,
    pub time: String,
}

pub fn inspect(backend: &Backend, text: &str, progress: &ProgressBar) -> Result<Inspection> {
    let (id, volume) = decode(text)?;
    let volume = volume.filter(|_| backend.config.state() != ConfigState::Missing);
    let details =
        volume.map(|volume| find_volume(backend, &volume, progress).and_then(|found| details(found, progress)));
    Ok(match details.transpose() {
        Ok(volume) => Inspection { id, volume, failure: None },
        Err(error) => Inspection { id, volume: None, failure: Some(error) },
    })
}

fn decode(text: &str) -> Result<(Decoded, Option<VolumeRef>)> {
    let own = |kind, cluster: &ClusterId, token: &Token, name: String| Decoded {
        kind,
        cluster_id: cluster.to_string(),
        pool_number: Some(token.pool_number.0),
        name,
        generation: Some(token.generation.to_string()),
        snapshot_key: None,
    };
    let legacy = |handle: &Handle| {
        let (pool_number, name) = handle.parts();
        let kind = if pool_number.is_some() { "ceph-csi" } else { "in-tree" };
        Decoded { kind, cluster_id: handle.cluster.to_string(), pool_number, name, ..Decoded::default() }
    };
    if let Some(volume) = VolumeRef::parse(text)? {
        let decoded = match &volume {
            Reference::Own(id) => own("volume", &id.cluster, &id.token, id.image.to_string()),
            Reference::Legacy(handle) => legacy(handle),
        };
        return Ok((decoded, Some(volume)));
    }
    if let Some(SnapshotId { volume, key }) = SnapshotId::parse(text)? {
        let decoded = own("snapshot", &volume.cluster, &volume.token, volume.image.to_string());
        return Ok((Decoded { snapshot_key: Some(key.to_string()), ..decoded }, Some(Reference::Own(volume))));
    }
    if let Some(id) = GroupId::parse(text)? {
        return Ok((own("volume group", &id.cluster, &id.token, id.name.to_string()), None));
    }
    let id = GroupSnapshotId::parse(text)?
        .ok_or_else(|| error!(Invalid, "{text:?} is no ID; it may be cut short or mistyped"))?;
    let decoded = own("group snapshot", &id.cluster, &id.token, id.group.to_string());
    Ok((Decoded { snapshot_key: Some(id.key.to_string()), ..decoded }, None))
}

fn details((summary, stored): (Summary, Stored), progress: &ProgressBar) -> Result<Details> {
    let (image, records) = (stored.peek()?, stored.snapshot_records("")?);
    let mut snapshots = Vec::new();
    for snapshot in image.snapshots()?.into_iter().filter(|snapshot| snapshot.kind != SnapshotKind::Trashed) {
        let id = records.iter().find(|record| record.describes(&snapshot)).map(|record| record.id.clone());
        let time = super::catalogue::timestamp(image.snapshot_time(&snapshot)?);
        snapshots.push(SnapshotDetails { id, name: snapshot.name, size_bytes: snapshot.size, time });
    }
    progress.reset();
    progress.set_message("measuring");
    progress.set_length(windows(0..stored.header.size).count() as u64);
    let used = progress.wrap_iter(windows(0..stored.header.size)).map(|window| image.used_bytes(window, false));
    let holder = |user: crate::volume::User| Holder {
        client: user.watcher.client.0,
        address: user.watcher.address,
        node: user.node,
    };
    Ok(Details {
        used_bytes: used.sum::<Result<u64, _>>()?,
        features: stored.header.features.to_string(),
        contents: stored.contents(),
        kms: stored.encryption().map(|encryption| encryption.kms.clone().unwrap_or_default()),
        protector: stored.record.as_ref().and_then(|record| record.protector.clone()),
        repair_due: stored.requested_repair().is_some(),
        published_to: stored.attendance()?.published.into_keys().collect(),
        holders: stored.users(&image)?.into_iter().map(holder).collect(),
        snapshots,
        parents: ancestors(&image)?.iter().map(|parent| format!("{}/{}", parent.pool, parent.name)).collect(),
        summary,
    })
}
