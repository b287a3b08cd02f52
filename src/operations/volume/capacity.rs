//! GetCapacity: how many more bytes can be written. Images are thin, so their sizes do not count.

use crate::ceph::{DEFAULT_OBJECT_SIZE, PoolStatus};
use crate::config::Secrets;
use crate::error::{Kind, Result, error};
use crate::id::PoolName;
use crate::operations::Controller;
use crate::params::{Class, Requirement, Strings};
use crate::progress::step;
use crate::session::Session;

/// Pools share their OSDs, so where several would do, it is the room in the roomiest.
pub fn available_capacity(
    controller: &Controller,
    class: Option<&Class>,
    location: Option<Strings>,
    secrets: &Secrets,
) -> Result<u64> {
    let Some(class) = class else {
        let mut most = 0;
        for cluster in controller.backend.all_clusters()? {
            let session = controller.backend.connect_for_listing(&cluster, secrets)?;
            let pools = session.cluster.pool_statuses()?;
            let for_rbd = pools.iter().filter(|pool| pool.is_for_rbd());
            most = most.max(available_in(&session, for_rbd, DEFAULT_OBJECT_SIZE)?);
        }
        return Ok(most);
    };
    let placements = match location.map(|location| Requirement { requisite: vec![location], ..Requirement::default() })
    {
        None => class.placements.iter().collect(),
        Some(requirement) => match requirement.choose(&class.placements) {
            Err(error) if error.kind() == Kind::Exhausted => return Ok(0),
            chosen => vec![chosen?.0],
        },
    };
    let session = controller.backend.connect(&class.cluster, secrets)?;
    let pools = session.cluster.pool_statuses()?;
    let named = |name: &PoolName| {
        let found = pools.iter().find(|pool| pool.pool_name == name.as_str());
        found.ok_or_else(|| error!(Invalid, "pool \"{name}\" does not exist in cluster \"{}\"", class.cluster))
    };
    let mut data_pools = Vec::new();
    for placement in placements {
        let data_pool = named(placement.data_pool.as_ref().unwrap_or(&placement.pool))?;
        data_pools.extend((!named(&placement.pool)?.is_full()).then_some(data_pool));
    }
    available_in(&session, data_pools, class.object_size().unwrap_or(DEFAULT_OBJECT_SIZE))
}

fn available_in<'a>(
    session: &Session,
    pools: impl IntoIterator<Item = &'a PoolStatus>,
    object_size: u64,
) -> Result<u64> {
    let cluster = session.cluster.id();
    step(format_args!("asking the monitors of cluster \"{cluster}\" how full the pools are"));
    let (fills, mut most) = (session.cluster.pool_fills()?, 0);
    for pool in pools.into_iter().filter(|pool| !pool.is_full()) {
        let missing = || {
            error!(
                Unavailable,
                "cluster \"{cluster}\" has no figures for pool {} yet; is a mgr running?", pool.pool_name
            )
        };
        let fill = fills.get(&pool.number()).ok_or_else(missing)?;
        let mut available = fill.max_avail;
        if pool.quota_max_bytes > 0 {
            let charged = session.cluster.bytes_charged_to_quota(pool)?;
            available = available.min(pool.quota_max_bytes.saturating_sub(charged));
        }
        if pool.quota_max_objects > 0 {
            let objects_left = pool.quota_max_objects.saturating_sub(fill.objects);
            available = available.min(objects_left.saturating_mul(object_size));
        }
        most = most.max(available);
    }
    Ok(most)
}
