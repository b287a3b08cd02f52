//! Tells a volume's own image from its copies.
//!
//! `rbd export`, `rbd cp`, `rbd deep cp` and `rbd clone` all carry the record along, so several images can have one volume
//! ID. The record's `imageId` names the original. An image that is not the original can still be the volume: rbd-mirror,
//! `rbd migration` and a restore from a backup all make such images. It counts only while no original exists.

use std::time::SystemTime;

use super::search::{are_mirrored, pools_within_reach};
use crate::ceph::{Absent, ImageId, Pool, if_readable};
use crate::error::{Result, bail};
use crate::id::{Handle, ImageName, VolumeId};
use crate::session::Session;
use crate::store::markers::deletion::deleted_image;
use crate::store::markers::key::MarkerKey;
use crate::store::markers::pool_history::PoolHistory;
use crate::store::markers::presence;
use crate::store::nodes::attachments;
use crate::store::pool_marks;
use crate::store::volume::image::VolumeImage;

/// What an image's record says about where the record came from.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Provenance {
    Original,
    Copied,
    /// Version 0.1 wrote the record, without an `imageId`.
    Unknown,
    /// The image has no record. It has the name that a handle of ceph-csi's leads to.
    Unrecorded,
}

#[derive(Clone, Copy, Debug)]
struct Candidate {
    provenance: Provenance,
    is_mirrored: bool,
    has_moved: bool,
    /// A node has staged this very image.
    was_staged: bool,
}

#[derive(Debug, Eq, PartialEq)]
enum Choice {
    Nothing,
    Image(usize),
    /// Either image may hold data that the other lacks.
    Ambiguous(usize, usize),
}

/// Returns the index of the image that is the volume, among images that all claim to be it.
pub fn choose(images: &[&VolumeImage]) -> Result<Option<usize>> {
    if images.len() == 1 {
        return Ok(Some(0));
    }
    let candidates = images.iter().map(|image| describe(image)).collect::<Result<Vec<_>>>()?;
    match decide(&candidates) {
        Choice::Nothing => Ok(None),
        Choice::Image(index) => Ok(Some(index)),
        Choice::Ambiguous(first, second) => bail!(
            Precondition,
            "both {} and {} have this volume's record, and either may hold its latest data; remove the image that you \
             do not want, or give it another name and make it a new volume with `rbd-csi import`",
            images[first],
            images[second]
        ),
    }
}

fn describe(image: &VolumeImage) -> Result<Candidate> {
    let provenance = match image.is_original() {
        Some(true) => Provenance::Original,
        Some(false) => Provenance::Copied,
        None if image.record.is_some() => Provenance::Unknown,
        None => Provenance::Unrecorded,
    };
    Ok(Candidate {
        provenance,
        is_mirrored: image.pool.is_mirrored(&image.image_id)?,
        has_moved: image.has_moved(),
        was_staged: was_staged(image),
    })
}

/// A copy inherits the attachments of its source, but they name the source's RBD image ID.
pub fn was_staged(image: &VolumeImage) -> bool {
    let Some(bytes) = image.header.metadata.get(attachments::KEY) else { return false };
    serde_json::from_slice::<serde_json::Value>(bytes).is_ok_and(|value| value["image"] == image.image_id.as_str())
}

fn decide(candidates: &[Candidate]) -> Choice {
    if let Some(original) = candidates.iter().position(|candidate| candidate.provenance == Provenance::Original) {
        // Version 0.2 may have served a copy. Going back to the original would hide what was written since.
        let is_used_copy = |candidate: &Candidate| candidate.provenance == Provenance::Copied && candidate.was_staged;
        return match candidates.iter().position(is_used_copy) {
            Some(copy) => Choice::Ambiguous(original, copy),
            None => Choice::Image(original),
        };
    }
    let preferences: [fn(&Candidate) -> bool; 3] = [
        |candidate| candidate.provenance != Provenance::Unrecorded,
        |candidate| candidate.provenance == Provenance::Copied && candidate.is_mirrored,
        |candidate| candidate.has_moved,
    ];
    let mut remaining: Vec<usize> = (0..candidates.len()).collect();
    for is_preferred in preferences {
        if remaining.iter().any(|index| is_preferred(&candidates[*index])) {
            remaining.retain(|index| is_preferred(&candidates[*index]));
        }
    }
    match remaining[..] {
        [] => Choice::Nothing,
        [only] => Choice::Image(only),
        [first, second, ..] => Choice::Ambiguous(first, second),
    }
}

/// Fails if one of `pools` has the original of `copy` where no search by name finds it: under another name, or retained
/// in the trash. An original that an admin has moved to the trash counts as gone.
pub fn ensure_original_is_gone(copy: &VolumeImage, pools: &[Pool]) -> Result<()> {
    let record = copy.own_record()?;
    let Some(original_id) = record.image_id.as_deref().map(ImageId::new) else { return Ok(()) };
    for pool in pools.iter().filter(|pool| !pool.is_closed()) {
        for entry in if_readable(pool.trash())? {
            if entry.kept_until <= SystemTime::now() || entry.name.original() != copy.name.original() {
                continue;
            }
            let Some(retained) = VolumeImage::read(pool, &entry.name, entry.id)? else { continue };
            let Some(retained_record) = &retained.record else { continue };
            if retained_record.id == record.id && retained_record.retained_until.is_some() && !retained.is_away() {
                bail!(
                    Precondition,
                    "{copy} is a copy of a deleted volume that is still retained in the trash of pool {pool}; give the \
                     copy another name, and then run `rbd-csi undelete` on the volume or `rbd-csi import` on the copy"
                );
            }
        }
        let Some(name) = if_readable(pool.image_name(&original_id).if_present().map(Option::flatten))? else {
            continue;
        };
        let Some(renamed) = VolumeImage::read(pool, &ImageName::new(&name)?, original_id.clone())? else { continue };
        if is_renamed_original(&renamed, &record.id)? {
            bail!(
                Precondition,
                "{copy} is a copy, and its original still exists as {renamed}; to use the copy, remove the original or \
                 make it a new volume with `rbd-csi import {}/{name}`",
                pool.name()
            );
        }
    }
    Ok(())
}

/// Whether the image was the volume until somebody gave it another name.
pub fn is_renamed_original(image: &VolumeImage, id: &VolumeId) -> Result<bool> {
    let Some(record) = image.foreign_record()? else { return Ok(false) };
    let is_part_of_move = record.arrival.is_some() || record.departure.is_some();
    Ok(record.id == *id && record.image_id.as_deref() == Some(image.image_id.as_str()) && !is_part_of_move)
}

/// Whether a lookup has led to `image` only because the driver has deleted the volume's own image. A copy that has been
/// imported or staged since then is the volume again. For an original, this asks Ceph nothing.
///
/// `handle` is needed for an image of ceph-csi's that has no record.
pub fn is_backup_of_deleted_volume(session: &Session, image: &VolumeImage, handle: Option<&Handle>) -> Result<bool> {
    let (key, cluster) = match (handle, &image.record) {
        (Some(handle), _) => (MarkerKey::of_handle(handle), &handle.cluster),
        (None, Some(record)) => (MarkerKey::of_id(&record.id), &record.id.cluster),
        (None, None) => return Ok(false),
    };
    if image.is_original() == Some(true) || was_staged(image) || image.pool.is_mirrored(&image.image_id)? {
        return Ok(false);
    }

    let own_pool = std::slice::from_ref(&image.pool);
    let mut pools = own_pool.to_vec();
    if image.is_original() == Some(false) || presence::has_left(&image.pool, &key)? {
        let is_in_replaced_pool = image.record.as_ref().is_some_and(|record| {
            PoolHistory::of(&record.id.cluster, &record.id.token, own_pool) != PoolHistory::Intact
        });
        // After a failover, a delete must work while the other site is down.
        let lacks_signs = (image.has_moved() || is_in_replaced_pool) && !are_mirrored(own_pool);
        if lacks_signs || !pool_marks::forwarding_markers(&image.pool)?.is_empty() {
            pools = pools_within_reach(session, own_pool, lacks_signs.then_some(cluster))?;
        }
    }

    let mut is_deleted = false;
    for pool in &pools {
        let Some(deleted) = deleted_image(&key, pool)? else { continue };
        if deleted == image.image_id && pool.is_same_as(&image.pool)? {
            return Ok(false);
        }
        is_deleted = true;
    }
    if is_deleted {
        tracing::info!("{image} is a backup of a volume that has been deleted, and is left alone");
    }
    Ok(is_deleted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_chosen_only_when_no_better_image_exists() {
        let plain = |provenance| Candidate { provenance, is_mirrored: false, has_moved: false, was_staged: false };
        let [original, copy, unknown, unrecorded] =
            [Provenance::Original, Provenance::Copied, Provenance::Unknown, Provenance::Unrecorded].map(plain);
        let mirrored = Candidate { is_mirrored: true, ..copy };
        let moved = Candidate { has_moved: true, ..copy };
        let staged = Candidate { was_staged: true, ..copy };
        for (candidates, expected) in [
            (vec![], Choice::Nothing),
            (vec![copy], Choice::Image(0)),
            (vec![copy, unknown, unrecorded, mirrored, moved, original], Choice::Image(5)),
            (vec![staged, original], Choice::Ambiguous(1, 0)),
            (vec![unrecorded, unknown], Choice::Image(1)),
            (vec![moved, mirrored], Choice::Image(1)),
            (vec![copy, moved], Choice::Image(1)),
            (vec![copy, copy], Choice::Ambiguous(0, 1)),
            (vec![unknown, unknown], Choice::Ambiguous(0, 1)),
            (vec![copy, moved, moved], Choice::Ambiguous(1, 2)),
        ] {
            assert_eq!(decide(&candidates), expected, "{candidates:?}");
        }
    }
}
