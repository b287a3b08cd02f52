//! From an ID to its image. "Not there" is said only when every place has answered.
//!
//! The ID's own pools are read first, under the volume's name and then under the name of its tombstone. If they hold the
//! original, that is the answer. Otherwise `moved` searches on, and `original` decides among the copies.
//!
//! It writes in one case: a move that has been decided, and whose mover has died, is finished on the way.

use crate::ceph::{Pool, if_readable};
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, ensure, error};
use crate::id::{Generation, ImageName, ImageRef, PoolName, VolumeId};
use crate::progress::{name_claim, step};
use crate::resolve::search::{Naming, Origin, Sought, is_beyond_doubt};
use crate::session::{Backend, Session};
use crate::store::State;
use crate::store::locks::LockedName;
use crate::store::markers::key::MarkerKey;
use crate::store::markers::pool_history::PoolHistory;
use crate::store::pool_marks;
use crate::store::volume::image::{Entry, VolumeImage};
use crate::store::volume::scan::find_in_pool;

/// An ID for an image that this driver did not name.
pub fn id_for_existing(pool: &Pool, name: &ImageName, generation: Generation) -> Result<VolumeId> {
    let cluster = pool.cluster().id();
    Ok(VolumeId::new(
        cluster.clone(),
        pool.number(),
        &PoolName::new(pool.name())?,
        pool.namespace(),
        ImageRef::fitting(cluster, name),
        generation,
    ))
}

/// Takes the lock on the name of the image that `id` has led to, and reads it again.
pub fn lock_and_reread(found: &VolumeImage, id: &VolumeId) -> Result<Option<(LockedName, VolumeImage)>> {
    let lock = LockedName::take(&found.pool, &found.name)?;
    // A copy may have taken the name since.
    let candidates = candidates_in(&found.pool, &found.name.original(), id)?;
    let image = candidates.into_iter().find(|image| image.image_id == found.image_id);
    ensure!(
        image.is_some() || pool_marks::forwarding_markers(&found.pool)?.is_empty(),
        Busy,
        "{found} has just been moved or deleted; retry"
    );
    Ok(image.map(|image| (lock, image)))
}

/// A session in the cluster that the volume is in, or else in the one that its ID names.
pub fn connect(backend: &Backend, id: &VolumeId, secrets: &Secrets) -> Result<Session> {
    match backend.connect(&id.cluster, secrets) {
        Err(silence) if silence.kind() == Kind::Unavailable => {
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
    let has_digest = |name: &ImageName| id.image.names(name);
    let naming = match &id.image {
        ImageRef::Name(name) => Naming::Known(name, id.token.generation),
        ImageRef::Digest(_) => Naming::Matching(&has_digest),
    };
    let marker = Some(MarkerKey::of_id(id));
    search(&Sought { cluster: &id.cluster, naming, marker, is_it: &|image| Ok(image.own_record()?.id == *id) })
}

/// The holder, in whichever cluster it is.
pub fn locate(session: &Session, id: &VolumeId) -> Result<Option<(Session, VolumeImage)>> {
    // The ID's pool means nothing in a cluster that the volume has been followed to.
    let is_abroad = !session.cluster.answers_to(&id.cluster)
        && session.mapped_clusters(&id.cluster)?.contains(session.cluster.id());
    let searched = if is_abroad { Ok((Vec::new(), Vec::new())) } else { search_own_pools(session, id) };
    let (pools, candidates) = match searched {
        Ok(searched) => searched,
        // The user or the config entry may have been changed for the new pool.
        Err(refusal) if matches!(refusal.kind(), Kind::Denied | Kind::Precondition) => {
            return seek(id, |sought| sought.find_without_origin_pool(session)).map(Some).ok_or(refusal);
        }
        Err(error) => return Err(error),
    };
    let origin = Origin { pools: &pools, history: PoolHistory::of(&id.cluster, &id.token, &pools) };
    seek(id, |sought| sought.find(session, &origin, candidates))
}

/// Returns the pools that it has read, and their images that have the ID's record. It stops at the original.
fn search_own_pools(session: &Session, id: &VolumeId) -> Result<(Vec<Pool>, Vec<VolumeImage>)> {
    let (mut searched, mut candidates) = (Vec::new(), Vec::<VolumeImage>::new());
    for pool in session.pools_for(&id.token)? {
        if let Some(first) = candidates.first() {
            if candidates.iter().any(is_beyond_doubt) {
                break;
            }
            // At another site, the pool with the ID's number may be another tenant's, or hold no images.
            if if_readable(pool.image_id(&first.name).map(|_| true))? {
                candidates.extend(candidates_in(&pool, &first.name.original(), id)?);
                searched.push(pool);
            }
            continue;
        }
        if let Some(name) = resolve(&pool, &id.image)? {
            candidates = candidates_in(&pool, &name, id)?;
        }
        searched.push(pool);
    }
    Ok((searched, candidates))
}

/// Whether the volume that the image's record names is another image. For an original, this asks Ceph nothing.
pub fn is_copy(session: &Session, image: &VolumeImage) -> Result<bool> {
    let Some(record) = &image.record else { return Ok(false) };
    if image.is_original() == Some(true) {
        return Ok(false);
    }
    // Here the ID may lead to the other site of a mirror, or to no cluster at all.
    if !image.is_where_its_id_leads()
        && (image.pool.is_mirrored(&image.image_id)? || !session.can_resolve(&record.id.cluster))
    {
        return Ok(false);
    }
    let start = if image.is_where_its_id_leads() { session.clone() } else { session.in_cluster(&record.id.cluster)? };
    match locate(&start, &record.id)? {
        Some((_, volume)) => Ok(volume.image_id != image.image_id || !volume.pool.is_same_as(&image.pool)?),
        None => Ok(false),
    }
}

/// Does the same for a listing, which also leaves out an image whose ID is refused because of its copies.
pub fn is_unlisted_copy(session: &Session, image: &VolumeImage) -> Result<bool> {
    match is_copy(session, image) {
        Err(refusal) if matches!(refusal.kind(), Kind::Precondition | Kind::Denied) => {
            tracing::warn!("left out: {refusal}");
            Ok(true)
        }
        answer => answer,
    }
}

/// The image whose record has this ID, in any state. Failing that, an image of the right
/// name that holds data but has lost its record, as `rbd export` and `import` make it do.
pub fn volume(session: &Session, id: &VolumeId) -> Result<Option<VolumeImage>> {
    if let Some(image) = holder(session, id)? {
        return Ok(Some(image).filter(|image| image.state().is_live() || image.state() == State::Deleted));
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
        "volume {id} has been moved to cluster \"{cluster}\"; retry, and check that cluster-mapping.json maps \"{}\" to it",
        id.cluster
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
            Err(refusal) if pools.is_empty() && refusal.kind() != Kind::Unavailable => {}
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
    if pool_marks::has_been_served(pool)? {
        return Ok(true);
    }
    Ok(find_in_pool(pool, |image| Ok(image.is_where_its_id_leads()))?.is_some())
}

fn candidates_in(pool: &Pool, name: &ImageName, id: &VolumeId) -> Result<Vec<VolumeImage>> {
    let has_id = |image: &VolumeImage| image.record.as_ref().is_some_and(|record| record.id == *id);
    candidates_named(pool, name, id.token.generation, has_id)
}

/// The images that may be a volume, under its name and under the name of its tombstone. It stops at the original.
pub fn candidates_named(
    pool: &Pool,
    name: &ImageName,
    generation: Generation,
    is_meant: impl Fn(&VolumeImage) -> bool,
) -> Result<Vec<VolumeImage>> {
    let mut candidates: Vec<VolumeImage> = Vec::new();
    // In the order of the rename, so that one under way cannot slip between the two.
    for name in [name, &name.tombstone(generation)] {
        let Some(image) = Entry::read(pool, name)?.into_image() else { continue };
        if image.is_away() || !is_meant(&image) {
            continue;
        }
        let is_original = image.is_original() == Some(true);
        // An image that has been renamed between the two reads is seen twice.
        candidates.retain(|earlier| earlier.image_id != image.image_id);
        candidates.push(image);
        if is_original {
            break;
        }
    }
    Ok(candidates)
}

fn resolve(pool: &Pool, image: &ImageRef) -> Result<Option<ImageName>> {
    if let ImageRef::Name(name) = image {
        return Ok(Some(name.clone()));
    }
    step(format_args!("listing the images of pool {pool}"));
    for listed in pool.images() {
        let name = listed?.0.original();
        if image.names(&name) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}
