//! Searches beyond the pools that an ID leads to, when they hold no image that is known to be the original.
//!
//! The places are asked in this order, until one has the original:
//!
//! 1. The pools of this cluster that the forwarding markers (signs) of moves name, and then all other pools of this cluster.
//! 2. The other clusters that the signs name.
//! 3. If the ID's own pool is gone, and its signs with it: the mapped clusters, and then every other cluster of the config.
//!
//! In those places an image counts only if its record names that pool as its `home`. If no place has the original,
//! `original` decides among the copies.

use std::collections::{BTreeMap, BTreeSet};

use super::original;
use crate::ceph::{ImageId, Pool, PoolMirrorMode, if_readable};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, ensure};
use crate::id::{ClusterId, Generation, ImageName};
use crate::parallel;
use crate::progress::step;
use crate::session::{Backend, Session};
use crate::store::markers::key::MarkerKey;
use crate::store::markers::pool_history::PoolHistory;
use crate::store::markers::presence;
use crate::store::migration::cutover;
use crate::store::migration::location::Home;
use crate::store::volume::image::VolumeImage;

const POOLS_AT_ONCE: usize = 8;

pub struct Sought<'a> {
    /// The cluster that its ID names.
    pub cluster: &'a ClusterId,
    pub naming: Naming<'a>,
    pub marker: Option<MarkerKey>,
    pub is_it: &'a (dyn Fn(&VolumeImage) -> Result<bool> + Sync),
}

pub enum Naming<'a> {
    Known(&'a ImageName, Generation),
    /// For an ID that holds only a part or a digest of the name, so that the pools must be listed.
    Matching(&'a (dyn Fn(&ImageName) -> bool + Sync)),
}

/// The pools that the ID leads to, which the caller has searched.
pub struct Origin<'a> {
    pub pools: &'a [Pool],
    pub history: PoolHistory,
}

/// One place to ask.
struct Query {
    cluster: ClusterId,
    /// `None` stands for all pools of the cluster.
    sign: Option<Home>,
    must_answer: bool,
}

#[derive(Default)]
struct Findings {
    /// The images that claim to be the volume.
    images: Vec<(Session, VolumeImage)>,
    /// The pools that signs have led to.
    signed_pools: Vec<Pool>,
    /// The first error of a place that must answer.
    failure: Option<Error>,
    /// The config lacks the cluster of that place, so a retry would not help.
    failed_cluster_is_unknown: bool,
}

impl Findings {
    fn add(&mut self, session: Session, image: VolumeImage) -> Result<()> {
        for (_, known) in &self.images {
            if known.image_id == image.image_id && known.pool.is_same_as(&image.pool)? {
                return Ok(());
            }
        }
        self.images.push((session, image));
        Ok(())
    }

    fn original(&self) -> Option<&(Session, VolumeImage)> {
        self.images.iter().find(|(_, image)| image.is_original() == Some(true))
    }

    fn has_mirrored_image(&self) -> Result<bool> {
        for (_, image) in &self.images {
            if image.pool.is_mirrored(&image.image_id)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn choose(&self) -> Result<Option<(Session, VolumeImage)>> {
        let images: Vec<_> = self.images.iter().map(|(_, image)| image).collect();
        Ok(original::choose(&images)?.map(|index| self.images[index].clone()))
    }
}

impl Sought<'_> {
    /// `at_origin` are the images in the origin's pools that claim to be the volume. `None` means that every place that
    /// must answer has answered.
    pub fn find(
        &self,
        session: &Session,
        origin: &Origin<'_>,
        at_origin: Vec<VolumeImage>,
    ) -> Result<Option<(Session, VolumeImage)>> {
        let images = at_origin.into_iter().map(|image| (session.clone(), image)).collect();
        let mut findings = Findings { images, ..Findings::default() };
        if findings.original().is_some() {
            return findings.choose();
        }
        let queries = self.plan(session, origin, &findings)?;
        self.run(session, &queries, &mut findings)?;

        let Some((found_in, image)) = findings.choose()? else {
            if let Some(failure) = findings.failure {
                return Err(failure);
            }
            if origin.history == PoolHistory::Gone {
                for query in queries.iter().filter(|query| query.sign.is_none()) {
                    ensure_all_open(&session.in_cluster(&query.cluster)?)?;
                }
            }
            return Ok(None);
        };
        self.ensure_may_stand_in(&image, origin, findings)?;
        Ok(Some((found_in, image)))
    }

    fn plan(&self, session: &Session, origin: &Origin<'_>, findings: &Findings) -> Result<Vec<Query>> {
        let (here, is_missing) = (session.cluster.id(), findings.images.is_empty());
        let (mut queries, mut signs_elsewhere) = (Vec::new(), Vec::new());
        for pool in origin.pools {
            for sign in Home::departures_from(pool)? {
                let cluster = sign.cluster()?;
                let is_here = session.cluster.answers_to(&cluster);
                if !is_here && session.is_lost(&cluster)? {
                    continue;
                }
                let list = if is_here { &mut queries } else { &mut signs_elsewhere };
                list.push(Query { cluster, sign: Some(sign), must_answer: true });
            }
        }

        if origin.history == PoolHistory::Intact {
            // A mirror carries no signs, and the other site's pool may have the same number.
            let has_signs = !queries.is_empty() || !signs_elsewhere.is_empty();
            if is_missing && (has_signs || are_mirrored(origin.pools)) {
                add_cluster(&mut queries, here, true);
            }
            for query in signs_elsewhere {
                let cluster = query.cluster.clone();
                queries.push(query);
                if is_missing {
                    add_cluster(&mut queries, &cluster, true);
                }
            }
            return Ok(queries);
        }

        // After a failover, the volumes that are here must be served while the other site is down.
        let is_failed_over = !is_missing && are_mirrored(origin.pools);
        add_cluster(&mut queries, here, !is_failed_over);
        queries.extend(signs_elsewhere);
        let mut related = session.mapped_clusters(self.cluster)?;
        related.push(self.cluster.clone());
        for cluster in related.iter().filter(|cluster| !session.cluster.answers_to(cluster)) {
            add_cluster(&mut queries, cluster, !is_failed_over);
        }
        // The mapping that a move needed may have been removed since.
        let has_copy = findings.images.iter().any(|(_, image)| image.is_original() == Some(false));
        if is_missing || (has_copy && !is_failed_over) {
            for cluster in session.listed_clusters()? {
                add_cluster(&mut queries, &cluster, origin.history == PoolHistory::Gone);
            }
        }
        Ok(queries)
    }

    fn run(&self, session: &Session, queries: &[Query], findings: &mut Findings) -> Result<()> {
        if !queries.is_empty() {
            step("looking for the volume in other pools");
        }
        // A cluster that is down costs one timeout, however many queries it has.
        let mut sessions = BTreeMap::new();
        // Twice, since a volume may pass from a pool that is yet to be asked into a pool that has been asked.
        for query in queries.iter().chain(queries) {
            if findings.original().is_some() {
                break;
            }
            // A mirrored volume cannot be moved, and its failover must not depend on unrelated pools.
            if query.sign.is_none() && findings.has_mirrored_image()? {
                continue;
            }
            let connected = sessions.entry(query.cluster.clone()).or_insert_with(|| session.in_cluster(&query.cluster));
            let answer = match (connected, &query.sign) {
                (Ok(session), Some(sign)) => self.ask_signed_pool(session, sign, findings),
                (Ok(session), None) => self.ask_cluster(session, findings),
                (Err(error), _) => Err(error.clone().about(format!("it may be in cluster \"{}\"", query.cluster))),
            };
            match answer {
                Err(error) if query.must_answer && findings.failure.is_none() => {
                    findings.failure = Some(error);
                    findings.failed_cluster_is_unknown = !session.listed_clusters()?.contains(&query.cluster);
                }
                Err(error) => tracing::debug!("{error}"),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// A copy is the volume only if its original is gone. A mirrored image has its original at the other site.
    fn ensure_may_stand_in(&self, image: &VolumeImage, origin: &Origin<'_>, findings: Findings) -> Result<()> {
        let is_copy = match (image.is_original(), &self.marker) {
            (Some(is_original), _) => !is_original,
            // Its record cannot tell, but a move has left a marker in the pool that the volume has left.
            (None, Some(marker)) if findings.failure.is_some() => presence::has_left(&image.pool, marker)?,
            (None, _) => false,
        };
        if !is_copy || image.pool.is_mirrored(&image.image_id)? {
            return Ok(());
        }
        if let Some(mut failure) = findings.failure {
            // The refusal concerns only this volume, and must not fail the listings that other volumes depend on.
            if findings.failed_cluster_is_unknown {
                failure = failure.with_kind(Kind::Precondition);
            }
            return Err(failure.about(format!("{image} is a copy, and its original may still exist")));
        }
        let mut pools = findings.signed_pools;
        pools.extend_from_slice(origin.pools);
        if image.has_moved() {
            pools.push(image.pool.clone());
        }
        original::ensure_original_is_gone(image, &pools)
    }

    /// For a volume whose ID leads to a cluster or pool that does not answer. That place may have the original, so no
    /// copy counts, unless it is mirrored. `None` proves nothing.
    pub fn find_without_origin(&self, backend: &Backend, secrets: &Secrets) -> Option<(Session, VolumeImage)> {
        for cluster in backend.config.mapped_clusters(self.cluster).ok()? {
            let Ok(session) = backend.connect_beside(&cluster, secrets) else { continue };
            let mut findings = Findings::default();
            if let Err(error) = self.ask_cluster(&session, &mut findings) {
                tracing::debug!("{error}");
            }
            if let Some(found) = findings.choose().ok().flatten().filter(|(_, image)| is_beyond_doubt(image)) {
                return Some(found);
            }
        }
        None
    }

    /// Does the same when the credentials or the config entry no longer reach the ID's pool.
    pub fn find_without_origin_pool(&self, session: &Session) -> Option<(Session, VolumeImage)> {
        let origin = Origin { pools: &[], history: PoolHistory::Replaced };
        self.find(session, &origin, Vec::new()).ok().flatten().filter(|(_, image)| is_beyond_doubt(image))
    }

    /// Looks only where a sign leads, so the result may be a copy.
    pub fn at(&self, session: &Session, sign: &Home) -> Result<Option<(Session, VolumeImage)>> {
        let mut findings = Findings::default();
        let answer = self.ask_signed_pool(&session.in_cluster(&sign.cluster()?)?, sign, &mut findings);
        match findings.choose()? {
            Some(found) => Ok(Some(found)),
            None => answer.map(|()| None),
        }
    }

    /// The images that earlier moves have left behind in this cluster.
    pub fn departed_in(&self, session: &Session) -> Result<Vec<VolumeImage>> {
        let mut all = self.in_pools(&session.all_pools()?).into_iter().collect::<Result<Vec<_>>>()?.concat();
        all.retain(|image| image.departure().is_some());
        Ok(all)
    }

    /// `session` is in the cluster that serves the sign's clusterID.
    fn ask_signed_pool(&self, session: &Session, sign: &Home, findings: &mut Findings) -> Result<()> {
        if let Some(pool) = sign.open(session)? {
            ensure!(
                !pool.is_closed(),
                Denied,
                "volumes have been moved to {sign}; give the Ceph user `profile rbd` on it"
            );
            findings.signed_pools.push(pool.clone());
            self.ask_pools(session, &[pool], findings)?;
        }
        // Otherwise a mapped cluster has answered in place of the cluster that the volumes went to.
        session.ensure_listed_or_lost(&sign.cluster()?)
    }

    fn ask_cluster(&self, session: &Session, findings: &mut Findings) -> Result<()> {
        self.ask_pools(session, &session.all_pools()?, findings)
    }

    /// What the other pools have is added to `findings` even if one pool fails.
    fn ask_pools(&self, session: &Session, pools: &[Pool], findings: &mut Findings) -> Result<()> {
        let (mut seen, mut outcome) = (Vec::new(), Ok(()));
        for answer in self.in_pools(pools) {
            match answer {
                Ok(images) => seen.extend(images),
                Err(error) => outcome = Err(error),
            }
        }
        for image in &seen {
            if image.is_where_its_id_leads() && (image.has_moved() || image.is_original() == Some(true)) {
                findings.add(session.within(image.pool.namespace()), image.clone())?;
            }
        }
        if findings.original().is_none()
            && let Some(image) = seen.iter().find(|image| cutover::is_underway(image))
        {
            let (session, volume) = cutover::finish(session, image)?;
            findings.add(session, volume)?;
        }
        outcome
    }

    fn in_pools(&self, pools: &[Pool]) -> Vec<Result<Vec<VolumeImage>>> {
        let read = |pool: &Pool| {
            let mut images = Vec::new();
            for (name, id) in self.names_in(pool)? {
                let Some(image) = VolumeImage::read(pool, &name, id)? else { continue };
                if image.record.is_some() && (self.is_it)(&image)? {
                    images.push(image);
                }
            }
            Ok(images)
        };
        parallel::map(pools.iter().collect(), POOLS_AT_ONCE, read)
    }

    fn names_in(&self, pool: &Pool) -> Result<Vec<(ImageName, ImageId)>> {
        Ok(if_readable(match self.naming {
            Naming::Known(name, generation) => {
                pool.images_named(&[name.clone(), name.tombstone(generation), name.departed(generation)])
            }
            Naming::Matching(matches) => pool
                .images()
                .filter(|listed| listed.as_ref().map_or(true, |(name, _)| matches(&name.original())))
                .collect(),
        })?)
    }
}

fn add_cluster(queries: &mut Vec<Query>, cluster: &ClusterId, must_answer: bool) {
    if !queries.iter().any(|query| query.sign.is_none() && query.cluster == *cluster) {
        queries.push(Query { cluster: cluster.clone(), sign: None, must_answer });
    }
}

/// All pools of the session's cluster, and of the configured clusters that the signs in `origin` name. With
/// `unsigned_cluster`, the signs may be incomplete, so that cluster and the clusters that it is mapped to are added.
pub fn pools_within_reach(
    session: &Session,
    origin: &[Pool],
    unsigned_cluster: Option<&ClusterId>,
) -> Result<Vec<Pool>> {
    let mut clusters = BTreeSet::new();
    for pool in origin.iter().filter(|pool| !pool.is_closed()) {
        for sign in Home::departures_from(pool)? {
            clusters.insert(sign.cluster()?);
        }
    }
    if let Some(cluster) = unsigned_cluster {
        clusters.extend(session.mapped_clusters(cluster)?);
        clusters.insert(cluster.clone());
    }
    let mut pools = session.all_pools()?;
    for cluster in session.listed_clusters()? {
        if clusters.contains(&cluster) && !session.cluster.answers_to(&cluster) {
            pools.extend(session.in_cluster(&cluster)?.all_pools()?);
        }
    }
    Ok(pools)
}

/// Whether any of the pools has mirroring enabled, and so may get volumes from another site.
pub fn are_mirrored(pools: &[Pool]) -> bool {
    pools.iter().any(|pool| pool.mirror_mode().is_ok_and(|mode| mode != Some(PoolMirrorMode::Disabled)))
}

/// Whether the image can be taken for the volume although some place has not answered.
pub fn is_beyond_doubt(image: &VolumeImage) -> bool {
    image.is_original() == Some(true) || image.pool.is_mirrored(&image.image_id).unwrap_or(false)
}

/// With the ID's pool its signs are gone too, so the volume may be in any pool for images.
fn ensure_all_open(session: &Session) -> Result<()> {
    // The pools are opened last, so that a pool which has just been created does not look unreadable.
    let statuses = session.cluster.pool_statuses()?;
    session.cluster.refresh_pools()?;
    let readable = session.all_pools()?;
    for status in statuses.iter().filter(|status| status.may_hold_images()) {
        let is_gone = || session.cluster.pool_number(&status.pool_name).is_ok_and(|number| number.is_none());
        ensure!(
            readable.iter().any(|pool| pool.number() == status.number() && !pool.is_closed()) || is_gone(),
            Denied,
            "its pool is gone, and it may have been moved to pool {} of cluster \"{}\", which these credentials may not \
             read; give the Ceph user `profile rbd` on that pool",
            status.pool_name,
            session.cluster.id()
        );
    }
    Ok(())
}
