//! The handles of ceph-csi that a hand-back has begun to give a volume or a snapshot.
//!
//! A hand-back lists a handle before it stores a key or makes a clone for that handle, so that a delete can find them.
//! A handle is derived from an ID, so every copy of the image would derive the same handle and the same key name. The
//! list therefore counts only on the image that it was written for, and the delete of a backup removes nothing.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::ceph::ImageId;
use crate::error::Result;
use crate::id::CephCsiHandle;
use crate::kms::{Encryption, VolumeKey};
use crate::store::volume::image::VolumeImage;

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct PlannedHandles {
    /// RBD's ID of the image that the list was written for.
    image: String,
    /// A handle names a pool, so a volume that was moved between two runs has several handles.
    handles: Vec<CephCsiHandle>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl PlannedHandles {
    pub fn is_empty(&self) -> bool {
        self.handles.is_empty()
    }

    /// Returns the handles, or an empty list if they were written for another image.
    pub fn on(&self, image: &ImageId) -> &[CephCsiHandle] {
        if self.image == image.as_str() { &self.handles } else { &[] }
    }

    pub fn add(&mut self, image: &ImageId, handle: &CephCsiHandle) {
        if self.image != image.as_str() {
            *self = Self { image: image.to_string(), ..Self::default() };
        }
        if !self.handles.contains(handle) {
            self.handles.push(handle.clone());
        }
    }

    /// Makes the list count on the target of a move, if the list has counted on the source.
    pub fn follow_move(&mut self, source: &ImageId, target: &ImageId) {
        if self.image == source.as_str() {
            self.image = target.to_string();
        }
    }
}

/// Whether another site or a group snapshot of ceph-csi may have come to depend on a key that a hand-back has stored
/// for this image. Such a key must stay in the KMS.
pub fn may_be_needed_elsewhere(image: &VolumeImage) -> Result<bool> {
    let is_shared = image.encryption().is_some_and(|encryption| encryption.shared);
    Ok(is_shared || image.pool.is_mirrored(&image.image_id)?)
}

/// Returns the keys that ceph-csi would look for under these handles, for an image that has the encryption `present`.
pub fn keys_for_handles(present: &Encryption, handles: &[CephCsiHandle]) -> Encryption {
    let mut keys = Vec::new();
    for handle in handles {
        keys.push(VolumeKey { name: handle.to_string(), ..VolumeKey::default() });
    }
    Encryption { keys, retired: Vec::new(), shared: false, skips_tenants: true, ..present.clone() }
}
