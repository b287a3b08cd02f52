//! The little that is kept in a pool beside its images. No ID of ours resolves through any of it.

use std::collections::BTreeMap;

use super::object::WriteOp;
use crate::ceph::error::{Absent, CephResult};
use crate::ceph::pool::Pool;
use crate::ceph::rbd::header::DIRECTORY;

impl Pool {
    /// Empty if the object or the key is missing.
    pub fn read_note(&self, object: &str, key: &str) -> CephResult<Vec<u8>> {
        let found = self.read_omap_keys(object, &[key], format_args!("read {object}")).if_present()?;
        Ok(found.unwrap_or_default().remove(key).unwrap_or_default())
    }

    /// The keys that start with `prefix`, without it. `None` if the object is missing.
    pub fn read_notes(&self, object: &str, prefix: &str) -> CephResult<Option<BTreeMap<String, String>>> {
        let as_text = |(key, value): (String, Vec<u8>)| (key, String::from_utf8_lossy(&value).into_owned());
        let found = self.read_omap_prefix(object, prefix, format_args!("read {object}")).if_present()?;
        Ok(found.map(|omap| omap.into_iter().map(as_text).collect()))
    }

    /// Makes the object if it is missing.
    pub fn write_notes<'a>(&self, object: &str, notes: impl IntoIterator<Item = (&'a str, &'a str)>) -> CephResult<()> {
        let op = notes.into_iter().try_fold(WriteOp::new(), |op, (key, value)| op.set_omap(key, value.as_bytes()))?;
        op.apply(self, object, format_args!("write {object}"))
    }

    /// Leaves the object. Fails with ECANCELED unless the value is still `old`.
    pub fn remove_note(&self, object: &str, key: &str, old: &[u8]) -> CephResult<()> {
        let op = WriteOp::new().assert_exists().assert_omap(key, old)?.remove_omap(&[key.to_owned()])?;
        op.apply(self, object, format_args!("write {object}"))
    }

    pub fn remove_notes(&self, object: &str) -> CephResult<()> {
        WriteOp::new().remove_object().apply(self, object, format_args!("remove {object}")).if_present().map(drop)
    }

    /// Makes an object of one key, changes it, or with `None` removes it. Fails with ECANCELED
    /// unless the value is still `old`.
    pub fn swap_note(&self, object: &str, key: &str, old: &[u8], new: Option<&[u8]>) -> CephResult<()> {
        let op = match new {
            Some(new) => WriteOp::new().create_with_omap().assert_omap(key, old)?.set_omap(key, new)?,
            None => WriteOp::new().assert_omap(key, old)?.remove_object(),
        };
        op.apply(self, object, format_args!("write {object}"))
    }

    /// A queue is the set of the directory's attributes whose names start with `prefix`.
    pub fn enqueue(&self, prefix: &str, item: &str, action: &str) -> CephResult<()> {
        WriteOp::new().assert_exists().set_xattr(&format!("{prefix}{item}"), "queued")?.apply(self, DIRECTORY, action)
    }

    pub fn queued(&self, prefix: &str, action: &str) -> CephResult<Vec<String>> {
        let attributes = self.xattrs(DIRECTORY, action).if_present()?.unwrap_or_default();
        Ok(attributes.keys().filter_map(|name| name.strip_prefix(prefix)).map(str::to_owned).collect())
    }

    pub fn unqueue(&self, prefix: &str, item: &str, action: &str) -> CephResult<()> {
        // The attribute is set first, so that its removal cannot fail if another process was faster.
        let name = format!("{prefix}{item}");
        WriteOp::new().assert_exists().set_xattr(&name, "")?.remove_xattr(&name)?.apply(self, DIRECTORY, action)
    }
}
