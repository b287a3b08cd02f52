//! A clone's ancestors and a parent's clones, and the order in which they may be flattened.
//!
//! Whoever maps a clone learns its chain of parents once. After a parent's flatten, it would go on reading from a
//! grandparent that RBD is then free to remove. So an image is flattened only while it has no clones, and gets none
//! meanwhile: a flatten is queued and then looks for clones, and a clone is made and then looks at the queue.

use rustix::io::Errno;

use crate::ceph::{Features, Image, ImageId, Pool, Relative};
use crate::error::{Result, bail, ensure};
use crate::store::flatten_queue;
use crate::store::volume::image::VolumeImage;

pub const MAX_ANCESTORS: usize = 16;

pub fn clones_in_the_way(image: &VolumeImage) -> Result<Vec<Relative>> {
    let (mut opened, mut clones) = (image.peek()?, Vec::new());
    for snapshot in opened.snapshots()? {
        match opened.select(&snapshot).and_then(|()| opened.children()) {
            Err(cause) if cause.errno == Errno::NOENT => bail!(Busy, "the clones of {image} are changing; retry"),
            listed => clones.extend(listed?),
        }
    }
    Ok(clones)
}

/// Without deep-flatten, which ceph-csi's clones may lack, the snapshots would keep the parent.
pub fn can_be_flattened(image: &VolumeImage) -> Result<bool> {
    Ok(image.header.features.contains(Features::DEEP_FLATTEN) || !image.pool.has_snapshots(&image.image_id)?)
}

pub fn ensure_not_being_flattened(image: &VolumeImage) -> Result<()> {
    let is_queued = image.header.parent_pool.is_some() && is_queued_for_flatten(image)?;
    ensure!(!is_queued, Busy, "{image} is being flattened, and can be cloned after that; retry");
    Ok(())
}

/// For a reader that has opened the image, and would go on looking for data in a parent that may be gone.
pub fn ensure_parent_is_kept(image: &VolumeImage) -> Result<()> {
    if image.header.parent_pool.is_some() {
        // The queue first: a flatten lets go of the parent before it clears the link, and leaves the queue last.
        let is_queued = is_queued_for_flatten(image)?;
        let has_parent = image.pool.header(&image.image_id, &[])?.is_some_and(|now| now.parent_pool.is_some());
        ensure!(has_parent && !is_queued, Busy, "{image} is being flattened; retry");
    }
    Ok(())
}

/// The snapshots that a clone reads from: the pool, the image and the snapshot's number for each of its ancestors.
pub struct AncestorSnapshots(Vec<(Pool, ImageId, u64)>);

impl AncestorSnapshots {
    /// Call it before opening the image. A chain only gets shorter, so the list then has every ancestor that librbd uses.
    pub fn of(image: &VolumeImage) -> Result<Self> {
        let mut ancestors = Vec::new();
        let mut link = image.pool.parent_snapshot(&image.image_id)?;
        while let Some((pool, parent, number)) = link {
            link = pool.parent_snapshot(&parent)?;
            ancestors.push((pool, parent, number));
        }
        Ok(Self(ancestors))
    }

    /// Call it after reading. `rbd flatten` on the image or on an ancestor lets Ceph remove these snapshots.
    pub fn ensure_intact(&self, image: &VolumeImage) -> Result<()> {
        for (pool, parent, number) in &self.0 {
            let is_intact = pool.is_snapshot_intact(parent, *number)?;
            ensure!(is_intact, Busy, "{image} or an ancestor was flattened while the image was being read; retry");
        }
        Ok(())
    }
}

pub fn is_queued_for_flatten(image: &VolumeImage) -> Result<bool> {
    Ok(flatten_queue::list(&image.pool)?.contains(&image.image_id))
}

/// Nearest first, those in the trash too.
pub fn ancestors(opened: &Image) -> Result<Vec<Relative>> {
    let (mut all, mut next) = (Vec::new(), opened.parent()?);
    while let Some(ancestor) = next {
        let has_parent = ancestor.pool.header(&ancestor.id, &[])?.is_some_and(|header| header.parent_pool.is_some());
        next = if has_parent { Image::peek(&ancestor.pool, &ancestor.id)?.parent()? } else { None };
        all.push(ancestor);
    }
    Ok(all)
}
