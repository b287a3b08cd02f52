//! An operator's request that the next staging repairs the filesystem by force, after a snapshot.

use std::time::SystemTime;

use super::Stored;
use crate::ceph::Image;
use crate::error::Result;
use crate::progress::step;

/// Holds the name of the snapshot.
pub(super) const REPAIR_KEY: &str = ".rbd-csi/repair";

impl Stored {
    /// Returns the name that the snapshot will have.
    pub fn request_repair(&self) -> Result<String> {
        if let Some(name) = self.requested_repair() {
            return Ok(name);
        }
        let name = format!("before-repair-{}", humantime::format_rfc3339_seconds(SystemTime::now())).replace(':', "");
        self.swap_metadata((REPAIR_KEY, &[]), &[(REPAIR_KEY.to_owned(), Some(name.clone().into()))].into())
            .map(|()| name)
    }

    pub fn requested_repair(&self) -> Option<String> {
        self.header.metadata.get(REPAIR_KEY).map(|name| String::from_utf8_lossy(name).into_owned())
    }

    /// If a repair is due, makes sure of its snapshot. One from a try that was cut short is kept.
    pub fn begin_repair(&self) -> Result<Option<String>> {
        let Some(name) = self.requested_repair() else { return Ok(None) };
        step(format_args!("snapshotting {self} before its repair"));
        let image = Image::open(&self.pool, &self.image_id)?;
        if image.snapshots()?.iter().all(|snapshot| snapshot.name != name) {
            image.create_snapshot(&name)?;
        }
        Ok(Some(name))
    }

    pub fn end_repair(&self, name: &str) -> Result<()> {
        self.swap_metadata((REPAIR_KEY, name.as_bytes()), &[(REPAIR_KEY.to_owned(), None)].into())
    }
}
