//! From an ID to its image. "Not there" is said only when every place has answered.

use super::backend::Session;
use super::record::State;
use super::stored::{Entry, Stored};
use crate::ceph::{Image, Pool};
use crate::error::{Result, ensure, error};
use crate::id::{ImageName, ImageRef, Token, VolumeId};
use crate::legacy;
use crate::progress::step;

/// `None` for a string that names no volume of any driver that this one replaces.
pub fn parse_handle(text: &str) -> Result<Option<VolumeId>> {
    legacy::refuse_handle(text)?;
    VolumeId::parse(text)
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
                Some(record) => (record.id == *id && record.state != State::Discarded).then_some(stored),
                None => {
                    unrecorded.get_or_insert(stored);
                    None
                }
            })
        })?;
        match (found, unrecorded) {
            (None, Some(stored)) => {
                step(format_args!("looking for data in {stored}, which has no record"));
                Ok(Image::peek(&stored.pool, &stored.image_id)?.has_data(false)?.then_some(stored))
            }
            (found, _) => Ok(found),
        }
    }

    pub fn live_volume(&self, id: &VolumeId) -> Result<Stored> {
        let stored = self.volume(id)?.ok_or_else(|| error!(NotFound, "volume {id} does not exist"))?;
        stored.ensure_not_deleted()?;
        Ok(stored)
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

fn resolve(pool: &Pool, image: &ImageRef) -> Result<Option<ImageName>> {
    if let ImageRef::Name(name) = image {
        return Ok(Some(name.clone()));
    }
    step(format_args!("listing the images of pool {pool}"));
    let mut after = String::new();
    loop {
        let mut page = pool.images_after(&after)?;
        if let Some((name, _)) = page.iter().find(|(name, _)| ImageRef::digest_of(name) == *image) {
            return ImageName::new(name).map(Some);
        }
        let Some((last, _)) = page.pop() else { return Ok(None) };
        after = last;
    }
}
