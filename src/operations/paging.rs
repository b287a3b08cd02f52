//! Walks all of the driver's images, a page at a time.
//!
//! The order is that of clusterID, pool number, namespace, image name and a key within the image.
//! A token is a place in that order, so it stays good whatever is deleted.
//! No cluster is left out: the page that reaches a cluster which cannot be listed fails.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use super::Controller;
use crate::ceph::Pool;
use crate::config::Secrets;
use crate::error::{Result, bail, error};
use crate::id::{ImageName, digest};
use crate::resolve::finishing;
use crate::session::Session;
use crate::store::migration::cutover;
use crate::store::volume::record::encode;
use crate::store::{VolumeImage, scan_pool};

const MAX_ENTRIES: usize = 4096;
/// Keeps a reply within the 4 MiB that gRPC clients take.
const MAX_BYTES: usize = 3 << 20;
/// For an entry's IDs, numbers and condition.
const FIXED_BYTES: usize = 512;

/// What can be listed.
pub trait Listed {
    /// An upper estimate of what it adds to a reply, beyond what every entry has.
    fn more_bytes(&self) -> usize {
        0
    }
}

#[derive(Clone, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
struct Place(PoolPlace, String, String);

type PoolPlace = (String, u32, String);

fn place_of(pool: &Pool) -> PoolPlace {
    (pool.cluster().id().to_string(), pool.number().0, pool.namespace().to_string())
}

pub struct PageRequest {
    size: usize,
    after: Place,
}

pub struct Page<T> {
    pub entries: Vec<T>,
    /// Empty on the last page.
    pub next_token: String,
}

/// Gathers entries until it has more than a page.
pub struct Pager<'a, T> {
    request: &'a PageRequest,
    found: Vec<(Place, T)>,
    bytes: usize,
}

impl PageRequest {
    pub fn new(max_entries: i32, token: &str) -> Result<Self> {
        let size = usize::try_from(max_entries).map_err(|_| error!(Invalid, "max_entries must not be negative"))?;
        let decode = || {
            let bytes = URL_SAFE_NO_PAD.decode(token).ok()?;
            let (checksum, place) = bytes.split_first_chunk::<3>()?;
            serde_json::from_slice(place).ok().filter(|_| *checksum == digest(&[place]))
        };
        let after = if token.is_empty() { Some(Place::default()) } else { decode() };
        let after = after.ok_or_else(|| {
            error!(StaleListing, "starting_token is not one of this driver's; start again without one")
        })?;
        Ok(Self { size: if size == 0 { MAX_ENTRIES } else { size.min(MAX_ENTRIES) }, after })
    }

    pub fn pager<T>(&self) -> Pager<'_, T> {
        Pager { request: self, found: Vec::new(), bytes: 0 }
    }
}

impl<T: Listed> Pager<'_, T> {
    /// A tombstone keeps the place of its volume, so a delete between pages repeats nothing.
    pub fn add(&mut self, image: &VolumeImage, entries: Vec<(String, T)>) {
        self.add_named(&image.pool, &image.name.original(), entries);
    }

    pub fn add_named(&mut self, pool: &Pool, name: &ImageName, entries: Vec<(String, T)>) {
        let placed = entries.into_iter().map(|(key, entry)| (Place(place_of(pool), name.to_string(), key), entry));
        for (place, entry) in placed.filter(|(place, _)| *place > self.request.after) {
            self.bytes += FIXED_BYTES + entry.more_bytes();
            self.found.push((place, entry));
        }
    }

    fn is_full(&self) -> bool {
        self.found.len() > self.request.size || self.bytes > MAX_BYTES
    }

    /// Whether nothing of this name, or later, can belong on the page.
    fn is_full_before(&self, name: &str) -> bool {
        self.is_full() && self.found.last().is_some_and(|(place, _)| place.1 != name)
    }

    pub fn finish(mut self) -> Result<Page<T>> {
        let has_more = self.is_full();
        self.found.sort_by(|a, b| a.0.cmp(&b.0));
        self.found.dedup_by(|a, b| a.0 == b.0);
        let totals = self.found.iter().scan(0, |total, (_, entry)| {
            *total += FIXED_BYTES + entry.more_bytes();
            Some(*total)
        });
        // Even one that is too large for a page must not hold up those after it.
        let fitting = totals.take_while(|total| *total <= MAX_BYTES).count();
        self.found.truncate(fitting.clamp(1, self.request.size));
        let last = self.found.last().filter(|_| has_more).map(|(place, _)| encode(place)).transpose()?;
        let next_token = last.map(|place| URL_SAFE_NO_PAD.encode([&digest::<3>(&[&place])[..], &place].concat()));
        Ok(Page {
            entries: self.found.into_iter().map(|(_, entry)| entry).collect(),
            next_token: next_token.unwrap_or_default(),
        })
    }
}

/// `entries_of` is given each image whose record is this instance's, and returns what to
/// list for it, each entry with a key.
pub fn walk_images<T: Listed>(
    controller: &Controller,
    request: &PageRequest,
    secrets: &Secrets,
    mut entries_of: impl FnMut(&Session, &VolumeImage) -> Result<Vec<(String, T)>>,
) -> Result<Page<T>> {
    let (mut pager, Place(first_pool, first_image, _)) = (request.pager(), &request.after);
    for cluster in controller.backend.all_clusters()? {
        if cluster.as_str() < first_pool.0.as_str() {
            continue;
        }
        let session = controller.backend.connect_for_listing(&cluster, secrets)?;
        for pool in session.all_pools()? {
            let start = match place_of(&pool).cmp(first_pool) {
                std::cmp::Ordering::Less => continue,
                std::cmp::Ordering::Equal => first_image.as_str(),
                std::cmp::Ordering::Greater => "",
            };
            scan_pool(&pool, start, |image| {
                if pager.is_full_before(image.name.original().as_str()) {
                    return Ok(false);
                }
                if !is_of_this_instance(controller, image) {
                    return Ok(true);
                }
                if cutover::is_underway(image) {
                    // Neither image of a move counts as the volume during its last steps. The new image may belong on an earlier page.
                    finishing::finish_move(&session, image)?;
                    bail!(StaleListing, "{image} was moved during the listing; start the listing again");
                }
                if image.is_where_its_id_leads() && !finishing::is_unlisted_copy(&session, image)? {
                    pager.add(image, entries_of(&session, image)?);
                }
                Ok(true)
            })?
            .log();
            if pager.is_full_before("") {
                return pager.finish();
            }
        }
    }
    pager.finish()
}

fn is_of_this_instance(controller: &Controller, image: &VolumeImage) -> bool {
    image.record.as_ref().is_some_and(|record| record.instance == controller.backend.instance.as_str())
}
