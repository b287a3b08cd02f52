//! Confirms that a volume is gone, for the calls that answer OK when their lookup has found nothing.
//!
//! The lookup has asked every place that the config leads to. What is left to show is that the config leads to every
//! place where the volume can be, and that nobody has migrated or renamed its image.

use super::lookup;
use super::lookup::ensure_right_cluster;
use super::search::{Origin, are_mirrored};
use super::strays::Missing;
use crate::ceph::Pool;
use crate::error::{Result, bail, ensure};
use crate::id::{ClusterId, GroupSnapshotId, SnapshotId, VolumeId};
use crate::session::Session;
use crate::store::markers::key::MarkerKey;
use crate::store::markers::pool_history::PoolHistory;
use crate::store::markers::presence;

/// Call it after a lookup of `id` has found nothing. Returns the pools that the ID leads to.
pub fn confirm_volume_is_gone(session: &Session, id: &VolumeId) -> Result<Vec<Pool>> {
    let pools = session.pools_for(&id.token)?;
    ensure_right_cluster(session, &pools)?;
    let history = PoolHistory::of(&id.cluster, &id.token, &pools);
    let key = MarkerKey::of_id(id);
    let is_settled_here = history == PoolHistory::Intact || presence::has_been_in_cluster(session, &key)?;
    if !is_settled_here {
        ensure_every_place_was_searched(session, id, &pools, history)?;
    }
    let missing = Missing {
        key,
        origin: &pools,
        unsigned_cluster: (!is_settled_here && !are_mirrored(&pools)).then_some(&id.cluster),
        is_its_record: &|record| record.id == *id,
        is_its_name: &|name| id.image.names(name),
        is_its_unrecorded_image: &|_| Ok(false),
    };
    missing.ensure_no_image_is_left(session)?;
    Ok(pools)
}

/// For an ID that no longer leads to the pool that it was issued in. `pools` are the pools that it leads to now.
fn ensure_every_place_was_searched(
    session: &Session,
    id: &VolumeId,
    pools: &[Pool],
    history: PoolHistory,
) -> Result<()> {
    ensure_no_cluster_is_missing(session, &id.cluster)?;
    for pool in pools {
        if session.is_pool_mapped((&id.cluster, id.token.pool_number), pool)? {
            return Ok(());
        }
    }
    ensure_numbered_pool_was_searched(session, id, pools)?;
    if history == PoolHistory::Replaced && *session.cluster.id() == id.cluster {
        ensure_cluster_is_pinned(session)?;
    }
    // A new pool of the old name has none of the forwarding markers, so the old pool counts as gone.
    if history == PoolHistory::Replaced && !are_mirrored(pools) {
        let origin = Origin { pools, history: PoolHistory::Gone };
        if let Some((_, image)) = lookup::seek(id, |sought| sought.find(session, &origin, Vec::new()))? {
            bail!(Busy, "the volume has just been found as {image}; retry");
        }
    }
    Ok(())
}

/// Call it when the RBD group of a group snapshot has not been found. `members` are the snapshots that the request names.
pub fn confirm_group_is_gone(session: &Session, id: &GroupSnapshotId, members: &[SnapshotId]) -> Result<()> {
    let pools = session.pools_for(&id.token)?;
    ensure_right_cluster(session, &pools)?;
    if PoolHistory::of(&id.cluster, &id.token, &pools) == PoolHistory::Intact {
        return Ok(());
    }
    // The members hold the data, and may have outlived the group's pool.
    ensure!(
        !members.is_empty(),
        Precondition,
        "group snapshot {id} was not found, but its members may have been moved; give them as snapshot_ids"
    );
    for member in members {
        let member_session = lookup::follow(session, &member.volume)?;
        match lookup::holder(&member_session, &member.volume)? {
            None => drop(confirm_volume_is_gone(&member_session, &member.volume)?),
            // A move takes the members along, and a mirror does not.
            Some(holder) if !holder.has_moved() => session.ensure_listed_or_lost(&id.cluster)?,
            Some(_) => {}
        }
    }
    Ok(())
}

/// For an ID whose own pool has not been searched. The volume may be in the ID's cluster, or in any cluster that
/// `cluster-mapping.json` maps that cluster to.
pub fn ensure_no_cluster_is_missing(session: &Session, cluster: &ClusterId) -> Result<()> {
    session.ensure_listed_or_lost(cluster)?;
    for peer in session.peers_in_mapping(cluster)? {
        session.ensure_listed_or_lost(&peer)?;
    }
    Ok(())
}

/// A pool that has only the name or the number of the ID's pool may be in a cluster that only looks like the right one.
/// That the pool has served this clusterID does not tell, because the entry may have led there for some time.
fn ensure_cluster_is_pinned(session: &Session) -> Result<()> {
    ensure!(
        session.access.cluster.fsid.is_some(),
        Precondition,
        "it is not in the Ceph cluster {}, whose pools differ from the pool that its ID names; check the monitors of \
         clusterID \"{}\", and if they are right, add that fsid to the config entry",
        session.cluster.fsid()?,
        session.cluster.id()
    );
    Ok(())
}

/// A lookup skips a closed pool that has the ID's number, since at another site that is somebody else's pool. But
/// it may also be the volume's own pool after a rename.
fn ensure_numbered_pool_was_searched(session: &Session, id: &VolumeId, searched: &[Pool]) -> Result<()> {
    let number = id.token.pool_number;
    if searched.iter().any(|pool| pool.number() == number) || session.is_lost(&id.cluster)? {
        return Ok(());
    }
    if let Some(closed) = Pool::by_number(&session.cluster, number, &session.access.cluster.namespace)? {
        bail!(
            Denied,
            "the volume may be in pool {closed}, which has the pool number of its ID and which these credentials may not \
             read; let them read that pool or, if {} is the number at another site, add it to RBDPoolIDMapping in \
             cluster-mapping.json",
            number.0
        );
    }
    Ok(())
}
