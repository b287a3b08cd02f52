//! Removes the images that a move leaves: the source once the volume has landed, and a copy that is given up.
//!
//! Neither has keys or live snapshots, since those are the other image's.

use std::time::Duration;

use crate::ceph::{LockedName, Pool, SnapshotKind};
use crate::error::{Result, bail, ensure};
use crate::id::ImageName;
use crate::session::Session;
use crate::store::migration::cutover;
use crate::store::snapshot::name_reservation;
use crate::store::volume::record::decode;
use crate::store::volume::removal;
use crate::store::{Entry, RECORD_KEY, Record, State, VolumeImage, clear_headless, remove_snapshots, snapshot_records};

/// Finishes the move if need be, and takes its source to the trash. Its clones keep their data.
pub fn retire_departed(session: &Session, departed: &VolumeImage) -> Result<()> {
    // Once it has landed, the volume may have gone on or been deleted.
    if let Err(error) = cutover::finish(session, departed)
        && cutover::is_underway(departed)
    {
        return Err(error);
    }
    let lock = LockedName::take(&departed.pool, &departed.name)?;
    VolumeImage::numbered(&departed.pool, &departed.image_id)?.map_or(Ok(()), |now| retire_landed(&lock, &now))
}

pub fn retire_landed(lock: &LockedName, image: &VolumeImage) -> Result<()> {
    let Some(departure) = image.departure().filter(|departure| departure.landed) else {
        bail!(Busy, "{image} is being moved; retry")
    };
    if !departure.to.home.is(&image.pool) {
        snapshot_records(image, "")?.iter().try_for_each(|record| name_reservation::release(image, record))?;
    }
    trash(lock, image)
}

/// Call it under the move's lock, and only if the source has not been given up for this copy.
pub fn discard_copy(pool: &Pool, arriving: &ImageName) -> Result<()> {
    let lock = LockedName::take(pool, arriving)?;
    let mut copy = match Entry::read(pool, arriving)? {
        Entry::Absent => return Ok(()),
        Entry::Headless => return clear_headless(&lock, arriving),
        Entry::Image(copy) => *copy,
    };
    let Some(record) = copy.record.clone().filter(|record| record.arrival.is_some()) else {
        // A move writes the record before any data.
        let is_empty = !pool.has_snapshots(&copy.image_id)? && !copy.peek()?.has_data(false)?;
        ensure!(is_empty, Precondition, "{copy} has data, and is no copy of a move; give it another name");
        return clear_headless(&lock, arriving);
    };
    copy.commit(Record { state: State::Discarded, encryption: None, retained_until: None, ..record })?;
    trash(&lock, &copy)
}

/// Discards a copy whose source has been deleted. Any other may yet be gone on with.
pub fn tend_copy(session: &Session, pool: &Pool, arriving: &ImageName) -> Result<bool> {
    let is_abandoned = || {
        let copy = Entry::read(pool, arriving)?.into_image();
        let Some((copy, arrival)) = copy.as_ref().and_then(|copy| Some((copy, copy.arrival()?))) else {
            return Ok(true);
        };
        let (Some(origin), id) = (arrival.from.home.open(session)?, arrival.from.image_id()) else { return Ok(false) };
        let Some(source) = VolumeImage::read(&origin, &ImageName::new(id.as_str())?, id.clone())? else {
            // A whole copy may be all that is left.
            return Ok(arrival.state.is_none() || copy.state() == Some(State::Discarded));
        };
        let record: Option<Record> = decode(&source.metadata(RECORD_KEY)?, &source)?;
        let is_deleted = record.is_some_and(|record| record.state != State::Live && record.departure.is_none());
        Result::<_>::Ok(copy.state() == Some(State::Discarded) || (is_deleted && origin.has_trash_entry(&id)?))
    };
    if !is_abandoned()? {
        return Ok(false);
    }
    let _mover = cutover::lock_move(Duration::ZERO, pool, arriving)?;
    if is_abandoned()? { discard_copy(pool, arriving).map(|()| true) } else { Ok(false) }
}

fn trash(lock: &LockedName, image: &VolumeImage) -> Result<()> {
    remove_snapshots(image, |snapshot| snapshot.kind != SnapshotKind::Trashed)?;
    removal::move_to_trash(lock, image, image.is_bare()? && image.pool.lock_owner(&image.image_id)?.is_none())
}
