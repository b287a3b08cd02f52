//! The periodic jobs that look for cleanup work, and schedule a job for each image that they find.
//!
//! Each function returns the time until its next run.

use std::time::Duration;

use super::context::JobContext;
use super::{ImageJob, Job};
use crate::ceph::Pool;
use crate::error::Result;
use crate::operations::cleanup::{SCAN_INTERVAL, keys, purge, tombstones};
use crate::session::Session;
use crate::store::flatten_queue;
use crate::store::locks::{LOCK_TIMEOUT, clear_expired_locks};
use crate::store::markers::{deleted_snapshots, deletion};

pub fn find_pools(context: &JobContext<'_>) -> Result<Duration> {
    for pool in context.session.all_pools()? {
        if !pool.is_read_denied() {
            context.scheduler.watch_pool(context.cluster(), pool.number(), None);
        }
    }
    Ok(SCAN_INTERVAL)
}

/// Schedules a job for each image in the pool's flatten queue, and for each trash entry that is due by the next scan.
///
/// An image that already has a job keeps its due time, so other users' entries in the trash are not read at every scan.
pub fn scan_queues(context: &JobContext<'_>, pool: &Pool) -> Result<Duration> {
    pool.renew_fences()?;
    let trash = pool.trash()?;
    let flattens = flatten_queue::list(pool)?;
    for entry in trash {
        let is_retained_past_next_scan = purge::retention_left(&entry).is_some_and(|left| left > SCAN_INTERVAL);
        if !is_retained_past_next_scan {
            context.add(Job::for_image(pool, ImageJob::Purge(entry.id)));
        }
    }
    for id in flattens {
        context.add(Job::for_image(pool, ImageJob::Flatten(id)));
    }
    context.scheduler.scanned_pools.lock().insert((context.cluster().clone(), pool.number()), pool.name().to_owned());
    context.scheduler.spawn_workers();

    let has_locks_left = clear_expired_locks(pool)?;
    Ok(if has_locks_left { LOCK_TIMEOUT } else { SCAN_INTERVAL })
}

pub fn scan_orphans(context: &JobContext<'_>, session: &Session, pool: &Pool) -> Result<Duration> {
    let scanned = scan_images_and_keys(context, session, pool);
    // Expired deletion markers are removed even while the KMS refuses to remove a key.
    deletion::remove_expired(pool)?;
    deleted_snapshots::remove_expired(pool)?;
    scanned?;
    Ok(SCAN_INTERVAL)
}

fn scan_images_and_keys(context: &JobContext<'_>, session: &Session, pool: &Pool) -> Result<()> {
    for listed in pool.images() {
        let (name, _) = listed?;
        if tombstones::may_need_cleanup(&name) {
            context.schedule_now(Job::for_image(pool, ImageJob::CleanUp(name)));
        }
    }
    context.scheduler.spawn_workers();
    keys::retry_pending_removals(context.controller(), session, pool)
}
