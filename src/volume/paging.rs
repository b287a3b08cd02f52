//! Walks all of the driver's images, a page at a time.
//!
//! The order is that of clusterID, pool number, image name and a key within the image. A token
//! is a place in that order, so it stays good whatever is deleted.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use super::record::encode;
use super::{Session, Stored, Volumes};
use crate::ceph::Pool;
use crate::config::Secrets;
use crate::error::{Kind, Result, ensure, error};
use crate::id::{ClusterId, ImageName, digest};

/// Keeps a reply within the 4 MiB that gRPC clients take.
const MAX_ENTRIES: usize = 4096;

#[derive(Clone, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
struct Place(String, u32, String, String);

pub struct PageRequest {
    size: usize,
    after: Place,
}

pub struct Page<T> {
    pub entries: Vec<T>,
    /// Empty on the last page.
    pub next_token: String,
}

/// Gathers entries until it has one more than a page.
pub struct Pager<'a, T> {
    request: &'a PageRequest,
    found: Vec<(Place, T)>,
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
        let after =
            after.ok_or_else(|| error!(Busy, "starting_token is not one of this driver's; start again without one"))?;
        Ok(Self { size: if size == 0 { MAX_ENTRIES } else { size.min(MAX_ENTRIES) }, after })
    }

    pub fn pager<T>(&self) -> Pager<'_, T> {
        Pager { request: self, found: Vec::new() }
    }
}

impl<T> Pager<'_, T> {
    /// A tombstone keeps the place of its volume, so a delete between pages repeats nothing.
    pub fn add(&mut self, stored: &Stored, entries: Vec<(String, T)>) {
        self.add_named(&stored.pool, &stored.name.original(), entries);
    }

    pub fn add_named(&mut self, pool: &Pool, name: &ImageName, entries: Vec<(String, T)>) {
        let (cluster, pool) = (pool.cluster().id(), pool.number().0);
        let placed =
            entries.into_iter().map(|(key, entry)| (Place(cluster.to_string(), pool, name.to_string(), key), entry));
        self.found.extend(placed.filter(|(place, _)| *place > self.request.after));
    }

    /// Whether nothing of this name, or later, can belong on the page.
    fn is_full_before(&self, name: &str) -> bool {
        self.found.len() > self.request.size && self.found.last().is_some_and(|(place, _)| place.2 != name)
    }

    pub fn finish(mut self) -> Result<Page<T>> {
        self.found.sort_by(|a, b| a.0.cmp(&b.0));
        self.found.dedup_by(|a, b| a.0 == b.0);
        let has_more = self.found.len() > self.request.size;
        self.found.truncate(self.request.size);
        let last = self.found.last().filter(|_| has_more).map(|(place, _)| encode(place)).transpose()?;
        let next_token = last.map(|place| URL_SAFE_NO_PAD.encode([&digest::<3>(&[&place])[..], &place].concat()));
        Ok(Page {
            entries: self.found.into_iter().map(|(_, entry)| entry).collect(),
            next_token: next_token.unwrap_or_default(),
        })
    }
}

impl Volumes {
    /// `entries_of` is given each image whose record is this instance's, and returns what to
    /// list for it, each entry with a key.
    pub fn page<T>(
        &self,
        request: &PageRequest,
        secrets: &Secrets,
        mut entries_of: impl FnMut(&Session, &Stored) -> Result<Vec<(String, T)>>,
    ) -> Result<Page<T>> {
        let (mut pager, Place(first_cluster, first_pool, first_image, _)) = (request.pager(), &request.after);
        for session in self.sessions(secrets, |cluster| cluster.as_str() >= first_cluster.as_str())? {
            let session = session?;
            for pool in session.all_pools()? {
                let start = match (session.cluster.id().as_str(), pool.number().0).cmp(&(first_cluster, *first_pool)) {
                    std::cmp::Ordering::Less => continue,
                    std::cmp::Ordering::Equal => first_image.as_str(),
                    std::cmp::Ordering::Greater => "",
                };
                session.scan(&pool, start, |stored| {
                    if pager.is_full_before(stored.name.original().as_str()) {
                        return Ok(false);
                    }
                    if self.is_own(stored) {
                        pager.add(stored, entries_of(&session, stored)?);
                    }
                    Ok(true)
                })?;
                if pager.is_full_before("") {
                    return pager.finish();
                }
            }
        }
        pager.finish()
    }

    /// The clusters that there are credentials for, connected one by one.
    pub fn sessions(
        &self,
        secrets: &Secrets,
        wanted: impl Fn(&ClusterId) -> bool,
    ) -> Result<impl Iterator<Item = Result<Session>>> {
        let (config, mut reachable) = (&self.backend.config, Vec::new());
        let clusters = config.cluster_ids();
        ensure!(!clusters.is_empty(), Unavailable, "the config lists no cluster");
        for cluster in clusters.iter().filter(|cluster| wanted(cluster)) {
            match config.access(cluster, secrets) {
                Err(error) if error.kind == Kind::Unauthenticated && clusters.len() > 1 => {
                    tracing::warn!("left out: {error}")
                }
                access => reachable.push(access?),
            }
        }
        Ok(reachable.into_iter().map(|access| self.backend.connect_with(access)))
    }

    fn is_own(&self, stored: &Stored) -> bool {
        stored.is_where_its_id_leads()
            && stored.record.as_ref().is_some_and(|record| record.instance == self.backend.instance.as_str())
    }
}
