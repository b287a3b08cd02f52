//! `snapshots`: every snapshot of a volume, under the names that people know it by.

use serde::Serialize;

use super::catalogue::{Summary, timestamp};
use crate::ceph::{RbdSnapshot, SnapshotKind};
use crate::cephcsi::{SnapshotIdentity, identify_snapshot};
use crate::commands::Scope;
use crate::error::Result;
use crate::id::{Reference, SnapshotRef, Uuid, VolumeRef};
use crate::operations::catalog::{Found, read_pool};
use crate::params::Strings;
use crate::resolve::finishing;
use crate::session::{Backend, Session};
use crate::store::SnapshotPurpose;
use crate::store::snapshot::inventory;
use crate::store::{Phase, SnapshotRecord, VolumeImage, capacity_of, snapshot_records};

const OWNER_PREFIX: &str = "csi.storage.k8s.io/volumesnapshot";

#[derive(Clone, Copy, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Maker {
    Orchestrator,
    /// It keeps the state from before a revert.
    Revert,
    /// A person, a backup job or a repair.
    Other,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotSummary {
    pub id: Option<SnapshotRef>,
    pub made_by: Maker,
    pub namespace: Option<String>,
    /// Its VolumeSnapshot's, or else the one that it was asked for under.
    pub name: String,
    pub volume_snapshot_content: Option<String>,
    pub request_name: Option<String>,
    /// `POOL/[NAMESPACE/]IMAGE@SNAPSHOT`
    pub rbd_snapshot: String,
    pub volume_id: Option<VolumeRef>,
    /// The volume's claim, or else its name.
    pub volume: Option<String>,
    pub time: String,
    pub size_bytes: u64,
    /// What was written since the snapshot before it, as `rbd du` has it.
    pub used_bytes: Option<u64>,
    /// What its delete would free.
    pub exclusive_bytes: Option<u64>,
}

#[derive(Clone)]
pub struct ListedSnapshot {
    pub summary: SnapshotSummary,
    pub holder: VolumeImage,
    pub rbd: RbdSnapshot,
    pub record: Option<SnapshotRecord>,
    /// A snapshot of ceph-csi's is an image, and this ends the name of its volume's.
    source: Option<Uuid>,
}

impl SnapshotSummary {
    pub fn title(&self) -> String {
        self.namespace.as_ref().map_or_else(|| self.name.clone(), |namespace| format!("{namespace}/{}", self.name))
    }
}

impl ListedSnapshot {
    pub fn is_called(&self, name: &str) -> bool {
        let summary = &self.summary;
        let optional = [
            summary.id.as_ref().map(ToString::to_string),
            summary.volume_snapshot_content.clone(),
            summary.request_name.clone(),
        ];
        [&summary.title(), &summary.name, &self.rbd.name].iter().any(|own| *own == name)
            || optional.iter().flatten().any(|own| own == name)
    }

    pub fn is_of(&self, volume: &Summary) -> bool {
        match (&self.source, &volume.id) {
            (Some(source), Reference::CephCsi(handle)) => handle.uuid() == Some(source),
            _ => self.summary.volume_id.as_ref() == Some(&volume.id),
        }
    }
}

/// Oldest first. Only those that are wanted are measured, and only `with_space`.
pub fn list_snapshots(
    backend: &Backend,
    scope: &Scope,
    is_wanted: impl Fn(&ListedSnapshot) -> bool,
    with_space: bool,
) -> Result<Vec<ListedSnapshot>> {
    Ok(search_snapshots(backend, scope, is_wanted, with_space)?.entries)
}

/// Like [`list_snapshots`], for a caller that must know whether the list is complete.
pub fn search_snapshots(
    backend: &Backend,
    scope: &Scope,
    is_wanted: impl Fn(&ListedSnapshot) -> bool,
    with_space: bool,
) -> Result<Found<ListedSnapshot>> {
    let (mut all, mut volumes, mut unreadable) = (Vec::new(), Vec::new(), 0);
    for (session, pool) in scope.distinct_pools(backend)? {
        let mut images = Vec::new();
        for item in read_pool(&pool)?.into_iter().filter(|item| item.trash.is_none()) {
            match item.image {
                Ok(Some(image)) if !scope.membership.excludes(&image) => images.push(image),
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!("left out: {error}");
                    unreadable += 1;
                }
            }
        }
        let read = |image: VolumeImage| {
            Ok((Summary::of(backend, &session, &image)?, snapshots_on(backend, &session, &image)?))
        };
        for (volume, snapshots) in scope.in_parallel(&pool, images, read)? {
            volumes.extend(volume);
            all.extend(snapshots);
        }
    }
    for snapshot in all.iter_mut().filter(|snapshot| snapshot.source.is_some()) {
        if let Some(volume) = volumes.iter().find(|volume| snapshot.is_of(volume)) {
            (snapshot.summary.volume_id, snapshot.summary.volume) = (Some(volume.id.clone()), Some(volume.title()));
        }
    }
    all.retain(is_wanted);
    if with_space {
        let of_each_image: Vec<_> =
            all.chunk_by_mut(|one, other| one.holder.image_id == other.holder.image_id).collect();
        let spaces = scope.measure(&Vec::from_iter(of_each_image.iter().map(|snapshots| &snapshots[0].holder)))?;
        for (snapshots, space) in of_each_image.into_iter().zip(spaces) {
            for snapshot in snapshots {
                let own = space.snapshots.get(&snapshot.rbd.number).copied().unwrap_or_default();
                // The delete of one of ceph-csi's frees its whole image.
                let exclusive = if snapshot.source.is_some() { space.total } else { own.exclusive };
                (snapshot.summary.used_bytes, snapshot.summary.exclusive_bytes) = (Some(own.written), Some(exclusive));
            }
        }
    }
    all.sort_by_cached_key(|snapshot| {
        (snapshot.summary.volume.clone(), snapshot.summary.time.clone(), snapshot.rbd.number)
    });
    Ok(Found { entries: all, unreadable })
}

/// Nothing for an image that is not the driver's.
pub fn snapshots_on(backend: &Backend, session: &Session, image: &VolumeImage) -> Result<Vec<ListedSnapshot>> {
    if !image.pool.has_snapshots(&image.image_id)? || finishing::is_unlisted_copy(session, image)? {
        return Ok(Vec::new());
    }
    let records = snapshot_records(image, "")?;
    if let Some(SnapshotIdentity { handle, request_name, source }) =
        identify_snapshot(session, image, &records, &backend.instance)?
    {
        let owner = owner_on_image(image)?;
        let mut all = describe_all(image, &records)?;
        all.retain(|snapshot| snapshot.rbd.name == image.name.original().as_str());
        for snapshot in &mut all {
            name(&mut snapshot.summary, Reference::CephCsi(handle.clone()), &request_name, &owner);
            snapshot.source = source.clone().or_else(|| handle.uuid().cloned());
        }
        return Ok(all);
    }
    let volume = match &image.record {
        Some(record) if record.state().is_being_filled() || image.is_away() => None,
        Some(record) if record.handle.is_some() || image.is_where_its_id_leads() => {
            Some(Summary::by_record(backend, image)?)
        }
        _ => Summary::of(backend, session, image)?,
    };
    let Some(volume) = volume else { return Ok(Vec::new()) };
    let mut all = describe_all(image, &records)?;
    for ListedSnapshot { summary, record, .. } in &mut all {
        (summary.volume_id, summary.volume) = (Some(volume.id.clone()), Some(volume.title()));
        let Some(record) = record else { continue };
        name(summary, Reference::Own(record.id.clone()), &record.request_name, &owner_in(record));
        if record.purpose == SnapshotPurpose::UndoRevert {
            summary.made_by = Maker::Revert;
        }
    }
    Ok(all)
}

/// The names of the orchestrator's objects, by the end of their keys.
pub fn owner_on_image(image: &VolumeImage) -> Result<Strings> {
    let values = image.pool.metadata_under(&image.image_id, OWNER_PREFIX)?.into_iter();
    Ok(values.map(|(key, value)| (key, String::from_utf8_lossy(&value).into_owned())).collect())
}

/// Likewise.
pub fn owner_in(record: &SnapshotRecord) -> Strings {
    record
        .owner
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(OWNER_PREFIX)?.to_owned(), value.clone())))
        .collect()
}

fn name(summary: &mut SnapshotSummary, id: SnapshotRef, request_name: &str, owner: &Strings) {
    (summary.id, summary.made_by, summary.request_name) =
        (Some(id), Maker::Orchestrator, Some(request_name.to_owned()));
    summary.name = owner.get("/name").map_or(request_name, String::as_str).to_owned();
    (summary.namespace, summary.volume_snapshot_content) =
        (owner.get("/namespace").cloned(), owner.get("content/name").cloned());
}

/// As RBD knows them.
fn describe_all(image: &VolumeImage, records: &[SnapshotRecord]) -> Result<Vec<ListedSnapshot>> {
    let (opened, mut all) = (image.peek()?, Vec::new());
    for rbd in opened.snapshots()? {
        let record = records.iter().find(|record| record.describes(&rbd));
        let is_whole = record.map_or(rbd.kind == SnapshotKind::User && !inventory::is_temporary(&rbd), |record| {
            record.state == Phase::Live
        });
        if !is_whole {
            continue;
        }
        let time = record.map_or_else(|| Ok(opened.snapshot_time(&rbd)?), |record| record.time(&opened, &rbd))?;
        let summary = SnapshotSummary {
            id: None,
            made_by: Maker::Other,
            namespace: None,
            name: rbd.name.clone(),
            volume_snapshot_content: None,
            request_name: None,
            rbd_snapshot: format!("{}/{}@{}", image.pool, image.name, rbd.name),
            volume_id: None,
            volume: None,
            time: timestamp(time),
            size_bytes: capacity_of(rbd.size, image.encryption()),
            used_bytes: None,
            exclusive_bytes: None,
        };
        all.push(ListedSnapshot { summary, holder: image.clone(), rbd, record: record.cloned(), source: None });
    }
    Ok(all)
}
