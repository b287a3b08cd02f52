//! Confirms that the image or group of a handle of ceph-csi is gone.

use super::cluster::{ensure_no_cluster_is_missing, ensure_right_cluster};
use super::strays::MissingVolume;
use crate::ceph::Pool;
use crate::cephcsi::journal::{self, JournalKind};
use crate::config::Secrets;
use crate::error::{self, Result};
use crate::id::{CephCsiHandle, ClusterId, HandleTarget};
use crate::resolve::read_only::ceph_csi::located::Located;
use crate::session::{Backend, Session};
use crate::store::markers::key::MarkerKey;
use crate::store::markers::presence;
use crate::store::{Record, VolumeImage};

/// A cluster in which a handle was looked for.
pub struct SearchedCluster {
    pub session: Session,
    /// The handle's pool, once for each namespace. This is empty if the cluster lacks that pool.
    pub pools: Vec<Pool>,
}

/// Fails unless the handle's image is certainly gone. Call it after a lookup of the handle has found nothing.
/// Returns the clusters and pools that the handle leads to.
///
/// The caller must not have locked anything in those pools, because a lock would count as evidence the next time.
pub fn confirm_handle_is_gone(
    backend: &Backend,
    handle: &CephCsiHandle,
    kind: JournalKind,
    secrets: &Secrets,
) -> Result<Vec<SearchedCluster>> {
    let clusters = searched_clusters(backend, handle, kind, secrets)?;
    let mut proven_fsids = Vec::new();
    let mut failures = Vec::new();
    for cluster in &clusters {
        let fsid = cluster.session.cluster.fsid()?;
        match ensure_cluster_has_served(backend, cluster) {
            Ok(()) => proven_fsids.push(fsid),
            Err(failure) => failures.push((fsid, failure)),
        }
    }
    // After a failover, the old clusterID has the monitors of the cluster that it is mapped to.
    for (fsid, failure) in failures {
        if !proven_fsids.contains(&fsid) {
            return Err(failure.about(handle));
        }
    }
    ensure_no_site_is_missing(backend, handle, &clusters, secrets).map_err(|failure| failure.about(handle))?;
    if kind == JournalKind::Volume {
        ensure_no_image_has_handle(backend, handle, &clusters, secrets)?;
    }
    Ok(clusters)
}

/// Fails if the volume's image may have been renamed or migrated by hand. Call it for a volume whose journal entry
/// leads to no image. The entry shows that ceph-csi has not finished a delete of the volume.
pub fn confirm_journaled_image_is_gone(located: &Located, handle: &CephCsiHandle) -> Result<()> {
    let journaled_id = located.journal.as_ref().and_then(journal::JournalEntry::image_id);
    let is_its_unrecorded_image = |image: &VolumeImage| -> Result<bool> {
        let is_renamed = journaled_id.as_ref() == Some(&image.image_id) && image.pool.is_same_as(&located.pool)?;
        Ok(is_renamed || image.name == located.name)
    };
    let missing = MissingVolume {
        key: MarkerKey::of_handle(handle),
        own_pools: std::slice::from_ref(&located.pool),
        cluster_without_markers: None,
        is_its_record: &|record| has_handle(record, handle),
        is_its_name: &|name| *name == located.name,
        is_its_unrecorded_image: &is_its_unrecorded_image,
    };
    missing.ensure_no_image_is_left(&located.session)
}

/// Fails if any image has the handle in its record.
/// Without a journal entry, only a record shows that an image is the volume.
fn ensure_no_image_has_handle(
    backend: &Backend,
    handle: &CephCsiHandle,
    clusters: &[SearchedCluster],
    secrets: &Secrets,
) -> Result<()> {
    let session = match clusters.first() {
        Some(cluster) => cluster.session.clone(),
        None => backend.connect(&handle.cluster, secrets)?,
    };
    let own_pools: Vec<Pool> = clusters.iter().flat_map(|cluster| cluster.pools.clone()).collect();
    let missing = MissingVolume {
        key: MarkerKey::of_handle(handle),
        own_pools: &own_pools,
        cluster_without_markers: if own_pools.is_empty() { Some(&handle.cluster) } else { None },
        is_its_record: &|record| has_handle(record, handle),
        is_its_name: &|name| match &handle.target {
            HandleTarget::Journaled(_, uuid) => name.as_str().ends_with(uuid.as_str()),
            HandleTarget::InTree(_, image) => name == image,
        },
        is_its_unrecorded_image: &|_| Ok(false),
    };
    missing.ensure_no_image_is_left(&session)
}

fn has_handle(record: &Record, handle: &CephCsiHandle) -> bool {
    record.handle.as_ref().is_some_and(|own| own.is_for_same_image(handle))
}

/// Fails if the handle's own pool has not been searched, and the image may be in a cluster that the config lacks.
fn ensure_no_site_is_missing(
    backend: &Backend,
    handle: &CephCsiHandle,
    clusters: &[SearchedCluster],
    secrets: &Secrets,
) -> Result<()> {
    let has_own_pool =
        |cluster: &SearchedCluster| *cluster.session.cluster.id() == handle.cluster && !cluster.pools.is_empty();
    let is_in_tree_snapshot = clusters.is_empty() && handle.in_tree_image().is_some();
    if is_in_tree_snapshot || clusters.iter().any(has_own_pool) {
        return Ok(());
    }
    let session = backend.connect(&handle.cluster, secrets)?;
    if presence::has_been_in_cluster(&session, &MarkerKey::of_handle(handle))? {
        return Ok(());
    }
    ensure_no_cluster_is_missing(&session, &handle.cluster)
}

fn searched_clusters(
    backend: &Backend,
    handle: &CephCsiHandle,
    kind: JournalKind,
    secrets: &Secrets,
) -> Result<Vec<SearchedCluster>> {
    let configured = backend.config.cluster_ids();
    let mut clusters = Vec::new();
    match &handle.target {
        HandleTarget::Journaled(number, _) => {
            let mut pools = vec![(handle.cluster.clone(), *number)];
            if kind == JournalKind::Volume {
                pools.extend(backend.config.mapped_pools(&handle.cluster, *number)?);
            }
            for (cluster, number) in pools {
                if configured.contains(&cluster) {
                    clusters.push(open(backend, &cluster, secrets, |session| session.pool_by_number(number))?);
                }
            }
        }
        // Kubernetes' in-tree driver had no snapshots.
        HandleTarget::InTree(..) if kind == JournalKind::Snapshot => {}
        HandleTarget::InTree(pool, _) => {
            let mut cluster_ids = backend.config.mapped_clusters(&handle.cluster)?;
            if configured.contains(&handle.cluster) {
                cluster_ids.push(handle.cluster.clone());
            }
            for cluster in cluster_ids {
                clusters.push(open(backend, &cluster, secrets, |session| session.pool(pool))?);
            }
        }
    }
    Ok(clusters)
}

fn open(
    backend: &Backend,
    cluster: &ClusterId,
    secrets: &Secrets,
    open_pool: impl Fn(&Session) -> Result<Option<Pool>>,
) -> Result<SearchedCluster> {
    let session = backend.connect(cluster, secrets)?;
    let mut pools = Vec::new();
    for in_namespace in session.in_each_namespace() {
        if let Some(pool) = open_pool(&in_namespace)? {
            pools.push(pool);
        }
    }
    Ok(SearchedCluster { session, pools })
}

/// Fails unless ceph-csi's journal, or this driver's own traces, show that the cluster has served the clusterID.
fn ensure_cluster_has_served(backend: &Backend, cluster: &SearchedCluster) -> Result<()> {
    let mut readable = Vec::new();
    for pool in &cluster.pools {
        match journal::has_directory(pool, &backend.instance) {
            Ok(true) => return Ok(()),
            Ok(false) => readable.push(pool.clone()),
            // The lookup has already decided whether the refusal matters.
            Err(refusal) if refusal.kind() == error::Kind::Denied => {}
            Err(error) => return Err(error),
        }
    }
    ensure_right_cluster(&cluster.session, &readable)
}
