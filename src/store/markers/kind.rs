//! Omap keys of a pool's trash object that say something about one volume, and that outlive the volume's image.
//!
//! RBD reads only the keys of this object that start with `id_`.

use std::collections::BTreeMap;

use rustix::io::Errno;

use crate::ceph::{CephError, Pool, TRASH};

#[derive(Clone, Copy)]
pub enum MarkerKind {
    /// The volume has been in this pool, and has not been moved away since.
    Present,
    /// The volume has been moved out of this pool.
    Left,
    /// The driver has deleted the volume in this pool.
    Deleted,
    /// The driver has deleted the listed snapshots of the volume.
    DeletedSnapshots,
}

impl MarkerKind {
    pub fn write(self, pool: &Pool, key: &str, value: &str) -> Result<(), CephError> {
        pool.write_values(TRASH, [(self.omap_key(key).as_str(), value)])
    }

    /// Fails with ECANCELED unless the marker's value is still `old`. A missing marker has an empty value.
    pub fn swap(self, pool: &Pool, key: &str, old: &str, new: &str) -> Result<(), CephError> {
        pool.swap_value(TRASH, &self.omap_key(key), old.as_bytes(), Some(new.as_bytes()))
    }

    pub fn read(self, pool: &Pool, key: &str) -> Result<Option<String>, CephError> {
        let value = pool.read_value(TRASH, &self.omap_key(key))?;
        if value.is_empty() {
            return Ok(None);
        }
        Ok(Some(String::from_utf8_lossy(&value).into_owned()))
    }

    /// Returns the value of each marker of this kind, by its key.
    pub fn list(self, pool: &Pool) -> Result<BTreeMap<String, String>, CephError> {
        Ok(pool.read_values(TRASH, self.prefix())?.unwrap_or_default())
    }

    /// Does nothing if another process has removed the marker or changed its value.
    pub fn remove(self, pool: &Pool, key: &str, value: &str) -> Result<(), CephError> {
        match pool.remove_value(TRASH, &self.omap_key(key), value.as_bytes()) {
            Err(cause) if cause.errno == Errno::CANCELED => Ok(()),
            outcome => outcome,
        }
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Present => "rbd-csi.present.",
            Self::Left => "rbd-csi.left.",
            Self::Deleted => "rbd-csi.deleted.",
            Self::DeletedSnapshots => "rbd-csi.snapshots-deleted.",
        }
    }

    fn omap_key(self, key: &str) -> String {
        format!("{}{key}", self.prefix())
    }
}
