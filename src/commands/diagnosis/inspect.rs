//! `inspect`: decodes an ID, and reads the details of the volume from its image.

use serde::Serialize;

use crate::ceph::{Image, SnapshotKind};
use crate::commands::reports::catalogue::{VolumeSummary, timestamp};
use crate::commands::reports::snapshots::time_of;
use crate::commands::selection::naming::{Prefer, VolumeName, find_volume};
use crate::config::ConfigState;
use crate::error::{Error, Result};
use crate::id::{CephCsiHandle, ClusterId, GroupId, GroupSnapshotId, Reference, SnapshotId, Token, VolumeRef};
use crate::operations::catalog::Membership;
use crate::progress;
use crate::session::Backend;
use crate::store::nodes::attachments;
use crate::store::volume::repair;
use crate::store::{
    Contents, ImageUser, PoolLocation, ReplicationOwner, VolumeImage, ancestors, snapshot_records, users_of,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Inspection {
    pub id: DecodedId,
    /// The volume that the ID names. For a snapshot ID, this is the snapshot's volume.
    pub volume: Option<VolumeDetails>,
    /// Why the image could not be read.
    #[serde(skip)]
    pub failure: Option<Error>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DecodedId {
    pub kind: &'static str,
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    pub pool_number: Option<u32>,
    /// The name of the image or group. For a ceph-csi handle, this is the UUID at the end of the image's name.
    pub name: String,
    pub generation: Option<String>,
    pub snapshot_key: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeDetails {
    #[serde(flatten)]
    pub summary: VolumeSummary,
    /// The size of the image's own RADOS objects, without its parent's. Each object counts with its full size.
    pub used_bytes: u64,
    pub features: String,
    pub contents: Option<Contents>,
    /// The KMS entry, if the volume is encrypted.
    pub kms: Option<String>,
    pub protector: Option<ReplicationOwner>,
    pub repair_due: bool,
    /// The RBD group of the image. A group keeps the image from being deleted or moved.
    pub rbd_group: Option<String>,
    /// The destination of an unfinished move.
    pub moving_to: Option<String>,
    /// The snapshot of an unfinished revert.
    pub reverting_to: Option<String>,
    pub published_to: Vec<String>,
    pub holders: Vec<WatchingClient>,
    pub snapshots: Vec<SnapshotDetails>,
    /// The ancestors of the image, starting with its direct parent.
    pub parents: Vec<String>,
}

#[derive(Serialize)]
pub struct WatchingClient {
    pub client: u64,
    pub address: String,
    pub node: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotDetails {
    /// `None` if the driver did not create the snapshot.
    pub id: Option<SnapshotId>,
    pub name: String,
    pub size_bytes: u64,
    pub time: String,
}

pub fn inspect(backend: &Backend, text: &str, membership: &Membership) -> Result<Inspection> {
    let Some((id, volume)) = decode(text)? else {
        // The text is a name, such as a claim.
        let (summary, image) = find_volume(backend, &VolumeName::parse(text)?, Prefer::Live, membership)?;
        let id = match decode(&summary.id.to_string())? {
            Some((id, _)) => id,
            None => DecodedId::default(),
        };
        return Ok(Inspection { id, volume: Some(details(summary, image)?), failure: None });
    };

    let mut inspection = Inspection { id, volume: None, failure: None };
    if let Some(volume) = volume
        && backend.config.state() != ConfigState::Missing
    {
        match details_by_id(backend, volume, membership) {
            Ok(details) => inspection.volume = Some(details),
            Err(error) => inspection.failure = Some(error),
        }
    }
    Ok(inspection)
}

fn details_by_id(backend: &Backend, id: VolumeRef, membership: &Membership) -> Result<VolumeDetails> {
    let (summary, image) = find_volume(backend, &VolumeName::Id(id), Prefer::Live, membership)?;
    details(summary, image)
}

/// Returns the parts of an ID, and the volume that the ID leads to, if any. Returns `None` if the text is not an ID.
fn decode(text: &str) -> Result<Option<(DecodedId, Option<VolumeRef>)>> {
    let own = |kind, cluster: &ClusterId, token: &Token, name: String| DecodedId {
        kind,
        cluster_id: cluster.to_string(),
        pool_number: Some(token.pool_number.0),
        name,
        generation: Some(token.generation.to_string()),
        snapshot_key: None,
    };
    let of_ceph_csi = |handle: &CephCsiHandle| {
        let (pool_number, name) = handle.parts();
        let kind = if pool_number.is_some() { "ceph-csi" } else { "in-tree" };
        DecodedId { kind, cluster_id: handle.cluster.to_string(), pool_number, name, ..DecodedId::default() }
    };
    if let Some(volume) = VolumeRef::parse(text)? {
        let decoded = match &volume {
            Reference::Own(id) => own("volume", &id.cluster, &id.token, id.image.to_string()),
            Reference::CephCsi(handle) => of_ceph_csi(handle),
        };
        return Ok(Some((decoded, Some(volume))));
    }
    if let Some(SnapshotId { volume, key }) = SnapshotId::parse(text)? {
        let decoded = own("snapshot", &volume.cluster, &volume.token, volume.image.to_string());
        return Ok(Some((DecodedId { snapshot_key: Some(key.to_string()), ..decoded }, Some(Reference::Own(volume)))));
    }
    if let Some(id) = GroupId::parse(text)? {
        return Ok(Some((own("volume group", &id.cluster, &id.token, id.name.to_string()), None)));
    }
    let Some(id) = GroupSnapshotId::parse(text)? else { return Ok(None) };
    let decoded = own("group snapshot", &id.cluster, &id.token, id.group.to_string());
    Ok(Some((DecodedId { snapshot_key: Some(id.key.to_string()), ..decoded }, None)))
}

fn details(summary: VolumeSummary, image: VolumeImage) -> Result<VolumeDetails> {
    let opened = image.open_without_watch()?;
    let records = snapshot_records(&image, "")?;
    let mut snapshots = Vec::new();
    for snapshot in opened.snapshots()?.into_iter().filter(|snapshot| snapshot.kind != SnapshotKind::Trashed) {
        let record = records.iter().find(|record| record.describes(&snapshot));
        let time = timestamp(time_of(&opened, &snapshot, record)?);
        let id = record.map(|record| record.id.clone());
        snapshots.push(SnapshotDetails { id, name: snapshot.name, size_bytes: snapshot.size, time });
    }
    let holder = |user: ImageUser| WatchingClient {
        client: user.watcher.client.0,
        address: user.watcher.address,
        node: user.node,
    };
    Ok(VolumeDetails {
        used_bytes: used_bytes(&image, &opened)?,
        features: image.header.features.to_string(),
        contents: image.contents(),
        kms: image.encryption().map(|encryption| encryption.kms.clone().unwrap_or_default()),
        protector: image.record.as_ref().and_then(|record| record.replication_owner.clone()),
        repair_due: repair::requested(&image).is_some(),
        rbd_group: opened.group()?,
        moving_to: PoolLocation::of_pending_move(&image).map(|location| location.to_string()),
        reverting_to: image.record.as_ref().and_then(|record| record.revert.as_ref()).map(|revert| revert.to.clone()),
        published_to: attachments::read(&image)?.published.into_keys().collect(),
        holders: users_of(&image, &opened)?.into_iter().map(holder).collect(),
        snapshots,
        parents: ancestors(&opened)?.iter().map(|parent| format!("{}/{}", parent.pool, parent.name)).collect(),
        summary,
    })
}

fn used_bytes(image: &VolumeImage, opened: &Image) -> Result<u64> {
    // Prefer one read of the object map. The loop below would make librbd read the map again for each window.
    let known = if image.header.has_fast_diff { Some(opened.own_objects()?) } else { opened.known_objects()? };
    if let Some(objects) = known {
        return Ok(objects.iter().map(|extent| extent.end - extent.start).sum());
    }
    let windows = Vec::from_iter(opened.data_windows(0, false)?);
    progress::begin_stage("measuring", windows.len() as u64);
    let mut used = 0;
    for window in windows {
        used += opened.used_bytes(window, false)?;
        progress::advance(1);
    }
    Ok(used)
}
