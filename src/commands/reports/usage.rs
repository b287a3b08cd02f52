//! `usage`: every byte that the driver holds, by what it is kept for.

use std::collections::BTreeMap;

use serde::Serialize;

use super::catalogue::Summary;
use super::snapshots::owner_on_image;
use crate::ceph::Pool;
use crate::cephcsi::{identify_snapshot, is_journaled};
use crate::commands::Scope;
use crate::error::Result;
use crate::id::{TEMP_SUFFIX, is_image_name};
use crate::operations::catalog::{CatalogEntry, read_pool};
use crate::params::OWNER_KEYS;
use crate::session::{Backend, Session};
use crate::store::{Space, VolumeImage, snapshot_records};

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sums {
    /// The live ones, and the sum of their sizes.
    pub volumes: u64,
    pub size_bytes: u64,
    pub volume_bytes: u64,
    /// What only the snapshots of live volumes hold, and ceph-csi's snapshots.
    pub snapshot_bytes: u64,
    /// Deleted volumes that are kept for their snapshots.
    pub tombstone_bytes: u64,
    pub retained_bytes: u64,
    /// Images that are kept only for their clones.
    pub parent_bytes: u64,
    /// Images that are being made, moved or purged.
    pub pending_bytes: u64,
    pub total_bytes: u64,
    /// The part of the total that is in the trash, where `rbd du` does not look.
    pub trash_bytes: u64,
}

#[derive(Serialize)]
pub struct NamespaceUsage {
    /// `None` for what names no claim.
    pub namespace: Option<String>,
    #[serde(flatten)]
    pub sums: Sums,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolUsage {
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    /// `POOL[/NAMESPACE]`
    pub pool: String,
    pub data_pool: Option<String>,
    #[serde(flatten)]
    pub sums: Sums,
}

#[derive(Serialize)]
pub struct Usage {
    pub namespaces: Vec<NamespaceUsage>,
    pub pools: Vec<PoolUsage>,
    pub total: Sums,
    /// Images whose records cannot be read, and that are left out.
    pub unreadable: usize,
}

#[derive(Clone, Copy)]
enum Purpose {
    Volume,
    Snapshot,
    Tombstone,
    Retained,
    Parent,
    Pending,
}

struct Held {
    image: VolumeImage,
    purpose: Purpose,
    namespace: Option<String>,
    is_trashed: bool,
}

pub fn usage(backend: &Backend, scope: &Scope) -> Result<Usage> {
    let (mut all, mut unreadable) = (Vec::new(), 0);
    for (session, pool) in scope.distinct_pools(backend)? {
        let items = read_pool(&pool)?;
        unreadable += items
            .iter()
            .filter_map(|item| item.image.as_ref().err())
            .inspect(|error| tracing::warn!("left out: {error}"))
            .count();
        all.extend(scope.in_parallel(&pool, items, |item| classify(backend, &session, item))?.into_iter().flatten());
    }
    all.retain(|held| !scope.membership.excludes(&held.image));

    let (mut namespaces, mut pools, mut total) =
        (BTreeMap::<_, Sums>::new(), BTreeMap::<_, Sums>::new(), Sums::default());
    for (held, space) in all.iter().zip(scope.measure(&Vec::from_iter(all.iter().map(|held| &held.image)))?) {
        let VolumeImage { pool, header, .. } = &held.image;
        let data_pool = header.data_pool.and_then(|_| pool.data_pool_of(header).ok());
        let place =
            (pool.cluster().id().to_string(), pool.to_string(), data_pool.as_ref().map(Pool::name).map(str::to_owned));
        for sums in [namespaces.entry(held.namespace.clone()).or_default(), pools.entry(place).or_default(), &mut total]
        {
            sums.add(held, &space);
        }
    }
    Ok(Usage {
        namespaces: namespaces.into_iter().map(|(namespace, sums)| NamespaceUsage { namespace, sums }).collect(),
        pools: pools
            .into_iter()
            .map(|((cluster_id, pool, data_pool), sums)| PoolUsage { cluster_id, pool, data_pool, sums })
            .collect(),
        total,
        unreadable,
    })
}

/// `None` for an image that is not the driver's.
fn classify(backend: &Backend, session: &Session, item: CatalogEntry) -> Result<Option<Held>> {
    let volume = Summary::of_entry(backend, session, &item)?;
    let (Ok(Some(image)), is_trashed) = (item.image, item.trash.is_some()) else { return Ok(None) };
    let mut namespace = image.label(OWNER_KEYS[1]);
    let purpose = match (volume, &image.record) {
        (Some(volume), _) if volume.deleted => Purpose::Retained,
        (Some(_), _) => Purpose::Volume,
        (None, None) if !(is_journaled(&image)? || (is_trashed && is_image_name(&image.name))) => return Ok(None),
        // A copy that was made by hand has the record too.
        (None, Some(record)) if record.state().is_live() && !is_trashed => return Ok(None),
        // The source of a move is retained like a deleted volume.
        (None, Some(record)) if record.departure.is_some() && !record.retention_left().is_zero() => Purpose::Retained,
        _ if is_trashed && image.pool.has_snapshots(&image.image_id)? => Purpose::Parent,
        _ if is_trashed || image.is_away() => Purpose::Pending,
        _ if identify_snapshot(session, &image, &snapshot_records(&image, "")?, &backend.instance)?.is_some() => {
            namespace = owner_on_image(&image)?.remove("/namespace").or(namespace);
            Purpose::Snapshot
        }
        _ if image.name.as_str().ends_with(TEMP_SUFFIX) => Purpose::Parent,
        _ if image.state().is_retired() => Purpose::Tombstone,
        _ => Purpose::Pending,
    };
    Ok(Some(Held { image, purpose, namespace, is_trashed }))
}

impl Sums {
    fn add(&mut self, held: &Held, space: &Space) {
        match held.purpose {
            Purpose::Volume => {
                self.volumes += 1;
                self.size_bytes = self.size_bytes.saturating_add(held.image.capacity());
                self.volume_bytes += space.head;
                self.snapshot_bytes += space.total - space.head;
            }
            Purpose::Snapshot => self.snapshot_bytes += space.total,
            Purpose::Tombstone => self.tombstone_bytes += space.total,
            Purpose::Retained => self.retained_bytes += space.total,
            Purpose::Parent => self.parent_bytes += space.total,
            Purpose::Pending => self.pending_bytes += space.total,
        }
        self.total_bytes += space.total;
        self.trash_bytes += if held.is_trashed { space.total } else { 0 };
    }
}
