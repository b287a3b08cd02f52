//! Finds a volume's temporary parent in a large trash without listing that for each delete.
//!
//! A clone names its parent. Only one that has been flattened does not, and for it an earlier listing stands in.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::ceph::{ImageId, TrashEntry};
use crate::error::Result;
use crate::id::{ClusterId, ImageName, Namespace, PoolNumber};
use crate::resolve::Located;
use crate::store::VolumeImage;

/// A smaller trash is read in one request.
const LARGE: usize = 256;
const LIFETIME: Duration = Duration::from_secs(60);

type Place = (ClusterId, PoolNumber, Namespace);

struct Listing {
    taken: Instant,
    temporary_parents: Vec<(ImageName, ImageId)>,
}

#[derive(Default)]
pub struct TrashIndex(Mutex<HashMap<Place, Listing>>);

impl TrashIndex {
    /// The entries that have the located image's name or its temporary parent's. `current` is that image, if it is not
    /// in the trash itself.
    pub fn entries(&self, located: &Located, current: Option<&VolumeImage>) -> Result<Vec<TrashEntry>> {
        let (pool, temp_name) = (&located.pool, located.temp_name()?);
        let place = (pool.cluster().id().clone(), pool.number(), pool.namespace().clone());
        let mut entries = Vec::new();
        if let Some((image, mut ids)) = current.zip(self.listed(&place, &temp_name)) {
            ids.extend(pool.parent_snapshot(&image.image_id)?.map(|(_, id, _)| id));
            ids.extend(located.journal.as_ref().and_then(|journal| journal.image_id()));
            ids.sort();
            ids.dedup();
            for id in &ids {
                entries.extend(pool.trash_entry(id)?);
            }
        } else {
            let taken = Instant::now();
            entries = pool.trash()?;
            if entries.len() > LARGE {
                let parents = entries.iter().filter(|entry| entry.name.as_str().ends_with("-temp"));
                let temporary_parents = parents.map(|entry| (entry.name.clone(), entry.id.clone())).collect();
                self.0.lock().insert(place, Listing { taken, temporary_parents });
            }
        }
        entries.retain(|entry| entry.name == located.name || entry.name == temp_name);
        Ok(entries)
    }

    fn listed(&self, place: &Place, name: &ImageName) -> Option<Vec<ImageId>> {
        let mut listings = self.0.lock();
        listings.retain(|_, listing| listing.taken.elapsed() < LIFETIME);
        let namesakes = listings.get(place)?.temporary_parents.iter().filter(|(listed, _)| listed == name);
        Some(namesakes.map(|(_, id)| id.clone()).collect())
    }
}
