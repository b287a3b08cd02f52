//! Flattens the images that are queued in a pool. An image leaves the queue only when it has
//! been dealt with, so another process goes on after a crash.

use std::time::Duration;

use rustix::io::Errno;

use super::{Report, for_each_in_parallel};
use crate::ceph::{Image, ImageId, NameLock, Pool};
use crate::error::Result;
use crate::id::{ImageName, PoolNumber};
use crate::volume::record::{RECORD_KEY, Record, decode};
use crate::volume::{State, Stored};

const PARALLEL_FLATTENS: usize = 2;

pub fn sweep(pool: &Pool, on_detach: &(dyn Fn(PoolNumber) + Sync), report: Report<'_>) -> Result<()> {
    for_each_in_parallel(pool.queued_flattens()?, PARALLEL_FLATTENS, report, |id| {
        let locks = [NameLock::take_within(Duration::ZERO, pool, &format!("flatten@{id}"))?];
        // Only an image that is in the queue gets no new clones, and the list may be old by now.
        if !pool.queued_flattens()?.contains(&id) {
            return Ok(());
        }
        let parent_pool = pool.header(&id, &[])?.and_then(|header| header.parent_pool);
        NameLock::hold_during(&locks, || flatten(pool, &id))?;
        pool.unqueue_flatten(&id)?;
        parent_pool.into_iter().for_each(on_detach);
        Ok(())
    })
}

fn flatten(pool: &Pool, id: &ImageId) -> Result<()> {
    pool.drop_dangling_parent(id)?;
    // The queue has no names, and an image may be renamed at any time, so its ID stands in.
    let stored = Stored::read(pool, &ImageName::new(id.as_str())?, id.clone())?;
    let Some(stored) = stored.filter(|stored| stored.header.parent_pool.is_some()) else { return Ok(()) };
    let record: Option<Record> = decode(&stored.metadata(RECORD_KEY)?, &stored)?;
    let is_deleted = record.is_some_and(|record| {
        matches!(record.state, State::Deleted | State::Discarded) && record.retention_left().is_zero()
    });
    if is_deleted && pool.has_trash_entry(id)? && stored.peek()?.snapshots()?.is_empty() {
        // Its purge lets go of the parent sooner.
        return Ok(());
    }
    if !stored.can_be_flattened()? {
        return Ok(());
    }
    if !stored.clones_in_the_way()?.is_empty() {
        // Whoever needs it flattened queues those first.
        return Ok(());
    }
    // So that neither a node nor a delete takes this for a user.
    stored.note_flattener(Some(pool.cluster().client_id()))?;
    tracing::info!("flattening {stored}");
    match Image::open(pool, id)?.flatten() {
        // Left in the queue, it could not be cloned until it is unmapped.
        Err(cause) if cause.errno == Errno::ROFS => {
            tracing::warn!("{stored} is mapped with `exclusive` or is a secondary copy, so it stays a clone")
        }
        flattened => flattened.inspect(|()| tracing::info!("flattened {stored}"))?,
    }
    stored.note_flattener(None)
}
