//! Omap keys of a pool's trash object that say something about one volume, and that outlive the volume's image.
//!
//! RBD reads only the keys of this object that start with `id_`.

use std::collections::BTreeMap;

use rustix::io::Errno;

use crate::ceph::error::CephResult;
use crate::ceph::pool::Pool;
use crate::ceph::rbd::trash::TRASH;

#[derive(Clone, Copy)]
pub enum MarkerKind {
    /// The volume has been in this pool, and has not been moved away since.
    Present,
    /// The volume has been moved out of this pool.
    Left,
    /// The driver has deleted the volume in this pool.
    Deleted,
}

impl MarkerKind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Present => "rbd-csi.present.",
            Self::Left => "rbd-csi.left.",
            Self::Deleted => "rbd-csi.deleted.",
        }
    }

    fn omap_key(self, key: &str) -> String {
        format!("{}{key}", self.prefix())
    }
}

impl Pool {
    pub fn write_marker(&self, kind: MarkerKind, key: &str, value: &str) -> CephResult<()> {
        self.write_notes(TRASH, [(kind.omap_key(key).as_str(), value)])
    }

    pub fn read_marker(&self, kind: MarkerKind, key: &str) -> CephResult<Option<String>> {
        let value = self.read_note(TRASH, &kind.omap_key(key))?;
        Ok((!value.is_empty()).then(|| String::from_utf8_lossy(&value).into_owned()))
    }

    /// Returns the value of each marker of this kind, by its key.
    pub fn markers(&self, kind: MarkerKind) -> CephResult<BTreeMap<String, String>> {
        Ok(self.read_notes(TRASH, kind.prefix())?.unwrap_or_default())
    }

    /// Does nothing if another process has removed the marker or changed its value.
    pub fn remove_marker(&self, kind: MarkerKind, key: &str, value: &str) -> CephResult<()> {
        match self.remove_note(TRASH, &kind.omap_key(key), value.as_bytes()) {
            Err(cause) if cause.errno == Errno::CANCELED => Ok(()),
            outcome => outcome,
        }
    }
}
