//! How much of a pool's space an image takes.

use std::collections::{BTreeMap, HashMap};

use super::image::VolumeImage;
use crate::ceph::{Absent, NAMES_PER_QUESTION, Pool, Versions};
use crate::error::Result;
use crate::parallel;
use crate::progress::step;

/// The bytes in use, as `rbd du --exact` counts them.
pub struct Reclaimed {
    pub before: u64,
    pub after: u64,
}

pub fn used_bytes(image: &VolumeImage) -> Result<u64> {
    let opened = image.peek()?;
    step(format_args!("measuring {image}"));
    Ok(opened.data_windows(0, false)?.map(|window| opened.used_bytes(window, true)).sum::<Result<u64, _>>()?)
}

/// The bytes of an image's own objects, each counted whole, as `rbd du` does.
#[derive(Default)]
pub struct Space {
    /// What the image would hold if it had no snapshots.
    pub head: u64,
    /// With what only its snapshots hold, hidden ones too.
    pub total: u64,
    /// By their numbers.
    pub snapshots: BTreeMap<u64, SnapshotSpace>,
}

#[derive(Clone, Copy, Default)]
pub struct SnapshotSpace {
    /// Since the snapshot before it.
    pub written: u64,
    /// The part of that which has been written again since, and so would be freed with it.
    pub exclusive: u64,
}

/// How many objects an image has, and the highest of their numbers.
type Tally = (u64, u64);

const IMAGES_AT_ONCE: usize = 8;
const FEW_QUESTIONS: u64 = 8192;

/// `on_done` is called for each image.
pub fn measure_all(images: &[&VolumeImage], on_done: &(dyn Fn() + Sync)) -> Result<Vec<Space>> {
    let tallies = tally_by_listing(images)?;
    let measure_one = |(image, tally): (&&VolumeImage, Option<Tally>)| measure(image, tally).inspect(|_| on_done());
    parallel::map(images.iter().zip(tallies).collect(), IMAGES_AT_ONCE, measure_one).into_iter().collect()
}

fn measure(image: &VolumeImage, listed: Option<Tally>) -> Result<Space> {
    let VolumeImage { pool, image_id, header, .. } = image;
    // An image that has lost its data pool holds nothing.
    if pool.data_pool_of(header).if_present()?.is_none() {
        return Ok(Space::default());
    }
    let snapshots = pool.snapshot_sizes(image_id)?;
    if let Some((count, last)) = listed.filter(|_| snapshots.is_empty()) {
        let head =
            count.checked_sub(1).map_or(0, |whole| whole * header.object_size + header.bytes_of(last, header.size));
        return Ok(Space { head, total: head, ..Space::default() });
    }
    let by_map =
        |snapshot, size, earlier: &Versions| Ok(pool.mapped_versions((image_id, header), snapshot, size, earlier)?);
    if header.has_fast_diff
        && let Some(space) = add_up(image, &snapshots, by_map)?
    {
        return Ok(space);
    }
    let by_asking = |snapshot, size, _: &Versions| Ok(Some(pool.object_versions(header, snapshot, size)?));
    Ok(add_up(image, &snapshots, by_asking)?.unwrap_or_default())
}

/// Walks from the oldest snapshot to the head. `None` if `read` cannot tell of one.
fn add_up(
    image: &VolumeImage,
    snapshots: &[(u64, u64)],
    read: impl Fn(Option<u64>, u64, &Versions) -> Result<Option<Versions>>,
) -> Result<Option<Space>> {
    let header = &image.header;
    let (mut space, mut earlier) = (Space::default(), Versions::default());
    // The last snapshot, with the objects that it has added and their bytes.
    let mut last: Option<(u64, Vec<(u64, u64)>)> = None;
    for (snapshot, size) in snapshots.iter().map(|(number, size)| (Some(*number), *size)).chain([(None, header.size)]) {
        let Some(now) = read(snapshot, size, &earlier)? else { return Ok(None) };
        if let Some((number, added)) = last.take() {
            let written = added.iter().map(|(_, bytes)| bytes).sum();
            let replaced = added.iter().filter(|(object, _)| !now.agrees_on(&earlier, *object));
            space
                .snapshots
                .insert(number, SnapshotSpace { written, exclusive: replaced.map(|(_, bytes)| bytes).sum() });
        }
        let added: Vec<_> = now.unlike(&earlier).map(|object| (object, header.bytes_of(object, size))).collect();
        space.total += added.iter().map(|(_, bytes)| bytes).sum::<u64>();
        space.head = now.objects().map(|object| header.bytes_of(object, size)).sum();
        (last, earlier) = (snapshot.map(|number| (number, added)), now);
    }
    space.total = space.total.max(space.head);
    Ok(Some(space))
}

/// For images without fast-diff, in the pools where one listing costs less than asking for each object that they could have.
fn tally_by_listing(images: &[&VolumeImage]) -> Result<Vec<Option<Tally>>> {
    let mut by_pool: HashMap<_, (Pool, Vec<usize>)> = HashMap::new();
    for (index, image) in images.iter().enumerate().filter(|(_, image)| !image.header.has_fast_diff) {
        let Some(pool) = image.pool.data_pool_of(&image.header).if_present()? else { continue };
        let key = (pool.cluster().id().clone(), pool.number(), pool.namespace().clone());
        by_pool.entry(key).or_insert_with(|| (pool, Vec::new())).1.push(index);
    }
    let mut tallies = vec![None; images.len()];
    for (pool, indices) in by_pool.into_values() {
        let questions: u64 =
            indices.iter().map(|&index| images[index].header.size / images[index].header.object_size).sum();
        let objects = || pool.cluster().pool_fills().ok()?.get(&pool.number()).map(|fill| fill.objects);
        if questions <= FEW_QUESTIONS || objects().unwrap_or(0) > questions.saturating_mul(NAMES_PER_QUESTION) {
            continue;
        }
        if pool.status_if_listing_is_complete().is_none() {
            continue;
        }
        step(format_args!("listing the objects of pool {pool}"));
        let prefix_of = |&index: &usize| Some((images[index].header.object_prefix.as_deref()?, index));
        let by_prefix: HashMap<&str, usize> = indices.iter().filter_map(prefix_of).collect();
        by_prefix.values().for_each(|&index| tallies[index] = Some((0, 0)));
        pool.visit_objects(|name| {
            if let Some((prefix, digits)) = str::from_utf8(name).ok().and_then(|name| name.rsplit_once('.'))
                && let (Some(&index), Ok(number)) = (by_prefix.get(prefix), u64::from_str_radix(digits, 16))
                && let Some((count, last)) = &mut tallies[index]
            {
                (*count, *last) = (*count + 1, number.max(*last));
            }
            true
        })?;
    }
    Ok(tallies)
}
