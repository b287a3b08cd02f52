//! Follows a handle of ceph-csi to a volume or snapshot that has been moved. This needs no journal, because a moved
//! image has the handle in its record.

use super::located::Located;
use crate::ceph::Pool;
use crate::cephcsi::journal::JournalKind;
use crate::config::Secrets;
use crate::error::Result;
use crate::id::{CephCsiHandle, Generation, HandleTarget, ImageName};
use crate::resolve::read_only::moves::search::{OwnPools, Search};
use crate::resolve::read_only::moves::wanted::{NamePattern, WantedVolume};
use crate::resolve::read_only::{AttemptedMoves, Lookup};
use crate::session::{Backend, Session};
use crate::store::markers::key::MarkerKey;
use crate::store::markers::pool_history::PoolHistory;
use crate::store::{VolumeImage, snapshot_records};

/// What has been found in the pool that the handle leads to.
#[derive(Clone, Copy)]
pub enum InOwnPool<'a> {
    Nothing,
    /// The image's name, and the images that have this name or the name of its tombstone. They may be copies.
    Name(&'a Located, &'a [VolumeImage]),
    /// The cluster does not answer. Only the clusters that it is mapped to are searched, and a search that
    /// finds nothing does not prove that the image is gone.
    NoAnswer,
    /// The pool cannot be read, so a search that finds nothing does not prove that the image is gone.
    Refused,
}

/// Searches for the handle's image in the pools that a move may have taken the image to.
pub fn follow_move(
    backend: &Backend,
    handle: &CephCsiHandle,
    kind: JournalKind,
    in_own_pool: InOwnPool<'_>,
    secrets: &Secrets,
    attempted: &AttemptedMoves,
) -> Lookup<Option<Located>> {
    let default_name = match handle.uuid() {
        Some(uuid) => Some(kind.default_name(uuid)?),
        None => None,
    };
    let known_name = match in_own_pool {
        InOwnPool::Name(located, _) => Some(&located.name),
        _ => handle.in_tree_image(),
    };
    let mut patterns = Vec::new();
    if let Some(name) = known_name.or(default_name.as_ref()) {
        patterns.push(NamePattern::Exact(name, Generation::derive(name)));
    }
    if known_name.is_none() {
        // A StorageClass can give the image another prefix than the default.
        let has_uuid = |name: &ImageName| handle.uuid().is_some_and(|uuid| name.as_str().ends_with(uuid.as_str()));
        patterns.push(NamePattern::Matching(Box::new(has_uuid)));
    }

    for names in patterns {
        let wanted = WantedVolume {
            cluster: &handle.cluster,
            names,
            marker_key: Some(MarkerKey::of_handle(handle)),
            has_wanted_record: Box::new(|image| has_handle(image, handle, kind)),
        };
        let search = Search::new(wanted, attempted);
        let found = match in_own_pool {
            InOwnPool::Name(located, images) if !images.is_empty() => {
                let own = own_pools(handle, std::slice::from_ref(&located.pool));
                search.beyond(&located.session, &own, images.to_vec())?
            }
            InOwnPool::Name(..) | InOwnPool::Nothing => {
                let session = backend.connect(&handle.cluster, secrets)?;
                let pools = pools_of(&session, handle)?;
                search.beyond(&session, &own_pools(handle, &pools), Vec::new())?
            }
            InOwnPool::NoAnswer => search.without_own_cluster(backend, secrets)?,
            InOwnPool::Refused => search.without_own_pool(&backend.connect(&handle.cluster, secrets)?)?,
        };
        if let Some((session, image)) = found {
            let located = Located::new(&session, image.pool, image.name.original());
            return Ok(Some(Located { image_id: Some(image.image_id), ..located }));
        }
    }
    Ok(None)
}

/// Returns true if the image's record, or the record of one of its snapshots, has the handle.
fn has_handle(image: &VolumeImage, handle: &CephCsiHandle, kind: JournalKind) -> Result<bool> {
    let is_same = |other: &Option<CephCsiHandle>| other.as_ref().is_some_and(|other| other.is_for_same_image(handle));
    match kind {
        JournalKind::Volume => Ok(is_same(&image.own_record()?.handle)),
        JournalKind::Snapshot => Ok(snapshot_records(image, "")?.iter().any(|record| is_same(&record.handle))),
    }
}

/// Returns the readable pools of the session's cluster that the handle leads to, directly or by `cluster-mapping.json`.
fn pools_of(session: &Session, handle: &CephCsiHandle) -> Result<Vec<Pool>> {
    let mut pools = Vec::new();
    for pool in session.all_pools()? {
        let is_named_by_handle = match &handle.target {
            HandleTarget::Journaled(number, _) => {
                is_issuing_pool(handle, &pool) || session.is_pool_mapped(&handle.cluster, *number, &pool)?
            }
            HandleTarget::InTree(name, _) => name.as_str() == pool.name(),
        };
        if is_named_by_handle && !pool.is_read_denied() {
            pools.push(pool);
        }
    }
    Ok(pools)
}

fn own_pools<'a>(handle: &CephCsiHandle, pools: &'a [Pool]) -> OwnPools<'a> {
    let history = if pools.iter().any(|pool| is_issuing_pool(handle, pool)) {
        PoolHistory::Intact
    } else if pools.is_empty() {
        PoolHistory::Gone
    } else {
        PoolHistory::Replaced
    };
    OwnPools { pools, history }
}

/// Whether the handle names this pool, by its cluster and its number.
///
/// This is never true for an in-tree handle, which has only a pool name. That pool may have been deleted and made
/// again.
pub fn is_issuing_pool(handle: &CephCsiHandle, pool: &Pool) -> bool {
    *pool.cluster().id() == handle.cluster
        && matches!(&handle.target, HandleTarget::Journaled(number, _) if *number == pool.number())
}
