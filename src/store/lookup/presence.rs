//! Markers that say "this volume has been in this pool", and that outlive the volume's image.
//!
//! They are written only where the volume's ID does not show that by itself. After a failover, a marker tells a volume
//! that has been deleted at this site from a volume that never left the other site.

use crate::ceph::{Pool, if_readable};
use crate::error::Result;
use crate::id::{Handle, Target, VolumeId, digest};
use crate::session::Session;
use crate::store::image::VolumeImage;
use crate::store::moved::PoolHistory;

/// The key of one volume's marker.
pub struct PresenceMarker(String);

impl PresenceMarker {
    pub fn of_id(id: &VolumeId) -> Self {
        Self::new(&id.to_string())
    }

    /// The handles of one image differ from site to site in their clusterID and pool.
    pub fn of_handle(handle: &Handle) -> Self {
        match &handle.target {
            Target::Journaled(_, uuid) => Self::new(uuid.as_str()),
            Target::InTree(_, image) => Self::new(image.as_str()),
        }
    }

    fn new(text: &str) -> Self {
        Self(hex::encode(digest::<16>(&[text.as_bytes()])))
    }

    pub fn is_in(&self, pool: &Pool) -> Result<bool> {
        Ok(if_readable(pool.has_presence_marker(&self.0))?)
    }

    pub fn is_in_cluster(&self, session: &Session) -> Result<bool> {
        for pool in session.all_pools()? {
            if self.is_in(&pool)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A failure is only logged, because a full pool must not block a delete.
    fn write_in(&self, pool: &Pool) {
        if pool.has_presence_marker(&self.0).unwrap_or(false) {
            return;
        }
        if let Err(cause) = pool.write_presence_marker(&self.0) {
            tracing::warn!("{cause}");
        }
    }
}

/// Marks the volume's pool, unless that is the pool that the volume's ID was issued in.
pub fn mark_if_foreign(image: &VolumeImage) {
    let Some(record) = &image.record else { return };
    let (id, pool) = (&record.id, &image.pool);
    if PoolHistory::of(&id.cluster, &id.token, std::slice::from_ref(pool)) != PoolHistory::Intact {
        PresenceMarker::of_id(id).write_in(pool);
    }
    if let Some(handle) = &record.handle {
        mark_handle_if_foreign(image, handle);
    }
}

/// Does the same for a volume of ceph-csi's, which may have no record.
pub fn mark_handle_if_foreign(image: &VolumeImage, handle: &Handle) {
    let is_in_issuing_pool = match &handle.target {
        Target::Journaled(number, _) => *number == image.pool.number(),
        Target::InTree(..) => true,
    };
    if handle.cluster != *image.pool.cluster().id() || !is_in_issuing_pool {
        PresenceMarker::of_handle(handle).write_in(&image.pool);
    }
}

/// Marks the pool that a volume is about to leave, if the volume can have backups that do not show that they are copies.
/// Such backups are from before its adoption, or have a record that version 0.1 wrote.
pub fn mark_before_move(source: &VolumeImage) {
    let Some(record) = &source.record else { return };
    if record.image_id.is_none() {
        PresenceMarker::of_id(&record.id).write_in(&source.pool);
    }
    if let Some(handle) = &record.handle {
        PresenceMarker::of_handle(handle).write_in(&source.pool);
    }
}
