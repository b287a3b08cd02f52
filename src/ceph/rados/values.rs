//! Small values and queues that the driver keeps in a pool beside the images. A value is one omap key of a RADOS
//! object.

use std::collections::BTreeMap;

use super::object::WriteOp;
use crate::ceph::error::{Absent, CephResult};
use crate::ceph::pool::Pool;
use crate::ceph::rbd::header::DIRECTORY;

impl Pool {
    /// Reads one omap key. The value is empty if the object or the key is missing.
    pub fn read_value(&self, object: &str, key: &str) -> CephResult<Vec<u8>> {
        let found = self.read_omap_keys(object, &[key], format_args!("read {object}")).if_present()?;
        Ok(found.unwrap_or_default().remove(key).unwrap_or_default())
    }

    /// Reads the omap keys that start with `prefix` as text, with the prefix removed. Returns `None` if the object is
    /// missing.
    pub fn read_values(&self, object: &str, prefix: &str) -> CephResult<Option<BTreeMap<String, String>>> {
        let found = self.read_omap_prefix(object, prefix, format_args!("read {object}")).if_present()?;
        let Some(omap) = found else { return Ok(None) };
        let mut values = BTreeMap::new();
        for (key, value) in omap {
            values.insert(key, String::from_utf8_lossy(&value).into_owned());
        }
        Ok(Some(values))
    }

    /// Sets several omap keys in one operation, and creates the object if it is missing.
    pub fn write_values<'a>(
        &self,
        object: &str,
        values: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> CephResult<()> {
        let mut op = WriteOp::new();
        for (key, value) in values {
            op = op.set_omap(key, value.as_bytes())?;
        }
        op.apply(self, object, format_args!("write {object}"))
    }

    /// Removes one omap key, but not the object. Fails with ECANCELED unless the key's value is still `old`.
    pub fn remove_value(&self, object: &str, key: &str, old: &[u8]) -> CephResult<()> {
        let op = WriteOp::new().assert_exists().assert_omap(key, old)?.remove_omap(&[key.to_owned()])?;
        op.apply(self, object, format_args!("write {object}"))
    }

    /// Removes the object with all of its keys. This also succeeds if the object is missing.
    pub fn remove_object(&self, object: &str) -> CephResult<()> {
        WriteOp::new().remove_object().apply(self, object, format_args!("remove {object}")).if_present()?;
        Ok(())
    }

    /// Sets one omap key, and creates the object if it is missing. If `new` is `None`, the whole object is removed
    /// instead. Fails with ECANCELED unless the key's value is still `old`.
    pub fn swap_value(&self, object: &str, key: &str, old: &[u8], new: Option<&[u8]>) -> CephResult<()> {
        let op = match new {
            Some(new) => WriteOp::new().create_with_omap().assert_omap(key, old)?.set_omap(key, new)?,
            None => WriteOp::new().assert_omap(key, old)?.remove_object(),
        };
        op.apply(self, object, format_args!("write {object}"))
    }

    /// Adds an item to a queue. A queue is the set of the attributes of `rbd_directory` whose names start with
    /// `prefix`.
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
