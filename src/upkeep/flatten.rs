//! Flattens the images that are queued in a pool. An image leaves the queue only when it has
//! been dealt with, so another process goes on after a crash.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::io::Errno;

use super::purge::Wake;
use super::schedule::{Outcome, SizeClass};
use crate::ceph::{CephError, Image, ImageId, Pool};
use crate::error::Result;
use crate::fail_point;
use crate::id::ImageName;
use crate::store::snapshot::chain;
use crate::store::volume::record::decode;
use crate::store::{
    RECORD_KEY, Record, State, VolumeImage, await_upkeep, ensure_parent_may_be_left, lock_upkeep, note_flattener,
};

const DELETE_RECHECK: Duration = Duration::from_secs(1);

/// Is told how many of how many objects are done.
type Report<'a> = &'a (dyn Fn(u64, u64) + Sync);

pub(super) fn flatten_queued(pool: &Pool, id: &ImageId, class: SizeClass, wake: Wake<'_>) -> Result<Outcome> {
    if let Some(needed) = pool.header(id, &[])?.as_ref().map(SizeClass::of).filter(|needed| *needed > class) {
        return Ok(Outcome::Larger(needed));
    }
    let turn = lock_upkeep(pool, id)?;
    // Only an image that is in the queue gets no new clones, and another process may have seen to this one.
    if !pool.queued_flattens()?.contains(id) {
        return Ok(Outcome::Done);
    }
    let parent = pool.parent_snapshot(id)?;
    flatten(pool, id, &|_, _| ())?;
    pool.unqueue_flatten(id)?;
    drop(turn);
    // Its own purge may have been waiting for the lock.
    wake(pool, id);
    parent.iter().for_each(|(pool, id, _)| wake(pool, id));
    Ok(Outcome::Done)
}

/// Queues the image, so that a controller goes on after a kill, and flattens it on this thread if it can be.
pub fn flatten_now(pool: &Pool, id: &ImageId, report: Report<'_>) -> Result<()> {
    let _turn = await_upkeep(pool, id)?;
    pool.queue_flatten(id)?;
    flatten(pool, id, report)?;
    Ok(pool.unqueue_flatten(id)?)
}

/// Its purge lets go of the parent sooner than a flatten.
fn awaits_purge(image: &VolumeImage) -> Result<bool> {
    let record: Option<Record> = decode(&image.metadata(RECORD_KEY)?, image)?;
    let is_deleted = record.is_some_and(|record| {
        matches!(record.state, State::Deleted | State::Discarded) && record.retention_left().is_zero()
    });
    Ok(is_deleted && image.pool.has_trash_entry(&image.image_id)? && !image.pool.has_snapshots(&image.image_id)?)
}

/// Gives ECANCELED if the image is deleted meanwhile, by any process.
fn flatten_unless_deleted(image: &VolumeImage, opened: Image, report: Report<'_>) -> Result<(), CephError> {
    let (is_wanted, (running, ended)) = (&AtomicBool::new(true), mpsc::channel::<()>());
    // librbd reports on a thread that must not wait for Ceph.
    let watch = move || {
        while ended.recv_timeout(DELETE_RECHECK) == Err(RecvTimeoutError::Timeout) {
            is_wanted.fetch_and(!awaits_purge(image).unwrap_or(false), Ordering::Relaxed);
        }
    };
    thread::scope(|scope| {
        // Without it, the flatten only runs to its end.
        let _ = thread::Builder::new().name("background".to_owned()).spawn_scoped(scope, watch);
        let _running = running;
        opened.flatten(&|done, total| {
            report(done, total);
            is_wanted.load(Ordering::Relaxed)
        })
    })
}

fn flatten(pool: &Pool, id: &ImageId, report: Report<'_>) -> Result<()> {
    pool.drop_dangling_parent(id)?;
    // The queue has no names, and an image may be renamed at any time, so its ID stands in.
    let image = VolumeImage::read(pool, &ImageName::new(id.as_str())?, id.clone())?;
    let Some(image) = image.filter(|image| image.header.parent_pool.is_some()) else { return Ok(()) };
    if awaits_purge(&image)? || !chain::can_be_flattened(&image)? {
        return Ok(());
    }
    if !chain::clones_in_the_way(&image)?.is_empty() {
        // Whoever needs it flattened queues those first.
        return Ok(());
    }
    ensure_parent_may_be_left(pool, id)?;
    // So that neither a node nor a delete takes this for a user.
    note_flattener(&image, Some(pool.cluster().client_id()))?;
    fail_point::named("flatten.begin");
    tracing::info!("flattening {image}");
    let opened = Image::open(pool, id)?;
    fail_point::named("flatten.opened");
    match flatten_unless_deleted(&image, opened, report) {
        Err(cause) if cause.errno == Errno::CANCELED && awaits_purge(&image)? => {
            fail_point::named("flatten.cancelled");
            tracing::info!("stopped flattening {image}, which has been deleted");
        }
        // Left in the queue, it could not be cloned until it is unmapped.
        Err(cause) if cause.errno == Errno::ROFS => {
            image.ensure_refusal_will_last()?;
            tracing::warn!("{image} is mapped with `exclusive` or is a secondary copy, so it stays a clone")
        }
        flattened => flattened.inspect(|()| tracing::info!("flattened {image}"))?,
    }
    note_flattener(&image, None)
}
