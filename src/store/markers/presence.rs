//! Markers that say "this volume has been in this pool", and that outlive the volume's image.
//!
//! A marker is written only in a pool that the volume's ID was not issued in. After a failover, the marker
//! distinguishes a volume that has been deleted at this site from a volume that exists only at the other site. A move
//! erases the marker, so the marker is written only under the lock on the volume's name, or for an image that cannot be
//! moved.

use super::key::MarkerKey;
use super::kind::MarkerKind;
use crate::ceph::Pool;
use crate::error::Result;
use crate::id::{CephCsiHandle, HandleTarget};
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::markers::pool_history::PoolHistory;
use crate::store::volume::image::VolumeImage;

pub fn has_been_in_cluster(session: &Session, key: &MarkerKey) -> Result<bool> {
    key.is_in_any(MarkerKind::Present, &session.all_pools()?)
}

/// Returns true if a move has taken the volume out of the pool. The result is true only for the volumes that
/// `prepare_to_leave` marks.
pub fn has_left(pool: &Pool, key: &MarkerKey) -> Result<bool> {
    Ok(key.read(MarkerKind::Left, pool)?.is_some())
}

/// Writes a marker unless it exists. A failure is only logged, because a full pool must not block a delete or a move.
fn mark(kind: MarkerKind, key: &MarkerKey, pool: &Pool) {
    if matches!(key.read(kind, pool), Ok(Some(_))) {
        return;
    }
    if let Err(cause) = kind.write(pool, key.as_str(), "1") {
        tracing::warn!("{cause}");
    }
}

/// Marks the volume's pool, unless that is the pool that the volume's ID was issued in.
pub fn mark_if_foreign(lock: &LockedName, image: &VolumeImage) {
    lock.assert_covers(&image.pool, &image.name);
    let Some(record) = &image.record else { return };
    let id = &record.id;
    let pool = &image.pool;
    if PoolHistory::of(&id.cluster, &id.token, std::slice::from_ref(pool)) != PoolHistory::Intact {
        mark(MarkerKind::Present, &MarkerKey::of_id(id), pool);
    }
    if let Some(handle) = &record.handle {
        mark_handle_if_foreign(image, handle);
    }
}

/// Marks the image's pool, unless ceph-csi issued the handle in that pool. The image need not have a record.
pub fn mark_handle_if_foreign(image: &VolumeImage, handle: &CephCsiHandle) {
    let is_in_issuing_pool = match &handle.target {
        HandleTarget::Journaled(number, _) => *number == image.pool.number(),
        HandleTarget::InTree(..) => true,
    };
    if handle.cluster != *image.pool.cluster().id() || !is_in_issuing_pool {
        mark(MarkerKind::Present, &MarkerKey::of_handle(handle), &image.pool);
    }
}

/// Erases the presence markers, which would suggest after a move that the volume has been deleted here. Call this
/// function before the cutover is decided.
///
/// The function also records that the volume has left, if the volume can have backups that cannot be recognised as
/// copies. Such backups are from before the volume's adoption, or have a record that version 0.1 wrote.
pub fn prepare_to_leave(lock: &LockedName, source: &VolumeImage) -> Result<()> {
    lock.assert_covers(&source.pool, &source.name);
    let record = source.own_record()?;
    for key in MarkerKey::all_of(record) {
        key.erase(MarkerKind::Present, &source.pool)?;
    }
    if record.image_id.is_none() {
        mark(MarkerKind::Left, &MarkerKey::of_id(&record.id), &source.pool);
    }
    if let Some(handle) = &record.handle {
        mark(MarkerKind::Left, &MarkerKey::of_handle(handle), &source.pool);
    }
    Ok(())
}
