//! From an ID to its image. "Not there" is said only when every place has answered.
//!
//! It writes in one case: a move that has been decided, and whose mover has died, is finished on the way.

use super::image::{Entry, VolumeImage};
use super::moved::{Naming, Origin, Sought};
use super::record::State;
use super::scan::scan_pool;
use crate::ceph::{LockedName, Pool};
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, ensure, error};
use crate::id::{Generation, ImageName, ImageRef, PoolName, VolumeId};
use crate::progress::{name_claim, step};
use crate::session::{Backend, Session};

/// An ID for an image that this driver did not name.
pub fn id_for_existing(pool: &Pool, name: &ImageName, generation: Generation) -> Result<VolumeId> {
    let cluster = pool.cluster().id();
    Ok(VolumeId::new(
        cluster.clone(),
        (pool.number(), &PoolName::new(pool.name())?),
        pool.namespace(),
        ImageRef::fitting(cluster, name),
        generation,
    ))
}

/// Takes the lock on the name of the image that `id` has led to, and reads it again.
pub fn lock_and_reread(found: &VolumeImage, id: &VolumeId) -> Result<Option<(LockedName, VolumeImage)>> {
    let lock = LockedName::take(&found.pool, &found.name)?;
    let image = holder_in(&found.pool, id)?;
    ensure!(
        image.is_some() || found.pool.departures()?.is_empty(),
        Busy,
        "{found} has just been moved or deleted; retry"
    );
    Ok(image.map(|image| (lock, image)))
}

/// A session in the cluster that the volume is in, or else in the one that its ID names.
pub fn connect(backend: &Backend, id: &VolumeId, secrets: &Secrets) -> Result<Session> {
    match backend.connect(&id.cluster, secrets) {
        Err(silence) if silence.kind == Kind::Unavailable => {
            seek(id, |sought| sought.find_without_origin(backend, secrets)).map(|(session, _)| session).ok_or(silence)
        }
        connected => follow(&connected?, id),
    }
}

/// Likewise, for a request that has a session.
pub fn follow(session: &Session, id: &VolumeId) -> Result<Session> {
    // A volume is moved only between mapped clusters. If the mapping is lost, its lookup says so.
    if session.mapped_clusters(&id.cluster).unwrap_or_default().is_empty() {
        return Ok(session.clone());
    }
    Ok(locate(session, id)?.map_or_else(|| session.clone(), |(session, _)| session))
}

/// Gives `search` what it takes to know the volume in any pool.
pub fn seek<T>(id: &VolumeId, search: impl FnOnce(&Sought<'_>) -> T) -> T {
    let has_digest = |name: &ImageName| ImageRef::digest_of(name.as_str()) == id.image;
    let naming = match &id.image {
        ImageRef::Name(name) => Naming::Known(name, id.token.generation),
        ImageRef::Digest(_) => Naming::Matching(&has_digest),
    };
    search(&Sought { cluster: &id.cluster, naming, is_it: &|image| Ok(image.own_record()?.id == *id) })
}

/// The holder, in whichever cluster it is.
pub fn locate(session: &Session, id: &VolumeId) -> Result<Option<(Session, VolumeImage)>> {
    // The ID's pool means nothing in a cluster that the volume has been followed to.
    let is_abroad = !session.cluster.answers_to(&id.cluster)
        && session.mapped_clusters(&id.cluster)?.contains(session.cluster.id());
    let pools = if is_abroad { Ok(Vec::new()) } else { session.pools_for(&id.token) };
    let look = |pools: &Vec<Pool>| pools.iter().find_map(|pool| holder_in(pool, id).transpose()).transpose();
    let missed = match pools.and_then(|pools| Ok((look(&pools)?, pools))) {
        Ok((Some(image), _)) => {
            return Ok(seek(id, |sought| sought.find_instead_of(session, &image))?.or(Some((session.clone(), image))));
        }
        Ok((None, pools)) => pools,
        // The user or the config entry may have been changed for the new pool.
        Err(refusal) if matches!(refusal.kind, Kind::Denied | Kind::Precondition) => {
            let found = seek(id, |sought| sought.find(session, &Origin { pools: &[], is_intact: false }));
            return found.ok().flatten().map(Some).ok_or(refusal);
        }
        Err(error) => return Err(error),
    };
    let is_original = |pool: &Pool| pool.number() == id.token.pool_number && id.token.matches_pool(pool.name());
    seek(id, |sought| sought.find(session, &Origin { pools: &missed, is_intact: missed.iter().any(is_original) }))
}

/// The image whose record has this ID, in any state. Failing that, an image of the right
/// name that holds data but has lost its record, as `rbd export` and `import` make it do.
pub fn volume(session: &Session, id: &VolumeId) -> Result<Option<VolumeImage>> {
    if let Some(image) = holder(session, id)? {
        return Ok(Some(image).filter(|image| matches!(image.state(), Some(State::Live | State::Deleted))));
    }
    let unrecorded = session.search(&id.token, |pool| {
        let Some(name) = resolve(pool, &id.image)? else { return Ok(None) };
        Ok(Entry::read(pool, &name)?.into_image().filter(|image| image.record.is_none()))
    })?;
    let Some(image) = unrecorded else { return Ok(None) };
    step(format_args!("looking for data in {image}, which has no record"));
    Ok((image.pool.has_snapshots(&image.image_id)? || image.peek()?.has_data(false)?).then_some(image))
}

pub fn live_volume(session: &Session, id: &VolumeId) -> Result<VolumeImage> {
    let image = volume(session, id)?.ok_or_else(|| error!(NotFound, "volume {id} does not exist"))?;
    image.ensure_not_deleted()?;
    Ok(image)
}

/// A static volume's image.
pub fn by_name(session: &Session, pool: &PoolName, name: &ImageName) -> Result<VolumeImage> {
    find_by_name(session, pool, name)?
        .ok_or_else(|| error!(NotFound, "image {pool}/{name} does not exist in cluster \"{}\"", session.cluster.id()))
}

pub fn find_by_name(session: &Session, pool: &PoolName, name: &ImageName) -> Result<Option<VolumeImage>> {
    Ok(session.pool(pool)?.map(|pool| Entry::read(&pool, name)).transpose()?.and_then(Entry::into_image))
}

/// The image that has the volume's snapshots: its own, or its tombstone.
pub fn holder(session: &Session, id: &VolumeId) -> Result<Option<VolumeImage>> {
    let Some((found_in, image)) = locate(session, id)? else { return Ok(None) };
    let cluster = found_in.cluster.id();
    ensure!(
        cluster == session.cluster.id(),
        Busy,
        "volume {id} has been moved to cluster \"{cluster}\"; retry, and see that cluster-mapping.json maps that one"
    );
    image.claim().into_iter().for_each(name_claim);
    Ok(Some(image))
}

/// The images that have the ID's name or its tombstone's, whatever their records say.
pub fn namesakes(session: &Session, id: &VolumeId) -> Result<Vec<VolumeImage>> {
    let mut found = Vec::new();
    for pool in session.pools_for(&id.token)? {
        for name in resolve(&pool, &id.image)?.into_iter().flat_map(|name| [name.tombstone(id.token.generation), name])
        {
            found.extend(Entry::read(&pool, &name)?.into_image().filter(|image| image.departure().is_none()));
        }
    }
    Ok(found)
}

/// The holder, read under the lock on the volume's name, which also covers its tombstone.
pub fn locked_holder(session: &Session, id: &VolumeId) -> Result<Option<(LockedName, VolumeImage)>> {
    holder(session, id)?.map_or(Ok(None), |found| lock_and_reread(&found, id))
}

/// For "it is gone": a config entry may have been given another cluster's monitors. `pools` are where
/// it was looked for.
pub fn ensure_right_cluster(session: &Session, pools: &[Pool]) -> Result<()> {
    if session.access.cluster.fsid.is_some() {
        return Ok(());
    }
    let everywhere = if pools.is_empty() { session.all_pools()? } else { Vec::new() };
    for pool in pools.iter().chain(&everywhere) {
        match has_known(pool) {
            Ok(false) => {}
            Err(refusal) if pools.is_empty() && refusal.kind != Kind::Unavailable => {}
            known => return known.map(drop),
        }
    }
    bail!(
        Precondition,
        "it is not in the Ceph cluster {}, but nothing there shows that it is the one that clusterID \"{}\" has meant; \
         check the config entry's monitors, and if they are right, add that fsid to the entry or create a volume in that pool",
        session.cluster.fsid()?,
        session.cluster.id()
    )
}

/// Whether this clusterID has ever led to the pool.
fn has_known(pool: &Pool) -> Result<bool> {
    let mut is_known = pool.has_been_served()?;
    if !is_known {
        scan_pool(pool, "", |image| {
            is_known = image.is_where_its_id_leads();
            Ok(!is_known)
        })?
        .log();
    }
    Ok(is_known)
}

fn holder_in(pool: &Pool, id: &VolumeId) -> Result<Option<VolumeImage>> {
    let Some(name) = resolve(pool, &id.image)? else { return Ok(None) };
    // In the order of the rename, so that one under way cannot slip between the two.
    for name in [&name, &name.tombstone(id.token.generation)] {
        let image = Entry::read(pool, name)?.into_image();
        let has_id = |image: &VolumeImage| image.record.as_ref().is_some_and(|record| record.id == *id);
        if image.as_ref().is_some_and(|image| has_id(image) && !image.is_away()) {
            return Ok(image);
        }
    }
    Ok(None)
}

fn resolve(pool: &Pool, image: &ImageRef) -> Result<Option<ImageName>> {
    if let ImageRef::Name(name) = image {
        return Ok(Some(name.clone()));
    }
    step(format_args!("listing the images of pool {pool}"));
    for listed in pool.images() {
        let name = listed?.0.original();
        if ImageRef::digest_of(name.as_str()) == *image {
            return Ok(Some(name));
        }
    }
    Ok(None)
}
