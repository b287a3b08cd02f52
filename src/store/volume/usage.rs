//! How much of a pool's space an image takes.

use std::collections::{BTreeMap, HashMap};

use super::image::VolumeImage;
use crate::ceph::{Absent, LISTED_NAMES_PER_LOOKUP, ObjectVersions, Pool};
use crate::error::Result;
use crate::parallel;
use crate::progress::step;

/// The bytes in use before and after space was reclaimed, as `rbd du --exact` counts them.
pub struct Reclaimed {
    pub before: u64,
    pub after: u64,
}

pub fn used_bytes(image: &VolumeImage) -> Result<u64> {
    let opened = image.open_without_watch()?;
    step(format_args!("measuring {image}"));
    let mut total = 0;
    for window in opened.data_windows(0, false)? {
        total += opened.used_bytes(window, true)?;
    }
    Ok(total)
}

/// The bytes of an image's own objects, each counted whole, as `rbd du` does.
#[derive(Default)]
pub struct SpaceUsage {
    /// The bytes that the image would hold if it had no snapshots.
    pub head: u64,
    /// The bytes of the head, plus the bytes that only snapshots hold. Hidden snapshots count too.
    pub total: u64,
    /// The space of each snapshot, by the snapshot's number.
    pub snapshots: BTreeMap<u64, SnapshotSpace>,
}

#[derive(Clone, Copy, Default)]
pub struct SnapshotSpace {
    /// The bytes that were written between the previous snapshot and this snapshot.
    pub written: u64,
    /// The part of `written` that was overwritten before the next snapshot or in the head. Removing the snapshot would
    /// free these bytes.
    pub exclusive: u64,
}

/// What a listing of the data pool shows of one image.
#[derive(Clone, Copy, Default)]
struct ListedObjects {
    count: u64,
    highest_number: u64,
}

/// An object that a snapshot or the head has written.
struct WrittenObject {
    number: u64,
    bytes: u64,
}

const IMAGES_AT_ONCE: usize = 8;
/// Up to this many objects, each object is always looked up by name, and the pool is not listed.
const MAX_LOOKUPS_WITHOUT_LISTING: u64 = 8192;

/// Measures the images in parallel, and returns the results in the same order. `on_done` is called after each image.
pub fn measure_all(images: &[&VolumeImage], on_done: &(dyn Fn() + Sync)) -> Result<Vec<SpaceUsage>> {
    let listed = count_objects_by_listing(images)?;
    let results =
        parallel::map(images.iter().zip(listed).collect(), IMAGES_AT_ONCE, |(image, listed): (&&VolumeImage, _)| {
            let space = measure(image, listed)?;
            on_done();
            Ok(space)
        });
    results.into_iter().collect()
}

fn measure(image: &VolumeImage, listed: Option<ListedObjects>) -> Result<SpaceUsage> {
    let VolumeImage { pool, image_id, header, .. } = image;
    // An image whose data pool has been deleted holds no data.
    if pool.data_pool_of(header).if_present()?.is_none() {
        return Ok(SpaceUsage::default());
    }

    // A listing tells nothing about snapshots, so it is enough only for an image that has no snapshots.
    let snapshots = pool.snapshot_sizes(image_id)?;
    if snapshots.is_empty()
        && let Some(listed) = listed
    {
        if listed.count == 0 {
            return Ok(SpaceUsage::default());
        }
        // Only the last object can be shorter than the object size.
        let head = (listed.count - 1) * header.object_size + header.bytes_of(listed.highest_number, header.size);
        return Ok(SpaceUsage { head, total: head, ..SpaceUsage::default() });
    }

    if header.has_fast_diff {
        let from_object_maps = add_up(image, &snapshots, |snapshot, size, earlier| {
            Ok(pool.mapped_versions(image_id, header, snapshot, size, earlier)?)
        })?;
        if let Some(space) = from_object_maps {
            return Ok(space);
        }
    }

    let from_objects =
        add_up(image, &snapshots, |snapshot, size, _| Ok(Some(pool.object_versions(header, snapshot, size)?)))?;
    Ok(from_objects.unwrap_or_default())
}

/// Adds up the space from the oldest snapshot to the head. `snapshots` has the number and the size of each snapshot.
///
/// `read` returns the objects of one snapshot, or of the head if it is given no snapshot. If `read` returns `None`,
/// this function returns `None` too.
fn add_up(
    image: &VolumeImage,
    snapshots: &[(u64, u64)],
    read: impl Fn(Option<u64>, u64, &ObjectVersions) -> Result<Option<ObjectVersions>>,
) -> Result<Option<SpaceUsage>> {
    let header = &image.header;
    let mut snapshots_and_head: Vec<_> = snapshots.iter().map(|(number, size)| (Some(*number), *size)).collect();
    snapshots_and_head.push((None, header.size));

    let mut space = SpaceUsage::default();
    let mut previous_snapshot = None;
    let mut previous_versions = ObjectVersions::default();
    let mut written: Vec<WrittenObject> = Vec::new();
    for (snapshot, size) in snapshots_and_head {
        let Some(versions) = read(snapshot, size, &previous_versions)? else { return Ok(None) };

        // Only now is it known which objects of the previous snapshot have been overwritten.
        if let Some(number) = previous_snapshot {
            let mut of_snapshot = SnapshotSpace::default();
            for object in &written {
                of_snapshot.written += object.bytes;
                if !versions.agrees_on(&previous_versions, object.number) {
                    of_snapshot.exclusive += object.bytes;
                }
            }
            space.snapshots.insert(number, of_snapshot);
        }

        written.clear();
        for number in versions.differing_from(&previous_versions) {
            let bytes = header.bytes_of(number, size);
            space.total += bytes;
            written.push(WrittenObject { number, bytes });
        }
        space.head = versions.objects().map(|object| header.bytes_of(object, size)).sum();
        previous_snapshot = snapshot;
        previous_versions = versions;
    }
    space.total = space.total.max(space.head);
    Ok(Some(space))
}

/// Counts the objects of the images that have no fast-diff, in each data pool where one listing is cheaper than looking
/// up every possible object. The result has one entry for each image, which is `None` if the image was not counted.
fn count_objects_by_listing(images: &[&VolumeImage]) -> Result<Vec<Option<ListedObjects>>> {
    let mut by_pool: HashMap<_, (Pool, Vec<usize>)> = HashMap::new();
    for (index, image) in images.iter().enumerate() {
        if image.header.has_fast_diff {
            continue;
        }
        let Some(pool) = image.pool.data_pool_of(&image.header).if_present()? else { continue };
        let key = (pool.cluster().id().clone(), pool.number(), pool.namespace().clone());
        let (_, indices) = by_pool.entry(key).or_insert_with(|| (pool, Vec::new()));
        indices.push(index);
    }

    let mut listed = vec![None; images.len()];
    for (pool, indices) in by_pool.into_values() {
        let mut lookups = 0;
        for &index in &indices {
            lookups += images[index].header.size / images[index].header.object_size;
        }
        if !is_listing_cheaper(&pool, lookups) || pool.status_if_listing_is_complete().is_none() {
            continue;
        }

        step(format_args!("listing the objects of pool {pool}"));
        let mut by_prefix: HashMap<&str, usize> = HashMap::new();
        for index in indices {
            if let Some(prefix) = &images[index].header.object_prefix {
                by_prefix.insert(prefix, index);
            }
        }
        for &index in by_prefix.values() {
            listed[index] = Some(ListedObjects::default());
        }
        pool.visit_objects(|name| {
            if let Some((prefix, number)) = parse_object_name(name)
                && let Some(&index) = by_prefix.get(prefix)
                && let Some(objects) = &mut listed[index]
            {
                objects.count += 1;
                objects.highest_number = objects.highest_number.max(number);
            }
            true
        })?;
    }
    Ok(listed)
}

/// Whether listing the whole pool is cheaper than `lookups` lookups by name. A pool of unknown size counts as empty.
fn is_listing_cheaper(pool: &Pool, lookups: u64) -> bool {
    if lookups <= MAX_LOOKUPS_WITHOUT_LISTING {
        return false;
    }
    let Ok(fills) = pool.cluster().pool_stats() else { return true };
    let Some(fill) = fills.get(&pool.number()) else { return true };
    fill.objects <= lookups.saturating_mul(LISTED_NAMES_PER_LOOKUP)
}

/// Splits the name of a data object into its image's prefix and its object number.
fn parse_object_name(name: &[u8]) -> Option<(&str, u64)> {
    let (prefix, digits) = str::from_utf8(name).ok()?.rsplit_once('.')?;
    let number = u64::from_str_radix(digits, 16).ok()?;
    Some((prefix, number))
}
