//! The key under which a pool keeps its markers about one volume.

use super::kind::MarkerKind;
use crate::ceph::{ImageId, Pool, if_readable};
use crate::error::Result;
use crate::id::{CephCsiHandle, HandleTarget, VolumeId, digest};
use crate::store::volume::record::Record;

pub struct MarkerKey(String);

impl MarkerKey {
    pub fn of_id(id: &VolumeId) -> Self {
        Self::new(&id.to_string())
    }

    /// Returns the key for a ceph-csi handle. The key leaves out the clusterID and the pool, because those parts of a
    /// handle differ from site to site.
    pub fn of_handle(handle: &CephCsiHandle) -> Self {
        match &handle.target {
            HandleTarget::Journaled(_, uuid) => Self::new(uuid.as_str()),
            HandleTarget::InTree(_, image) => Self::new(image.as_str()),
        }
    }

    /// Returns the key for the source image of an unfinished move.
    pub fn of_move_source(image: &ImageId) -> Self {
        Self::new(&format!("move@{image}"))
    }

    /// Returns all keys of a volume. An adopted volume has two keys, because calls name the volume by its handle, while
    /// the IDs of its snapshots contain the volume's ID.
    pub fn all_of(record: &Record) -> Vec<Self> {
        let mut keys = vec![Self::of_id(&record.id)];
        if let Some(handle) = &record.handle {
            keys.push(Self::of_handle(handle));
        }
        keys
    }

    fn new(text: &str) -> Self {
        Self(hex::encode(digest::<16>(&[text.as_bytes()])))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Reads the marker's value. A pool that the Ceph user may not read counts as having no markers.
    pub fn read(&self, kind: MarkerKind, pool: &Pool) -> Result<Option<String>> {
        Ok(if_readable(kind.read(pool, &self.0))?)
    }

    pub fn is_in_any(&self, kind: MarkerKind, pools: &[Pool]) -> Result<bool> {
        for pool in pools {
            if self.read(kind, pool)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn erase(&self, kind: MarkerKind, pool: &Pool) -> Result<()> {
        if let Some(value) = self.read(kind, pool)? {
            kind.remove(pool, &self.0, &value)?;
        }
        Ok(())
    }
}
