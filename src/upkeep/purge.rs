//! Frees the space of deleted volumes. The trash itself is the queue.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use tracing::{debug, info};

use super::Upkeep;
use super::purge_proof::{Remnant, Verdict, may_purge, retained_until};
use super::remains::is_backup;
use super::schedule::{Outcome, ROUND, SizeClass};
use crate::ceph::{Emptied, Header, ImageId, NameLock, Pool, TrashEntry};
use crate::error::{Result, bail};
use crate::fail_point;
use crate::session::Session;
use crate::store::snapshot::chain;
use crate::store::{VolumeImage, ensure_parent_may_be_left, is_being_mapped, lock_upkeep, may_be_under_upkeep};

/// The purge of a parent's last clone opens the parent just after it has let go of it.
const LAST_CLONE: Duration = Duration::from_secs(1);
/// A parent's last clone may be purged by another process, which cannot say so.
const PARENT_RECHECK: Duration = Duration::from_secs(40);

/// Is told of an image whose purge may be possible now.
pub(super) type Wake<'a> = &'a dyn Fn(&Pool, &ImageId);

/// Purges on this thread all that can be, or `only` one image. One failure keeps nothing else from its turn.
pub fn purge_now(upkeep: &Upkeep, session: &Session, pool: &Pool, only: Option<&ImageId>) -> Result<()> {
    loop {
        let has_freed_parent = Cell::new(false);
        let ids = pool.trash()?.into_iter().map(|entry| entry.id).filter(|id| only.is_none_or(|only| only == id));
        let one = |id| purge(upkeep, session, pool, &id, SizeClass::ANY, &|_, _| has_freed_parent.set(true)).map(drop);
        ids.map(one).fold(Ok(()), Result::and)?;
        if !has_freed_parent.get() {
            return Ok(());
        }
    }
}

pub(super) fn retention_left(entry: &TrashEntry) -> Option<Duration> {
    let now = SystemTime::now();
    retained_until(entry, now)?.duration_since(now).ok()
}

pub(super) fn purge(
    upkeep: &Upkeep,
    session: &Session,
    pool: &Pool,
    id: &ImageId,
    class: SizeClass,
    wake: Wake<'_>,
) -> Result<Outcome> {
    let Some(entry) = pool.trash_entry(id)? else { return Ok(Outcome::Done) };
    if let Some(left) = retention_left(&entry) {
        return Ok(Outcome::After(left));
    }
    let mut image = VolumeImage::read(pool, &entry.name, id.clone())?;
    let verdict = may_purge(&entry.name, remnant_of(image.as_ref()));
    if verdict == Verdict::Keep {
        return Ok(Outcome::After(ROUND));
    }
    if is_trashed_copy(session, image.as_ref())? {
        fail_point::named("purge.keeps_copy");
        return Ok(Outcome::After(ROUND));
    }
    if let Some(needed) = image.as_ref().map(|image| SizeClass::of(&image.header)).filter(|needed| *needed > class) {
        return Ok(Outcome::Larger(needed));
    }
    // librbd hangs for good in an image that is removed just after it has been opened.
    if is_being_mapped(pool, id)? {
        fail_point::named("purge.waits_for_mapping");
        bail!(Busy, "a node is mapping the deleted image {}, and will give up", entry.name);
    }
    // Those of a volume that was retained.
    image.as_mut().map_or(Ok(()), |image| upkeep.remove_keys(session, image))?;
    // A flatten or a reclaim that is paused would go on to write objects, so it must be fenced first.
    let _upkeep = match &image {
        Some(image) if may_be_under_upkeep(image)? => Some(lock_upkeep(pool, id)?),
        _ => None,
    };
    let mut parent = None;
    if image.as_ref().is_some_and(|image| image.header.parent_pool.is_some()) {
        ensure_parent_may_be_left(pool, id)?;
        parent = pool.parent_snapshot(id)?;
    }
    // A futile try would take the image's lock, which the purge of its clone then waits for.
    let has_clones = |image: &VolumeImage| chain::clones_in_the_way(image).is_ok_and(|clones| !clones.is_empty());
    let has_snapshots = pool.has_snapshots(id)?;
    let header = image.as_ref().filter(|_| verdict == Verdict::Purge).map(|image| &image.header);
    if (has_snapshots && image.as_ref().is_some_and(has_clones)) || !remove(pool, &entry, header, has_snapshots)? {
        fail_point::named("purge.waits_for_clones");
        debug!("image {} waits for its clones", entry.name);
        return Ok(Outcome::After(PARENT_RECHECK));
    }
    parent.iter().for_each(|(pool, id, _)| wake(pool, id));
    Ok(Outcome::Done)
}

/// An admin may put a backup of a tombstone in the trash. Purging it would remove the keys that the original needs.
fn is_trashed_copy(session: &Session, image: Option<&VolumeImage>) -> Result<bool> {
    let Some(image) = image else { return Ok(false) };
    // The two images of a move have no keys when they get here.
    if image.is_away() && image.encryption().is_none() {
        return Ok(false);
    }
    // Version 0.1 did not record which image is the original, so its images are checked only where keys are at stake.
    if image.is_original() != Some(false) && image.encryption().is_none() {
        return Ok(false);
    }
    is_backup(session, image)
}

/// Whether nothing but its clones keeps it from being purged.
pub fn is_due_for_purge(entry: &TrashEntry, image: &VolumeImage) -> bool {
    retained_until(entry, SystemTime::now()).is_none()
        && may_purge(&entry.name, remnant_of(Some(image))) != Verdict::Keep
}

fn remnant_of(image: Option<&VolumeImage>) -> Remnant {
    match image.map(|image| &image.record) {
        None => Remnant::Headless,
        Some(None) => Remnant::Unrecorded,
        Some(Some(record)) => Remnant::Recorded { state: record.state, was_retained: record.retained_until.is_some() },
    }
}

/// False if a clone still needs the image. With `header`, it may be emptied without librbd.
///
/// librbd cannot bear an image being removed while it waits for that image's lock: it may wait for
/// ever, or make an empty header anew. So processes take turns on each image.
fn remove(pool: &Pool, entry: &TrashEntry, header: Option<&Header>, has_snapshots: bool) -> Result<bool> {
    let _turn = take_turn(Duration::ZERO, pool, &entry.id)?;
    if has_snapshots {
        std::thread::sleep(LAST_CLONE);
    }
    let emptied = header.filter(|_| !has_snapshots).map_or(Ok(Emptied::No), |seen| pool.empty_if_plain(entry, seen))?;
    if emptied != Emptied::No {
        fail_point::named("purge.emptied");
    }
    if emptied != Emptied::Wholly {
        pool.ensure_lock_can_be_taken(&entry.id)?;
        match pool.purge(entry) {
            Err(cause) if cause.errno == Errno::NOTEMPTY => return Ok(false),
            purged => purged.inspect_err(|_| fail_point::named("purge.refused"))?,
        }
    }
    info!("purged image {pool}/{}", entry.name);
    Ok(true)
}

pub fn take_turn(patience: Duration, pool: &Pool, id: &ImageId) -> Result<NameLock> {
    NameLock::take_within(patience, pool, &format!("purge@{id}"))
}
