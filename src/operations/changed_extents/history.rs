//! Two snapshots as two points in the life of one image, which is all that librbd can compare.
//!
//! A snapshot of ceph-csi's is a clone. Until it is flattened, RBD keeps the volume's snapshot that it was made from.

use crate::ceph::{Extent, Image, ImageId, Pool, RbdSnapshot};
use crate::error::{Result, ensure, error};
use crate::id::Reference;
use crate::store::snapshot::chain;
use crate::store::{FoundSnapshot, VolumeImage};

pub struct History {
    image: VolumeImage,
    /// At the later snapshot.
    opened: Image,
    since: RbdSnapshot,
    is_empty: bool,
}

impl History {
    pub fn between(base: &FoundSnapshot, target: &FoundSnapshot) -> Result<Option<Self>> {
        let is_one_volume = match (base.describe()?.source, target.describe()?.source) {
            (Reference::CephCsi(one), Reference::CephCsi(other)) => one.is_for_same_image(&other),
            (one, other) => one == other,
        };
        let points = origin(base)?.zip(origin(target)?);
        let points = points
            .filter(|((pool, id, _), (other_pool, other, _))| pool.number() == other_pool.number() && id == other);
        let Some(((_, _, earlier), (pool, id, later))) = points else {
            return if is_one_volume {
                Ok(None)
            } else {
                Err(error!(Invalid, "the two snapshots must be of one volume"))
            };
        };
        ensure!(earlier <= later, Invalid, "the base snapshot is later than the target; swap them");
        let changing = || error!(Busy, "a snapshot is being flattened or removed; retry");
        let image = VolumeImage::read(&pool, &target.holder.name, id)?.ok_or_else(changing)?;
        let mut opened = image.peek()?;
        let snapshots = opened.snapshots()?;
        let numbered = |number| snapshots.iter().find(|snapshot| snapshot.number == number).ok_or_else(changing);
        opened.select(numbered(later)?)?;
        let history = Self { image, opened, since: numbered(earlier)?.clone(), is_empty: earlier == later };
        Ok((history.is_empty || history.since.can_start_a_diff()).then_some(history))
    }

    /// Where there may be changes.
    pub fn footprint(&self) -> Result<Vec<Extent>> {
        Ok(if self.is_empty { Vec::new() } else { self.opened.footprint_since(&self.since)? })
    }

    pub fn changed(&self, within: Extent) -> Result<Vec<Extent>> {
        let extents = self.opened.changed(&self.since, within)?;
        chain::ensure_parent_is_kept(&self.image).map(|()| extents)
    }
}

/// The volume's image, and the number of its snapshot.
fn origin(FoundSnapshot { holder, record, rbd, .. }: &FoundSnapshot) -> Result<Option<(Pool, ImageId, u64)>> {
    match record.handle {
        Some(_) => Ok(holder.pool.parent_snapshot(&holder.image_id)?),
        None => Ok(Some((holder.pool.clone(), holder.image_id.clone(), rbd.number))),
    }
}
