//! Finds a volume that is no longer where its ID leads.
//!
//! Every pool of the cluster is asked for its name, and only an image whose record says that it is at home there counts.
//! So a backup of the same name is never taken for the volume, and the pool that it has left can be deleted. While that
//! pool exists, its signs say where volumes have gone: those places are asked first, and must answer.

use super::home::Home;
use super::image::VolumeImage;
use super::landing;
use crate::ceph::{ImageId, Pool, PoolMirrorMode, if_readable};
use crate::config::Secrets;
use crate::error::{Result, ensure};
use crate::id::{ClusterId, Generation, ImageName};
use crate::parallel;
use crate::progress::step;
use crate::session::{Backend, Session};

const POOLS_AT_ONCE: usize = 8;

pub struct Sought<'a> {
    /// The one that its ID names.
    pub cluster: &'a ClusterId,
    pub naming: Naming<'a>,
    pub is_it: &'a (dyn Fn(&VolumeImage) -> Result<bool> + Sync),
}

pub enum Naming<'a> {
    Known(&'a ImageName, Generation),
    /// For an ID that holds only a part or a digest of the name, so that the pools must be listed.
    Matching(&'a (dyn Fn(&ImageName) -> bool + Sync)),
}

/// The pools that the ID leads to, in which the volume is not.
pub struct Origin<'a> {
    pub pools: &'a [Pool],
    /// One of them is the very pool that the ID was issued in, and so has all the signs.
    pub is_intact: bool,
}

impl Sought<'_> {
    /// `None` is certain.
    pub fn find(&self, session: &Session, origin: &Origin<'_>) -> Result<Option<(Session, VolumeImage)>> {
        let signs = origin.pools.iter().map(Home::departures_from).collect::<Result<Vec<_>>>()?.concat();
        // A mirror carries no signs, and the other site's pool may have the same number.
        let is_unmirrored = |pool: &Pool| pool.mirror_mode().is_ok_and(|mode| mode == Some(PoolMirrorMode::Disabled));
        if origin.is_intact && signs.is_empty() && origin.pools.iter().all(is_unmirrored) {
            return Ok(None);
        }
        step("looking for the volume in other pools");
        let (near, far): (Vec<_>, Vec<_>) =
            signs.iter().partition(|sign| sign.cluster().is_ok_and(|cluster| session.cluster.answers_to(&cluster)));
        let mut others: Vec<ClusterId> = far.into_iter().map(Home::cluster).collect::<Result<_>>()?;
        if !origin.is_intact {
            others.extend(session.mapped_clusters(self.cluster)?.into_iter().chain([self.cluster.clone()]));
        }
        others.retain(|cluster| !session.cluster.answers_to(cluster));
        others.sort();
        others.dedup();
        let clusters = || [session.cluster.id()].into_iter().chain(&others).map(|cluster| session.in_cluster(cluster));

        // Twice, since a volume may pass from a pool that is yet to be asked into one that has been.
        for _ in 0..2 {
            let in_signed = near.iter().map(|sign| self.at(session, sign));
            if let Some(found) = first_found(in_signed.chain(clusters().map(|session| self.in_cluster(&session?))))? {
                return Ok(Some(found));
            }
        }
        if origin.pools.is_empty() {
            clusters().try_for_each(|session| ensure_all_open(&session?))?;
        }
        Ok(None)
    }

    /// The volume, if `image` is only a backup of it. Where that cannot be told, an image that is not known to be a copy counts.
    pub fn find_instead_of(&self, session: &Session, image: &VolumeImage) -> Result<Option<(Session, VolumeImage)>> {
        if !image.may_be_a_backup()? {
            return Ok(None);
        }
        match first_found(Home::departures_from(&image.pool)?.iter().map(|sign| self.at(session, sign))) {
            Err(_) if image.is_original().is_none() => Ok(None),
            found => found,
        }
    }

    /// For a volume whose ID names a cluster that does not answer. `None` proves nothing.
    pub fn find_without_origin(&self, backend: &Backend, secrets: &Secrets) -> Option<(Session, VolumeImage)> {
        let look = |cluster| self.in_cluster(&backend.connect_beside(cluster, secrets).ok()?).ok()?;
        backend.config.mapped_clusters(self.cluster).ok()?.iter().find_map(look)
    }

    /// Only where a sign leads.
    pub fn at(&self, session: &Session, sign: &Home) -> Result<Option<(Session, VolumeImage)>> {
        let Some(pool) = sign.open(session)? else { return Ok(None) };
        ensure!(!pool.is_closed(), Denied, "volumes have been moved to {sign}; give the Ceph user `profile rbd` on it");
        self.among(&session.in_cluster(&sign.cluster()?)?, &[pool])
    }

    /// The images that earlier moves have left behind in this cluster.
    pub fn departed_in(&self, session: &Session) -> Result<Vec<VolumeImage>> {
        let mut all = self.in_pools(&session.all_pools()?).into_iter().collect::<Result<Vec<_>>>()?.concat();
        all.retain(|image| image.departure().is_some());
        Ok(all)
    }

    fn in_cluster(&self, session: &Session) -> Result<Option<(Session, VolumeImage)>> {
        self.among(session, &session.all_pools()?)
    }

    fn among(&self, session: &Session, pools: &[Pool]) -> Result<Option<(Session, VolumeImage)>> {
        let (mut seen, mut failure) = (Vec::new(), Ok(None));
        for found in self.in_pools(pools) {
            seen.extend(found.unwrap_or_else(|error| {
                failure = Err(error);
                Vec::new()
            }));
        }
        let is_volume = |image: &&VolumeImage| image.has_moved() && image.is_where_its_id_leads();
        if let Some(image) = seen.iter().find(is_volume) {
            return Ok(Some((session.within(image.pool.namespace()), image.clone())));
        }
        match seen.iter().find(|image| landing::is_underway(image)) {
            Some(image) => landing::finish(session, image).map(Some),
            None => failure,
        }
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

/// A place that has not answered matters only if no other has the volume.
fn first_found<T>(answers: impl Iterator<Item = Result<Option<T>>>) -> Result<Option<T>> {
    let mut outcome = Ok(None);
    for answer in answers {
        match answer {
            Ok(Some(found)) => return Ok(Some(found)),
            missed => outcome = outcome.and(missed),
        }
    }
    outcome
}

/// With the ID's pool its signs are gone too, so the volume may be in any pool for images.
fn ensure_all_open(session: &Session) -> Result<()> {
    let readable = session.all_pools()?;
    for status in session.cluster.pool_statuses()?.iter().filter(|status| status.may_hold_images()) {
        let is_gone = || session.cluster.pool_number(&status.pool_name).is_ok_and(|number| number.is_none());
        ensure!(
            readable.iter().any(|pool| pool.number() == status.number() && !pool.is_closed()) || is_gone(),
            Denied,
            "its pool is gone, and it may have been moved to pool {}, which these credentials may not read; let them",
            status.pool_name
        );
    }
    Ok(())
}
