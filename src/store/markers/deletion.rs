//! Markers that say "the driver has deleted this volume". They make a repeated delete safe.
//!
//! A copy counts as the volume once its original is gone, so without a marker a repeated delete would remove a backup.
//! A marker names the image that was deleted, so that the delete of a copy can be resumed. A marker expires after 30
//! days.

use std::time::Duration;

use rustix::io::Errno;

use super::key::MarkerKey;
use super::kind::MarkerKind;
use crate::ceph::{ImageId, Pool, if_readable};
use crate::error::Result;
use crate::store::volume::image::VolumeImage;
use crate::store::volume::record::{Record, unix_time};

const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// The value of a marker.
struct Deletion {
    image_id: String,
    /// When the volume was deleted, in seconds since 1970.
    time: u64,
}

impl Deletion {
    fn encode(&self) -> String {
        format!("{} {}", self.image_id, self.time)
    }

    fn decode(value: &str) -> Option<Self> {
        let mut fields = value.split(' ');
        let image_id = fields.next()?.to_owned();
        let time = fields.next()?.parse().ok()?;
        Some(Self { image_id, time })
    }
}

/// Writes the volume's deletion markers. Call this function when the delete can no longer be refused, and before the
/// image loses its name.
pub fn mark(image: &VolumeImage) -> Result<()> {
    let Some(record) = &image.record else { return Ok(()) };
    for key in MarkerKey::all_of(record) {
        mark_as(image, &key)?;
    }
    Ok(())
}

/// Writes the deletion marker under a key that the image's record does not give, such as the handle of a snapshot that
/// ceph-csi took.
pub fn mark_as(image: &VolumeImage, key: &MarkerKey) -> Result<()> {
    let value = Deletion { image_id: image.image_id.to_string(), time: unix_time() }.encode();
    match MarkerKind::Deleted.write(&image.pool, key.as_str(), &value) {
        // A full pool must not block a delete.
        Err(cause) if matches!(cause.errno, Errno::DQUOT | Errno::NOSPC) => tracing::warn!("{cause}"),
        outcome => outcome?,
    }
    Ok(())
}

/// Erases the markers of a volume that exists again, or that goes on to exist in another pool.
pub fn erase(record: &Record, pool: &Pool) -> Result<()> {
    for key in MarkerKey::all_of(record) {
        key.erase(MarkerKind::Deleted, pool)?;
    }
    Ok(())
}

/// Erases the marker that a tombstone gets if it goes to the trash during a move.
pub fn erase_as_move_source(image: &VolumeImage) -> Result<()> {
    MarkerKey::of_move_source(&image.image_id).erase(MarkerKind::Deleted, &image.pool)
}

/// Returns the ID of the image that the driver has deleted in this pool as the volume, or `None` if there is no marker.
pub fn deleted_image(key: &MarkerKey, pool: &Pool) -> Result<Option<ImageId>> {
    let Some(value) = key.read(MarkerKind::Deleted, pool)? else { return Ok(None) };
    Ok(Deletion::decode(&value).map(|deletion| ImageId::new(&deletion.image_id)))
}

/// Whether a marker that was written at `time`, in seconds since 1970, may be removed.
pub fn has_expired(time: u64) -> bool {
    unix_time().saturating_sub(time) > LIFETIME.as_secs()
}

pub fn remove_expired(pool: &Pool) -> Result<()> {
    for (key, value) in if_readable(MarkerKind::Deleted.list(pool))? {
        let Some(deletion) = Deletion::decode(&value) else { continue };
        if has_expired(deletion.time) {
            MarkerKind::Deleted.remove(pool, &key, &value)?;
        }
    }
    Ok(())
}
