//! Attributes of a pool's trash object that record which volumes have come to the pool or have left it.

use crate::ceph::{CephError, Pool};
use crate::id::{PoolNumber, digest};
use crate::session::successor_attribute;

const FORWARDING_PREFIX: &str = "rbd-csi.moved-to.";

/// Records, once for each connection, that the connection's clusterID has led to this pool.
///
/// The write also creates the pool's trash object early. A full pool cannot create that object, and no image can be
/// removed without it.
pub fn mark_as_served(pool: &Pool) {
    if let Err(cause) = pool.set_trash_attribute_once(&served_attribute(pool), "served") {
        tracing::warn!("{cause}");
    }
}

/// Whether any process has ever taken a lock in the pool under this clusterID.
pub fn has_been_served(pool: &Pool) -> Result<bool, CephError> {
    Ok(pool.trash_attributes()?.contains_key(&served_attribute(pool)))
}

fn served_attribute(pool: &Pool) -> String {
    let cluster = pool.cluster().id().as_str();
    format!("rbd-csi.cluster.{}", hex::encode(digest::<16>(&[cluster.as_bytes()])))
}

/// Records that volumes whose IDs contain the pool number `number` have come to this pool.
pub fn mark_as_successor(pool: &Pool, number: PoolNumber) -> Result<(), CephError> {
    pool.set_trash_attribute(&successor_attribute(number), "served")
}

/// Records that volumes have been moved from this pool to the location that `text` describes.
pub fn add_forwarding_marker(pool: &Pool, text: &str) -> Result<(), CephError> {
    let name = format!("{FORWARDING_PREFIX}{}", hex::encode(digest::<8>(&[text.as_bytes()])));
    pool.set_trash_attribute(&name, text)
}

/// Returns the text of each forwarding marker. The list is empty if no volume has been moved out of the pool.
pub fn forwarding_markers(pool: &Pool) -> Result<Vec<Vec<u8>>, CephError> {
    let mut markers = Vec::new();
    for (name, text) in pool.trash_attributes()? {
        if name.starts_with(FORWARDING_PREFIX) {
            markers.push(text);
        }
    }
    Ok(markers)
}
