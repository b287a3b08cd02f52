//! How a search recognises a volume in any pool.

use crate::ceph::{ImageId, Pool, if_readable};
use crate::error::Result;
use crate::id::{ClusterId, Generation, ImageName, ImageRef, VolumeId};
use crate::parallel;
use crate::store::VolumeImage;
use crate::store::markers::key::MarkerKey;

const POOLS_AT_ONCE: usize = 8;

type RecordTest<'a> = Box<dyn Fn(&VolumeImage) -> Result<bool> + Sync + 'a>;

/// Describes the volume that a search looks for.
pub struct WantedVolume<'a> {
    /// The cluster that the volume's ID or handle names.
    pub cluster: &'a ClusterId,
    pub names: NamePattern<'a>,
    pub marker_key: Option<MarkerKey>,
    /// Says whether an image has the volume's record. It is called only for an image with a record and a matching name.
    pub has_wanted_record: RecordTest<'a>,
}

/// The names that the volume's image can have.
pub enum NamePattern<'a> {
    /// This name, the name of its tombstone, or the name that the source of a move gets.
    Exact(&'a ImageName, Generation),
    /// Any name that passes this test. If an ID has only a part or a digest of the name, each pool must be listed.
    Matching(Box<dyn Fn(&ImageName) -> bool + Sync + 'a>),
}

impl<'a> WantedVolume<'a> {
    pub fn with_id(id: &'a VolumeId) -> Self {
        let names = match &id.image {
            ImageRef::Name(name) => NamePattern::Exact(name, id.token.generation),
            ImageRef::Digest(_) => NamePattern::Matching(Box::new(|name| id.image.names(name))),
        };
        Self {
            cluster: &id.cluster,
            names,
            marker_key: Some(MarkerKey::of_id(id)),
            has_wanted_record: Box::new(|image| Ok(image.own_record()?.id == *id)),
        }
    }

    /// Returns, for each pool, the images that have the volume's record.
    pub fn read_pools(&self, pools: &[Pool]) -> Vec<Result<Vec<VolumeImage>>> {
        parallel::map(pools.iter().collect(), POOLS_AT_ONCE, |pool| self.read_pool(pool))
    }

    fn read_pool(&self, pool: &Pool) -> Result<Vec<VolumeImage>> {
        let mut images = Vec::new();
        for (name, id) in self.matching_names(pool)? {
            let Some(image) = VolumeImage::read(pool, &name, id)? else { continue };
            if image.record.is_some() && (self.has_wanted_record)(&image)? {
                images.push(image);
            }
        }
        Ok(images)
    }

    /// Lists the images whose names match. The list is empty if the Ceph user may not read the pool.
    fn matching_names(&self, pool: &Pool) -> Result<Vec<(ImageName, ImageId)>> {
        let listed = match &self.names {
            NamePattern::Exact(name, generation) => {
                pool.images_named(&[(*name).clone(), name.tombstone(*generation), name.migration_source(*generation)])
            }
            NamePattern::Matching(matches) => {
                let matches_or_failed = pool.images().filter(|listed| match listed {
                    Ok((name, _)) => matches(&name.original()),
                    Err(_) => true,
                });
                matches_or_failed.collect()
            }
        };
        Ok(if_readable(listed)?)
    }
}
