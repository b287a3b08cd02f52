//! Looks for an image that `rbd migration` or `rbd rename` has taken from where its ID leads.
//!
//! The search reads the header of every image, so it runs only for a volume that has vanished without a delete.

use super::marker::MarkerKey;
use super::original::is_renamed_original;
use crate::ceph::{MarkerKind, Pool};
use crate::error::{Result, bail};
use crate::id::ClusterId;
use crate::session::Session;
use crate::store::image::VolumeImage;
use crate::store::moved::pools_within_reach;
use crate::store::record::{Record, State};
use crate::store::scan::find_in_pool;

/// A volume that a lookup has not found.
pub struct Missing<'a> {
    pub key: MarkerKey,
    /// The pools that its ID leads to.
    pub origin: &'a [Pool],
    /// The cluster that its ID names, if `origin` may lack the forwarding markers of its moves.
    pub unsigned_cluster: Option<&'a ClusterId>,
    pub is_its_record: &'a dyn Fn(&Record) -> bool,
    /// Recognises an image of ceph-csi's that has not been adopted.
    pub is_its_unrecorded_image: &'a dyn Fn(&VolumeImage) -> Result<bool>,
}

impl Missing<'_> {
    /// Fails if an image may still be the volume. If the driver has deleted the volume, all such images are backups.
    pub fn ensure_no_image_is_left(&self, session: &Session) -> Result<()> {
        if self.key.is_in_any(MarkerKind::Deleted, self.origin)? {
            return Ok(());
        }
        let pools = pools_within_reach(session, self.origin, self.unsigned_cluster)?;
        if self.key.is_in_any(MarkerKind::Deleted, &pools)? {
            return Ok(());
        }
        for pool in &pools {
            if let Some(stray) = find_in_pool(pool, |image| self.may_be(image))? {
                bail!(
                    Precondition,
                    "the volume is not where its ID leads, and {stray} of cluster \"{}\" may be the volume after \
                     `rbd migration` or `rbd rename`; if it is, take it back with `rbd-csi import` or remove it, and if it \
                     is a backup, give it another name",
                    pool.cluster().id()
                );
            }
        }
        Ok(())
    }

    fn may_be(&self, image: &VolumeImage) -> Result<bool> {
        // A migrated image cannot be told from a backup: both have the volume's name and record, and a new RBD image ID.
        if let Some(record) = &image.record {
            return Ok(record.state == State::Live && (self.is_its_record)(record));
        }
        match image.foreign_record()? {
            Some(record) if (self.is_its_record)(&record) => {
                Ok(record.state == State::Live && is_renamed_original(image, &record.id)?)
            }
            _ => (self.is_its_unrecorded_image)(image),
        }
    }
}
