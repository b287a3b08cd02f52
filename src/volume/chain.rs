//! Keeps every image within what krbd can map: 16 ancestors and 510 snapshots, counting those
//! that RBD keeps out of sight for clones. Flattening starts at a soft limit, and new work waits
//! for it at a hard one.

use rustix::io::Errno;

use super::{Session, Stored, Volumes};
use crate::ceph::{Features, Image, RbdSnapshot, Relative, SnapshotKind};
use crate::error::{Result, bail, ensure};
use crate::legacy;
use crate::progress::step;
use crate::snapshot::remove_snapshots;

pub const MAX_ANCESTORS: usize = 16;
const MAX_OWN_SNAPSHOTS: usize = 500;
/// Leaves room for a mirror's snapshots.
const MAX_ALL_SNAPSHOTS: usize = 505;
/// How many hidden snapshots one call queues the clones of.
const FLATTEN_BATCH: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct ChainLimits {
    pub soft_depth: usize,
    pub hard_depth: usize,
    pub soft_snapshots: usize,
    pub hard_snapshots: usize,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Purpose {
    Snapshot,
    Clone,
}

impl Volumes {
    /// Call it under the volume's lock, before adding a snapshot.
    pub fn make_room(&self, session: &Session, stored: &Stored, purpose: Purpose) -> Result<()> {
        self.background.look_after(session, &stored.pool);
        if stored.is_bare()? {
            return Ok(());
        }
        let mut image = stored.peek()?;
        stored.ensure_not_secondary(&image)?;
        let snapshots = image.snapshots()?;
        let mut hidden: Vec<&RbdSnapshot> =
            snapshots.iter().filter(|snapshot| snapshot.kind == SnapshotKind::Trashed).collect();
        let (total, limits) = (snapshots.len(), self.settings.chain);
        ensure!(
            purpose == Purpose::Clone || total - hidden.len() < MAX_OWN_SNAPSHOTS,
            Exhausted,
            "{stored} has {MAX_OWN_SNAPSHOTS} snapshots, and krbd could not map it with many more; delete some"
        );

        let surplus = (total + 1).saturating_sub(limits.soft_snapshots).min(FLATTEN_BATCH);
        if total >= limits.hard_snapshots && !hidden.is_empty() {
            // The oldest have had their chance, and may be stuck.
            let offset = getrandom::u32().unwrap_or(0) as usize % hidden.len();
            hidden.rotate_left(offset);
        }
        let mut freeing = 0;
        for snapshot in hidden {
            if freeing >= surplus {
                break;
            }
            freeing += usize::from(self.free(session, stored, &mut image, snapshot)?);
        }
        ensure!(
            freeing == 0 || total < limits.hard_snapshots,
            Busy,
            "{stored} has {total} snapshots, counting those kept for clones; these are being flattened, so retry"
        );
        ensure!(
            total < MAX_ALL_SNAPSHOTS,
            Exhausted,
            "{stored} has {total} snapshots, and krbd could not map it with many more; delete some, or flatten its clones"
        );
        Ok(())
    }

    /// Says whether the hidden snapshot is on its way out. A clone made by hand is not touched.
    fn free(&self, session: &Session, stored: &Stored, image: &mut Image, snapshot: &RbdSnapshot) -> Result<bool> {
        let children = match image.select(snapshot).and_then(|()| image.children()) {
            // A flatten or a purge is removing it at this moment.
            Err(cause) if cause.errno == Errno::NOENT => return Ok(true),
            listed => listed?,
        };
        if children.is_empty() {
            remove_snapshots(stored, |found| found.number == snapshot.number)?;
        }
        self.flatten_all(session, &children)
    }

    /// Queues the images, or first their own clones where those are in the way. Says whether
    /// all of them will get flattened.
    fn flatten_all(&self, session: &Session, images: &[Relative]) -> Result<bool> {
        for image in images {
            let Some(stored) = Stored::read(&image.pool, &image.name, image.id.clone())? else {
                return Ok(false);
            };
            if !(stored.record.is_some() || legacy::is_image_name(&stored.name)) || !stored.can_be_flattened()? {
                return Ok(false);
            }
            let clones = stored.clones_in_the_way()?;
            if clones.is_empty() {
                self.background.flatten(session, &stored)?;
            } else if !self.flatten_all(session, &clones)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Queues the image, or first its clones. Says whether it can be flattened at all.
    pub fn flatten(&self, session: &Session, stored: &Stored) -> Result<bool> {
        self.flatten_all(
            session,
            &[Relative { pool: stored.pool.clone(), id: stored.image_id.clone(), name: stored.name.clone() }],
        )
    }

    /// Call it before cloning `parent`, which `image` is. Says whether the clone is to be flattened.
    pub(super) fn limit_depth(&self, session: &Session, parent: &Stored, image: &Image) -> Result<bool> {
        self.background.look_after(session, &parent.pool);
        parent.ensure_not_being_flattened()?;
        step(format_args!("counting the ancestors of {parent}"));
        let depth = ancestors(image)?.len() + 1;
        if depth > self.settings.chain.hard_depth {
            let subject = format!("a clone of {parent} would have {depth} ancestors");
            ensure!(!self.flatten(session, parent)?, Busy, "{subject}; it is being flattened, so retry");
            // Where the parent cannot let go of its chain, its clone does.
            ensure!(depth <= MAX_ANCESTORS, Precondition, "{subject}; flatten the clones that were made of it by hand");
        }
        Ok(depth > self.settings.chain.soft_depth)
    }
}

/// Whoever maps a clone learns its chain of parents once. After a parent's flatten, it would go on
/// reading from a grandparent that RBD is then free to remove. So an image is flattened only while
/// it has no clones, and gets none meanwhile: a flatten is queued and then looks for clones, a
/// clone is made and then looks at the queue.
impl Stored {
    pub fn clones_in_the_way(&self) -> Result<Vec<Relative>> {
        let (mut image, mut clones) = (self.peek()?, Vec::new());
        for snapshot in image.snapshots()? {
            match image.select(&snapshot).and_then(|()| image.children()) {
                Err(cause) if cause.errno == Errno::NOENT => bail!(Busy, "the clones of {self} are changing; retry"),
                listed => clones.extend(listed?),
            }
        }
        Ok(clones)
    }

    /// Without deep-flatten, which ceph-csi's clones may lack, the snapshots would keep the parent.
    pub(super) fn can_be_flattened(&self) -> Result<bool> {
        Ok(self.header.features.contains(Features::DEEP_FLATTEN) || !self.pool.has_snapshots(&self.image_id)?)
    }

    pub fn ensure_not_being_flattened(&self) -> Result<()> {
        let is_queued = self.header.parent_pool.is_some() && self.is_queued_for_flatten()?;
        ensure!(!is_queued, Busy, "{self} is being flattened, and can be cloned after that; retry");
        Ok(())
    }

    pub fn is_queued_for_flatten(&self) -> Result<bool> {
        Ok(self.pool.queued_flattens()?.contains(&self.image_id))
    }
}

/// Nearest first, those in the trash too.
pub fn ancestors(image: &Image) -> Result<Vec<Relative>> {
    let (mut all, mut next) = (Vec::new(), image.parent()?);
    while let Some(ancestor) = next {
        let has_parent = ancestor.pool.header(&ancestor.id, &[])?.is_some_and(|header| header.parent_pool.is_some());
        next = if has_parent { Image::peek(&ancestor.pool, &ancestor.id)?.parent()? } else { None };
        all.push(ancestor);
    }
    Ok(all)
}
