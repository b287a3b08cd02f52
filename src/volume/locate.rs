//! From an ID to its image. "Not there" is said only when every place has answered.

use super::record::{Record, State};
use super::stored::{Entry, Stored};
use super::{Backend, Context, Session};
use crate::ceph::{NameLock, Pool};
use crate::config::Secrets;
use crate::error::{Result, ensure, error};
use crate::id::{Generation, ImageName, ImageRef, PoolName, Token, VolumeId};
use crate::legacy::VolumeRef;

use crate::progress::step;

/// An ID for an image that this driver did not name.
pub fn id_for_existing(pool: &Pool, name: &ImageName, generation: Generation) -> Result<VolumeId> {
    let cluster = pool.cluster().id();
    let image = match VolumeId::check_room(cluster, name) {
        Ok(()) if !name.as_str().starts_with("sha256:") => ImageRef::Name(name.clone()),
        _ => ImageRef::digest_of(name.as_str()),
    };
    Ok(VolumeId::new(
        cluster.clone(),
        (pool.number(), &PoolName::new(pool.name())?),
        pool.namespace(),
        image,
        generation,
    ))
}

impl Backend {
    /// `None` unless the attributes declare a static volume. An ID of ours wins over them.
    pub fn static_volume(
        &self,
        handle: &str,
        context: &Context,
        secrets: &Secrets,
    ) -> Result<Option<(Session, Stored)>> {
        let (name, (cluster, pool)) = match (VolumeRef::parse(handle), context.static_location()?) {
            (Ok(Some(VolumeRef::Own(_))), _) | (_, None) => return Ok(None),
            (Ok(Some(VolumeRef::Legacy(legacy))), Some(place)) if legacy.in_tree_image().is_some() => {
                (context.image_name().unwrap_or(handle), place)
            }
            (_, Some(place)) => (handle, place),
        };
        let name = ImageName::new(name).map_err(|fault| fault.about("the handle of a static volume"))?;
        let session = self.connect(&self.config.static_cluster(&cluster)?, secrets)?;
        context.check_namespace(&session.access.cluster.namespace)?;
        session.image(&pool, &name).map(|stored| Some((session, stored)))
    }
}

impl Stored {
    /// Takes the lock on the name of the image that `id` has led to, and reads it again.
    pub(super) fn locked(&self, id: &VolumeId) -> Result<Option<(NameLock, Self)>> {
        let lock = NameLock::take(&self.pool, self.name.original().as_str())?;
        Ok(holder_in(&self.pool, id)?.map(|stored| (lock, stored)))
    }

    /// A copy in a pool that its ID does not lead to is not the volume.
    pub fn is_where_its_id_leads(&self) -> bool {
        self.record.as_ref().is_some_and(|Record { id, .. }| {
            id.cluster == *self.pool.cluster().id()
                && (id.token.matches_pool(self.pool.name()) || id.token.pool_number == self.pool.number())
        })
    }
}

impl Session {
    /// The image whose record has this ID, in any state. Failing that, an image of the right
    /// name that holds data but has lost its record, as `rbd export` and `import` make it do.
    pub fn volume(&self, id: &VolumeId) -> Result<Option<Stored>> {
        let mut unrecorded = None;
        let found = self.search(&id.token, |pool| {
            let Some(name) = resolve(pool, &id.image)? else { return Ok(None) };
            let Some(stored) = Entry::read(pool, &name)?.into_image() else { return Ok(None) };
            Ok(match &stored.record {
                Some(record) => {
                    (record.id == *id && matches!(record.state, State::Live | State::Deleted)).then_some(stored)
                }
                None => {
                    unrecorded.get_or_insert(stored);
                    None
                }
            })
        })?;
        match (found, unrecorded) {
            (None, Some(stored)) => {
                step(format_args!("looking for data in {stored}, which has no record"));
                Ok(stored.peek()?.has_data(false)?.then_some(stored))
            }
            (found, _) => Ok(found),
        }
    }

    pub fn live_volume(&self, id: &VolumeId) -> Result<Stored> {
        let stored = self.volume(id)?.ok_or_else(|| error!(NotFound, "volume {id} does not exist"))?;
        stored.ensure_not_deleted()?;
        Ok(stored)
    }

    /// A static volume's image.
    pub fn image(&self, pool: &PoolName, name: &ImageName) -> Result<Stored> {
        let entry = self.pool(pool)?.map(|pool| Entry::read(&pool, name)).transpose()?;
        entry
            .and_then(Entry::into_image)
            .ok_or_else(|| error!(NotFound, "image {pool}/{name} does not exist in cluster \"{}\"", self.cluster.id()))
    }

    /// The image that has the volume's snapshots: its own, or its tombstone.
    pub fn holder(&self, id: &VolumeId) -> Result<Option<Stored>> {
        self.search(&id.token, |pool| holder_in(pool, id))
    }

    /// The same, read under the lock on the volume's name, which also covers its tombstone.
    pub fn locked_holder(&self, id: &VolumeId) -> Result<Option<(NameLock, Stored)>> {
        self.holder(id)?.map_or(Ok(None), |found| found.locked(id))
    }

    /// Tries the pools that the token may mean, and again if a fresh list of pools has others.
    pub fn search<T>(&self, token: &Token, mut look: impl FnMut(&Pool) -> Result<Option<T>>) -> Result<Option<T>> {
        let mut tried = Vec::new();
        for refresh in [false, true] {
            if refresh {
                step("asking the monitors for the list of pools");
                self.cluster.refresh_pools()?;
            }
            for pool in self.pools_for(token)? {
                if !tried.contains(&pool.number()) {
                    tried.push(pool.number());
                    if let Some(found) = look(&pool)? {
                        return Ok(Some(found));
                    }
                }
            }
        }
        Ok(None)
    }

    /// By name first, which survives a failover, then by number, which survives a rename.
    pub fn pools_for(&self, token: &Token) -> Result<Vec<Pool>> {
        let config = &self.access.cluster;
        ensure!(
            token.matches_namespace(&config.namespace),
            Precondition,
            "the ID was issued for another radosNamespace than {:?}, which clusterID \"{}\" has now; restore the config",
            config.namespace.as_str(),
            config.id
        );
        let mut pools = Vec::new();
        for name in self.cluster.pool_names()?.iter().filter(|name| token.matches_pool(name)) {
            pools.extend(Pool::by_name(&self.cluster, name, &config.namespace)?);
        }
        if pools.iter().all(|pool| pool.number() != token.pool_number) {
            pools.extend(Pool::by_number(&self.cluster, token.pool_number, &config.namespace)?);
        }
        Ok(pools)
    }
}

fn holder_in(pool: &Pool, id: &VolumeId) -> Result<Option<Stored>> {
    let Some(name) = resolve(pool, &id.image)? else { return Ok(None) };
    // In the order of the rename, so that one under way cannot slip between the two.
    for name in [&name, &name.tombstone(id.token.generation)] {
        let stored = Entry::read(pool, name)?.into_image();
        if stored.as_ref().and_then(|stored| stored.record.as_ref()).is_some_and(|record| record.id == *id) {
            return Ok(stored);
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
