//! `inspect`: what an ID says by itself, and what its image adds.

use serde::Serialize;

use crate::ceph::{Image, SnapshotKind};
use crate::commands::reports::catalogue::Summary;
use crate::commands::selection::naming::{Prefer, VolumeName, find_volume};
use crate::config::ConfigState;
use crate::error::{Error, Result};
use crate::id::{ClusterId, GroupId, GroupSnapshotId, Handle, Reference, SnapshotId, Token, VolumeRef};
use crate::operations::catalog::Membership;
use crate::progress;
use crate::session::Backend;
use crate::store::nodes::attachments;
use crate::store::volume::repair;
use crate::store::{Contents, Home, ReplicationOwner, User, VolumeImage, ancestors, snapshot_records, users_of};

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
    pub protector: Option<ReplicationOwner>,
    pub repair_due: bool,
    /// The RBD group that it is in, which keeps it from being deleted or moved.
    pub rbd_group: Option<String>,
    /// Where an unfinished move has its copy.
    pub moving_to: Option<String>,
    /// The snapshot of an unfinished revert.
    pub reverting_to: Option<String>,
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

pub fn inspect(backend: &Backend, text: &str, membership: &Membership) -> Result<Inspection> {
    let find = |name: &VolumeName| find_volume(backend, (name, Prefer::Live), membership);
    let Some((id, volume)) = decode(text)? else {
        let found = find(&VolumeName::parse(text)?)?;
        let id = decode(&found.0.id.to_string())?.map(|(id, _)| id).unwrap_or_default();
        return Ok(Inspection { id, volume: Some(details(found)?), failure: None });
    };
    let volume = volume.filter(|_| backend.config.state() != ConfigState::Missing);
    let details = volume.map(|volume| find(&VolumeName::Id(volume)).and_then(details));
    Ok(match details.transpose() {
        Ok(volume) => Inspection { id, volume, failure: None },
        Err(error) => Inspection { id, volume: None, failure: Some(error) },
    })
}

/// `None` for a text that is no ID.
fn decode(text: &str) -> Result<Option<(Decoded, Option<VolumeRef>)>> {
    let own = |kind, cluster: &ClusterId, token: &Token, name: String| Decoded {
        kind,
        cluster_id: cluster.to_string(),
        pool_number: Some(token.pool_number.0),
        name,
        generation: Some(token.generation.to_string()),
        snapshot_key: None,
    };
    let of_ceph_csi = |handle: &Handle| {
        let (pool_number, name) = handle.parts();
        let kind = if pool_number.is_some() { "ceph-csi" } else { "in-tree" };
        Decoded { kind, cluster_id: handle.cluster.to_string(), pool_number, name, ..Decoded::default() }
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
        return Ok(Some((Decoded { snapshot_key: Some(key.to_string()), ..decoded }, Some(Reference::Own(volume)))));
    }
    if let Some(id) = GroupId::parse(text)? {
        return Ok(Some((own("volume group", &id.cluster, &id.token, id.name.to_string()), None)));
    }
    let Some(id) = GroupSnapshotId::parse(text)? else { return Ok(None) };
    let decoded = own("group snapshot", &id.cluster, &id.token, id.group.to_string());
    Ok(Some((Decoded { snapshot_key: Some(id.key.to_string()), ..decoded }, None)))
}

fn details((summary, image): (Summary, VolumeImage)) -> Result<Details> {
    let (opened, records) = (image.peek()?, snapshot_records(&image, "")?);
    let mut snapshots = Vec::new();
    for snapshot in opened.snapshots()?.into_iter().filter(|snapshot| snapshot.kind != SnapshotKind::Trashed) {
        let record = records.iter().find(|record| record.describes(&snapshot));
        let time =
            record.map_or_else(|| Ok(opened.snapshot_time(&snapshot)?), |record| record.time(&opened, &snapshot))?;
        let (id, time) = (record.map(|record| record.id.clone()), crate::commands::reports::catalogue::timestamp(time));
        snapshots.push(SnapshotDetails { id, name: snapshot.name, size_bytes: snapshot.size, time });
    }
    let holder = |user: User| Holder { client: user.watcher.client.0, address: user.watcher.address, node: user.node };
    Ok(Details {
        used_bytes: used_bytes(&image, &opened)?,
        features: image.header.features.to_string(),
        contents: image.contents(),
        kms: image.encryption().map(|encryption| encryption.kms.clone().unwrap_or_default()),
        protector: image.record.as_ref().and_then(|record| record.replication_owner.clone()),
        repair_due: repair::requested(&image).is_some(),
        rbd_group: opened.group()?,
        moving_to: Home::awaiting(&image).map(|home| home.to_string()),
        reverting_to: image.record.as_ref().and_then(|record| record.revert.as_ref()).map(|revert| revert.to.clone()),
        published_to: attachments::read(&image)?.published.into_keys().collect(),
        holders: users_of(&image, &opened)?.into_iter().map(holder).collect(),
        snapshots,
        parents: ancestors(&opened)?.iter().map(|parent| format!("{}/{}", parent.pool, parent.name)).collect(),
        summary,
    })
}

fn used_bytes(image: &VolumeImage, opened: &Image) -> Result<u64> {
    // librbd would read the object map anew for each window.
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
