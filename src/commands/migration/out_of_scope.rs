//! What `move --from-pool` has not looked at, and may still need the pool: other RADOS namespaces, and closed pools.

use crate::ceph::{Absent, CephError, Pool};
use crate::error::Result;
use crate::finding::Finding;
use crate::session::Session;

/// `seen` are the pools whose images the command has listed.
pub fn blockers(session: &Session, old: &Pool, seen: &[Pool]) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    let statuses = session.cluster.pool_statuses()?;
    // RBD works in a pool whatever its application is.
    for status in statuses.iter().filter(|status| !status.is_erasure_coded()) {
        for pool in session.cluster.namespaces_of(&status.pool_name)? {
            if seen.iter().any(|seen| (seen.number(), seen.namespace()) == (pool.number(), pool.namespace())) {
                continue;
            }
            let advice = match count_dependents(&pool, old) {
                Ok(0) => continue,
                Ok(count) => format!(
                    "{count} of its images are in pool {} or keep their data there; give their clusterID as --from-cluster",
                    old.name()
                ),
                Err(cause) if cause.is_denial() => format!(
                    "the Ceph user may not read it, and its images may need pool {}; run this as a user who may",
                    old.name()
                ),
                Err(cause) => return Err(cause.into()),
            };
            findings.push(Finding::blocker(format!("pool {pool}"), advice));
        }
    }
    Ok(findings)
}

/// The images of `pool` that have their header, their data or their parent in `old`.
fn count_dependents(pool: &Pool, old: &Pool) -> Result<usize, CephError> {
    let mut ids = pool.images().map(|listed| Ok(listed?.1)).collect::<Result<Vec<_>, CephError>>()?;
    ids.extend(pool.trash().if_present()?.into_iter().flatten().map(|entry| entry.id));
    let mut count = 0;
    for id in ids {
        let Some(header) = pool.header(&id, &[])? else { continue };
        count += usize::from([Some(pool.number()), header.data_pool, header.parent_pool].contains(&Some(old.number())));
    }
    Ok(count)
}
