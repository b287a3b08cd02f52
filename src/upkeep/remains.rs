//! Finishes what a delete has had to leave: keys that the KMS kept, the data of a tombstone that no
//! snapshot needs, and a tombstone whose last snapshot was somebody else's. Also what a killed move has left.

use std::time::Duration;

use super::retire::retire_image;
use super::schedule::{Outcome, SizeClass};
use super::{Upkeep, leftovers, purge};
use crate::ceph::{Image, LockedName, Mirroring, Pool};
use crate::error::Result;
use crate::id::ImageName;
use crate::resolve::lookup;
use crate::session::Session;
use crate::store::{
    Entry, Inventory, PendingRemoval, Record, State, VolumeImage, pending_key_removals, snapshot_records,
};
use crate::{fail_point, resolve};

/// Nothing tells the driver when a backup job has removed its snapshot.
const FOREIGN_RECHECK: Duration = Duration::from_secs(40);
/// librbd takes no more than 2 GiB at once.
const DISCARD_BYTES: u64 = 1 << 30;

/// Removes keys, and tells `found` of the tombstones and copies. One failure keeps nothing else from its turn.
pub fn survey(upkeep: &Upkeep, session: &Session, pool: &Pool, found: impl Fn(ImageName)) -> Result<()> {
    for listed in pool.images() {
        let (name, _) = listed?;
        if name.is_arriving() || name != name.original() {
            found(name);
        }
    }
    upkeep.start_workers();
    let remove =
        |removal: &PendingRemoval| removal.finish(pool, &upkeep.backend.key_provider(session, &removal.encryption)?);
    pending_key_removals(pool)?.iter().map(remove).fold(Ok(()), Result::and)
}

pub fn tend(upkeep: &Upkeep, session: &Session, pool: &Pool, name: &ImageName, class: SizeClass) -> Result<Outcome> {
    let found = Entry::read(pool, name)?.into_image();
    // Somebody has copied one of the two images of a move. The copy is not the driver's to remove.
    if let Some(image) = &found
        && (image.arrival().is_some() || image.departure().is_some())
        && image.is_original() == Some(false)
    {
        return Ok(Outcome::Done);
    }
    if name.is_arriving() {
        if leftovers::tend_copy(session, pool, name)? {
            upkeep.survey(session, pool);
        }
        return Ok(Outcome::Done);
    }
    let Some(tombstone) = found else { return Ok(Outcome::Done) };
    if tombstone.departure().is_some() {
        leftovers::retire_departed(session, &tombstone)?;
        upkeep.purge(session, pool, &tombstone.image_id);
        return Ok(Outcome::Done);
    }
    let Some(record) = tombstone.record.as_ref().filter(|record| record.state == State::Discarded) else {
        return Ok(Outcome::Done);
    };
    let is_unclaimed = snapshot_records(&tombstone, "")?.is_empty();
    if (record.trimmed && !is_unclaimed) || tombstone.is_away() {
        return Ok(Outcome::Done);
    }
    let opened = tombstone.peek()?;
    if opened.mirroring()? == Mirroring::Secondary {
        return Ok(Outcome::Done);
    }
    // A backup of a tombstone must keep its data, and its record names the keys of the original.
    if is_backup(session, &tombstone)? || resolve::is_backup_of_deleted_volume(session, &tombstone, None)? {
        fail_point::named("tend.keeps_copy");
        return Ok(Outcome::Done);
    }
    if is_unclaimed && Inventory::read(&tombstone, &opened)?.foreign_names().is_empty() {
        return dispose_of(upkeep, session, &tombstone).map(|()| Outcome::Done);
    }
    let (left, needed) = (record.retention_left(), SizeClass::of(&tombstone.header));
    if !record.trimmed && left.is_zero() {
        if needed > class {
            return Ok(Outcome::Larger(needed));
        }
        trim(&tombstone)?;
    }
    let waits = [is_unclaimed.then_some(FOREIGN_RECHECK), (!left.is_zero()).then_some(left)];
    Ok(waits.into_iter().flatten().min().map_or(Outcome::Done, Outcome::After))
}

/// A copy in a pool that its ID does not lead to stays a backup after its original is gone.
pub fn is_backup(session: &Session, tombstone: &VolumeImage) -> Result<bool> {
    if tombstone.is_original() == Some(false)
        && !tombstone.is_where_its_id_leads()
        && !tombstone.pool.is_mirrored(&tombstone.image_id)?
    {
        return Ok(true);
    }
    lookup::is_copy(session, tombstone)
}

fn dispose_of(upkeep: &Upkeep, session: &Session, found: &VolumeImage) -> Result<()> {
    let lock = LockedName::take_within(Duration::ZERO, &found.pool, &found.name)?;
    let Some(mut tombstone) = still_discarded(found)? else { return Ok(()) };
    let inventory = Inventory::read(&tombstone, &tombstone.peek()?)?;
    retire_image(upkeep, session, &lock, &mut tombstone, &inventory, false)
}

fn still_discarded(found: &VolumeImage) -> Result<Option<VolumeImage>> {
    Ok(found.reread()?.filter(|now| now.state() == Some(State::Discarded)))
}

/// Discards the image's own objects. Shrinking a clone would copy up its parent.
fn trim(found: &VolumeImage) -> Result<()> {
    let _turn = purge::take_turn(Duration::ZERO, &found.pool, &found.image_id)?;
    let Some(mut tombstone) = still_discarded(found)? else { return Ok(()) };
    let record = tombstone.own_record()?.clone();
    if !record.retention_left().is_zero() {
        return Ok(());
    }
    // From here on it cannot be undeleted.
    let record = Record { retained_until: None, ..record };
    tombstone.commit(record.clone())?;
    let extents = tombstone.peek()?.own_objects()?;
    if !extents.is_empty() {
        let opened = Image::open(&tombstone.pool, &tombstone.image_id)?;
        for extent in extents {
            for start in extent.clone().step_by(DISCARD_BYTES as usize) {
                opened.discard(start..extent.end.min(start + DISCARD_BYTES))?;
            }
        }
        opened.flush()?;
    }
    tracing::info!("freed the data of {tombstone} that no snapshot needs");
    tombstone.commit(Record { trimmed: true, ..record })
}
