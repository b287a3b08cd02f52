//! Keeps every image within what krbd can map: 16 ancestors and 510 snapshots, counting those
//! that RBD keeps out of sight for clones. Flattening starts at a soft limit, and new work waits
//! for it at a hard one.

use rustix::io::Errno;

use super::Controller;
use crate::ceph::{Image, RbdSnapshot, Relative, SnapshotKind};
use crate::error::{Kind, Result, ensure};
use crate::id::is_image_name;
use crate::operations::cleanup::CleanupRequest;
use crate::operations::cleanup::flatten::flatten_later;
use crate::progress::step;
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::snapshot::chain;
use crate::store::{MAX_ANCESTORS, VolumeImage, ancestors, remove_snapshots};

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

/// Enforces the limits on the number of an image's snapshots. Call it before adding a snapshot.
pub fn limit_snapshots(
    _lock: &LockedName,
    controller: &Controller,
    session: &Session,
    image: &VolumeImage,
    purpose: Purpose,
) -> Result<()> {
    controller.cleanup.request(session, &image.pool, CleanupRequest::WatchPool);
    if image.is_bare()? {
        return Ok(());
    }
    let mut opened = image.peek()?;
    image.ensure_not_secondary(&opened)?;
    let snapshots = opened.snapshots()?;
    let mut hidden: Vec<&RbdSnapshot> =
        snapshots.iter().filter(|snapshot| snapshot.kind == SnapshotKind::Trashed).collect();
    let (total, limits) = (snapshots.len(), controller.settings.chain);
    ensure!(
        purpose == Purpose::Clone || total - hidden.len() < MAX_OWN_SNAPSHOTS,
        Exhausted,
        "{image} has {MAX_OWN_SNAPSHOTS} snapshots, and krbd could not map it with many more; delete some"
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
        match free_hidden_snapshot(controller, session, image, &mut opened, snapshot) {
            Ok(is_going) => freeing += usize::from(is_going),
            // librbd has many answers for a snapshot or a clone that a flatten or a purge is taking away.
            Err(error) if matches!(error.kind(), Kind::Busy | Kind::Internal) => {
                tracing::warn!("a hidden snapshot is not freed yet: {error}");
                freeing += 1;
            }
            Err(error) => return Err(error),
        }
    }
    ensure!(
        freeing == 0 || total < limits.hard_snapshots,
        Busy,
        "{image} has {total} snapshots, counting those kept for clones; these are being flattened, so retry"
    );
    ensure!(
        total < MAX_ALL_SNAPSHOTS,
        Exhausted,
        "{image} has {total} snapshots, and krbd could not map it with many more; delete some, or flatten its clones"
    );
    Ok(())
}

/// Says whether the hidden snapshot is on its way out. A clone made by hand is not touched.
fn free_hidden_snapshot(
    controller: &Controller,
    session: &Session,
    image: &VolumeImage,
    opened: &mut Image,
    snapshot: &RbdSnapshot,
) -> Result<bool> {
    let children = match opened.select(snapshot).and_then(|()| opened.children()) {
        // A flatten or a purge is removing it at this moment.
        Err(cause) if cause.errno == Errno::NOENT => return Ok(true),
        listed => listed?,
    };
    if children.is_empty() {
        remove_snapshots(image, |found| found.number == snapshot.number)?;
    }
    flatten_all(controller, session, &children)
}

/// Queues the images, or first their own clones where those are in the way. Says whether
/// all of them will get flattened.
fn flatten_all(controller: &Controller, session: &Session, images: &[Relative]) -> Result<bool> {
    for relative in images {
        let Some(image) = VolumeImage::read(&relative.pool, &relative.name, relative.id.clone())? else {
            return Ok(false);
        };
        if !(image.record.is_some() || is_image_name(&image.name)) || !chain::can_be_flattened(&image)? {
            return Ok(false);
        }
        let clones = chain::clones_in_the_way(&image)?;
        if clones.is_empty() {
            flatten_later(controller, session, &image)?;
        } else if !flatten_all(controller, session, &clones)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Queues the image, or first its clones. Says whether it can be flattened at all.
pub fn queue_flatten(controller: &Controller, session: &Session, image: &VolumeImage) -> Result<bool> {
    flatten_all(
        controller,
        session,
        &[Relative { pool: image.pool.clone(), id: image.image_id.clone(), name: image.name.clone() }],
    )
}

/// Call it before cloning `parent`. Says whether the clone is to be flattened.
pub fn limit_depth(controller: &Controller, session: &Session, parent: &VolumeImage) -> Result<bool> {
    controller.cleanup.request(session, &parent.pool, CleanupRequest::WatchPool);
    chain::ensure_not_being_flattened(parent)?;
    step(format_args!("counting the ancestors of {parent}"));
    let depth = 1 + if parent.header.parent_pool.is_some() { ancestors(&parent.peek()?)?.len() } else { 0 };
    if depth > controller.settings.chain.hard_depth {
        let subject = format!("a clone of {parent} would have {depth} ancestors");
        ensure!(!queue_flatten(controller, session, parent)?, Busy, "{subject}; it is being flattened, so retry");
        // Where the parent cannot let go of its chain, its clone does.
        ensure!(depth <= MAX_ANCESTORS, Precondition, "{subject}; flatten the clones that were made of it by hand");
    }
    Ok(depth > controller.settings.chain.soft_depth)
}
