//! Recognizes a pool that has volumes whose IDs contain the number of another pool.

use crate::ceph::{CephError, Pool, PoolMirrorMode};
use crate::id::PoolNumber;

/// Returns the attribute of the trash object which says that volumes with this pool number have come to a pool.
pub fn successor_attribute(number: PoolNumber) -> String {
    format!("rbd-csi.pool.{}", number.0)
}

/// Returns true if the pool has the [`successor_attribute`] for `number`, or is mirrored and so receives volumes with
/// another site's pool numbers.
pub fn is_successor(pool: &Pool, number: PoolNumber) -> Result<bool, CephError> {
    if pool.trash_attributes()?.contains_key(&successor_attribute(number)) {
        return Ok(true);
    }
    Ok(pool.mirror_mode()? != Some(PoolMirrorMode::Disabled))
}
