//! Finds a volume's temporary parent in a large trash, without listing the whole trash for each delete.
//!
//! A clone names its parent, so the parent's trash entry can be read directly. A clone that has been flattened names no
//! parent. Its temporary parent is looked up in a recent listing of the trash, which this module caches.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::ceph::{ImageId, Pool, TrashEntry};
use crate::error::Result;
use crate::id::{ClusterId, ImageName, Namespace, PoolNumber};
use crate::resolve::Located;
use crate::store::VolumeImage;

/// A listing is cached only if the trash has more entries than this. A smaller trash is read in one request.
const LARGE_TRASH_ENTRIES: usize = 256;
/// How long a cached listing is used.
const LIFETIME: Duration = Duration::from_secs(60);

type PoolKey = (ClusterId, PoolNumber, Namespace);

struct CachedListing {
    taken: Instant,
    temporary_parents: Vec<(ImageName, ImageId)>,
}

/// The cached listings of large trashes, by pool and namespace.
#[derive(Default)]
pub struct TrashIndex(Mutex<HashMap<PoolKey, CachedListing>>);

impl TrashIndex {
    /// Returns the trash entries that have the name of the located image or of its temporary parent. `current` is the
    /// located image, if that exists outside the trash.
    pub fn entries(&self, located: &Located, current: Option<&VolumeImage>) -> Result<Vec<TrashEntry>> {
        let pool = &located.pool;
        let temp_name = located.temp_name()?;
        let key = (pool.cluster().id().clone(), pool.number(), pool.namespace().clone());

        let mut entries = match (current, self.cached_ids(&key, &temp_name)) {
            (Some(image), Some(cached_ids)) => read_entries_by_id(located, image, cached_ids)?,
            _ => self.list_and_cache(pool, key)?,
        };
        entries.retain(|entry| entry.name == located.name || entry.name == temp_name);
        Ok(entries)
    }

    /// Lists the whole trash. If the trash is large, its temporary parents are cached.
    fn list_and_cache(&self, pool: &Pool, key: PoolKey) -> Result<Vec<TrashEntry>> {
        let taken = Instant::now();
        let entries = pool.trash()?;
        if entries.len() > LARGE_TRASH_ENTRIES {
            let parents = entries.iter().filter(|entry| entry.name.as_str().ends_with("-temp"));
            let temporary_parents = parents.map(|entry| (entry.name.clone(), entry.id.clone())).collect();
            self.0.lock().insert(key, CachedListing { taken, temporary_parents });
        }
        Ok(entries)
    }

    /// Returns the IDs of the cached temporary parents that have this name, or `None` if the pool has no recent
    /// listing.
    fn cached_ids(&self, key: &PoolKey, name: &ImageName) -> Option<Vec<ImageId>> {
        let mut listings = self.0.lock();
        listings.retain(|_, listing| listing.taken.elapsed() < LIFETIME);
        let matching = listings.get(key)?.temporary_parents.iter().filter(|(listed, _)| listed == name);
        Some(matching.map(|(_, id)| id.clone()).collect())
    }
}

/// Reads the trash entries of `ids`, of the image's parent, and of the image ID that ceph-csi's journal has.
fn read_entries_by_id(located: &Located, image: &VolumeImage, mut ids: Vec<ImageId>) -> Result<Vec<TrashEntry>> {
    if let Some((_, parent_id, _)) = located.pool.parent_snapshot(&image.image_id)? {
        ids.push(parent_id);
    }
    if let Some(journal) = &located.journal
        && let Some(journaled_id) = journal.image_id()
    {
        ids.push(journaled_id);
    }
    ids.sort();
    ids.dedup();

    let mut entries = Vec::new();
    for id in &ids {
        if let Some(entry) = located.pool.trash_entry(id)? {
            entries.push(entry);
        }
    }
    Ok(entries)
}
