//! Follows a handle of ceph-csi's to a volume or snapshot that has been moved. It needs no journal.

use super::locate::Located;
use super::search::{Naming, Origin, Sought};
use crate::ceph::Pool;
use crate::cephcsi::journal::Kind;
use crate::config::Secrets;
use crate::error::Result;
use crate::id::Generation;
use crate::id::{Handle, ImageName, Target};
use crate::session::{Backend, Session};
use crate::store::markers::key::MarkerKey;
use crate::store::markers::pool_history::PoolHistory;
use crate::store::{VolumeImage, snapshot_records};

/// What has been found where the handle leads.
#[derive(Clone, Copy)]
pub enum AtOrigin<'a> {
    Nothing,
    /// The images there may be copies.
    Images(&'a Located, &'a [VolumeImage]),
    /// The cluster does not answer. Only the clusters that it is mapped to are asked, and `None` proves nothing.
    NoAnswer,
    /// The pool cannot be read, and `None` proves nothing.
    Refused,
}

/// `name` is the image's, if the journal has told.
pub fn follow_move(
    backend: &Backend,
    (handle, kind): (&Handle, Kind),
    name: Option<&ImageName>,
    at_origin: AtOrigin<'_>,
    secrets: &Secrets,
) -> Result<Option<Located>> {
    let is_same = |other: &Option<Handle>| other.as_ref().is_some_and(|other| other.is_for_same_image(handle));
    let is_it = |image: &VolumeImage| match kind {
        Kind::Volume => Ok(is_same(&image.own_record()?.handle)),
        Kind::Snapshot => Ok(snapshot_records(image, "")?.iter().any(|record| is_same(&record.handle))),
    };
    let default = handle.uuid().map(|uuid| kind.default_name(uuid)).transpose()?;
    let has_uuid = |name: &ImageName| handle.uuid().is_some_and(|uuid| name.as_str().ends_with(uuid.as_str()));
    let certain = name.or(handle.in_tree_image());
    let by_name = certain.or(default.as_ref()).map(|name| Naming::Known(name, Generation::derive(name)));

    for naming in by_name.into_iter().chain(certain.is_none().then_some(Naming::Matching(&has_uuid))) {
        let marker = Some(MarkerKey::of_handle(handle));
        let sought = Sought { cluster: &handle.cluster, naming, marker, is_it: &is_it };
        let found = match at_origin {
            AtOrigin::Nothing => {
                let session = backend.connect(&handle.cluster, secrets)?;
                let pools = pools_of(&session, handle)?;
                sought.find(&session, &Origin { pools: &pools, history: history_of(handle, &pools) }, Vec::new())?
            }
            AtOrigin::Images(located, images) => {
                let pools = std::slice::from_ref(&located.pool);
                sought.find(&located.session, &Origin { pools, history: history_of(handle, pools) }, images.to_vec())?
            }
            AtOrigin::NoAnswer => sought.find_without_origin(backend, secrets),
            AtOrigin::Refused => sought.find_without_origin_pool(&backend.connect(&handle.cluster, secrets)?),
        };
        if let Some((session, image)) = found {
            let located = Located::new(&session, image.pool, image.name.original());
            return Ok(Some(Located { image_id: Some(image.image_id), ..located }));
        }
    }
    Ok(None)
}

/// The readable pools of the session's cluster that the handle leads to, directly or by `cluster-mapping.json`.
fn pools_of(session: &Session, handle: &Handle) -> Result<Vec<Pool>> {
    let mut pools = Vec::new();
    for pool in session.all_pools()? {
        let is_meant = match &handle.target {
            Target::Journaled(number, _) => {
                is_issuer(handle, &pool) || session.is_pool_mapped((&handle.cluster, *number), &pool)?
            }
            Target::InTree(name, _) => name.as_str() == pool.name(),
        };
        if is_meant && !pool.is_closed() {
            pools.push(pool);
        }
    }
    Ok(pools)
}

fn history_of(handle: &Handle, pools: &[Pool]) -> PoolHistory {
    if pools.iter().any(|pool| is_issuer(handle, pool)) {
        PoolHistory::Intact
    } else if pools.is_empty() {
        PoolHistory::Gone
    } else {
        PoolHistory::Replaced
    }
}

/// An in-tree handle has only the name of its pool, which may have been deleted and created again.
fn is_issuer(handle: &Handle, pool: &Pool) -> bool {
    *pool.cluster().id() == handle.cluster
        && matches!(&handle.target, Target::Journaled(number, _) if *number == pool.number())
}
