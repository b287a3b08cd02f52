//! Frees the space of deleted volumes. The trash itself is the queue.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use tracing::{debug, info};

use super::{Report, for_each_in_parallel};
use crate::ceph::{Header, ImageId, NameLock, Pool, TrashEntry};
use crate::error::Result;
use crate::id::PoolNumber;
use crate::legacy;
use crate::progress::lock;
use crate::volume::{State, Stored};

const PARALLEL_PURGES: usize = 4;
/// The purge of a parent's last clone opens the parent just after it has let go of it.
const LAST_CLONE: Duration = Duration::from_secs(1);

pub fn sweep(
    pool: &Pool,
    waiting: &Mutex<HashSet<ImageId>>,
    on_detach: &(dyn Fn(PoolNumber) + Sync),
    remove_keys: &(dyn Fn(&mut Stored) -> Result<()> + Sync),
    report: Report<'_>,
    wake_at: impl Fn(SystemTime),
) -> Result<()> {
    // RBD keeps the time to the nanosecond, and tells only the second.
    let due = |entry: &TrashEntry| entry.kept_until + Duration::from_secs(1);
    let is_retained = |entry: &TrashEntry| entry.kept_until > entry.deleted_at && due(entry) > SystemTime::now();
    let (retained, mut entries): (Vec<_>, Vec<_>) = pool.trash()?.into_iter().partition(is_retained);
    retained.iter().map(due).min().into_iter().for_each(wake_at);
    entries.retain(|entry| !lock(waiting).contains(&entry.id));
    let purged = for_each_in_parallel(entries, PARALLEL_PURGES, report, |entry: TrashEntry| {
        let mut stored = Stored::read(pool, &entry.name, entry.id.clone())?;
        let is_ours = match &stored {
            Some(stored) => matches!(stored.state(), Some(State::Deleted | State::Discarded)),
            // A purge removes the header after the data, so this is one that was cut short.
            None => entry.name.looks_derived() || legacy::is_image_name(&entry.name),
        };
        if !is_ours {
            return Ok(());
        }
        // Those of a volume that was retained.
        stored.as_mut().map_or(Ok(()), remove_keys)?;
        // A futile try would take the image's lock, which the purge of its clone then waits for.
        let has_clones = |stored: &Stored| stored.clones_in_the_way().is_ok_and(|clones| !clones.is_empty());
        let has_snapshots = pool.has_snapshots(&entry.id)?;
        // `undelete` takes what was retained for as long as librbd restores it, so librbd alone may empty that.
        let is_final = |stored: &&Stored| stored.record.as_ref().is_some_and(|record| record.retained_until.is_none());
        let header = stored.as_ref().filter(is_final).map(|stored| &stored.header);
        if (has_snapshots && stored.as_ref().is_some_and(has_clones)) || !purge(pool, &entry, header, has_snapshots)? {
            debug!("image {} waits for its clones", entry.name);
            lock(waiting).insert(entry.id);
            return Ok(());
        }
        stored.and_then(|stored| stored.header.parent_pool).into_iter().for_each(on_detach);
        Ok(())
    });
    NameLock::clear_expired(pool)?;
    purged
}

/// False if a clone still needs the image. With `header`, it may be emptied without librbd.
///
/// librbd cannot bear an image being removed while it waits for that image's lock: it may wait for
/// ever, or make an empty header anew. So processes take turns on each image.
fn purge(pool: &Pool, entry: &TrashEntry, header: Option<&Header>, has_snapshots: bool) -> Result<bool> {
    let turn = [NameLock::take_within(Duration::ZERO, pool, &format!("purge@{}", entry.id))?];
    NameLock::hold_during(&turn, || {
        if has_snapshots {
            std::thread::sleep(LAST_CLONE);
        } else if let Some(header) = header
            && pool.empty_if_plain(entry, header)?
        {
            debug!("emptied image {pool}/{} without librbd", entry.name);
        }
        match pool.purge(entry) {
            Err(cause) if cause.errno == Errno::NOTEMPTY => return Ok(false),
            purged => purged?,
        }
        info!("purged image {pool}/{}", entry.name);
        Ok(true)
    })
}
