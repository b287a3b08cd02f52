//! An operator's request that the next staging repairs the filesystem by force, after a snapshot.

use std::time::SystemTime;

use super::Stored;
use crate::ceph::Image;
use crate::error::Result;
use crate::progress::step;

/// Holds the image's ID, so that an export does not take the request along, and the snapshot's name.
pub(super) const REPAIR_KEY: &str = ".rbd-csi/repair";

impl Stored {
    /// Returns the name that the snapshot will have.
    pub fn request_repair(&self) -> Result<String> {
        if let Some(name) = self.requested_repair() {
            return Ok(name);
        }
        let name = format!("before-repair-{}", humantime::format_rfc3339_seconds(SystemTime::now())).replace(':', "");
        self.set_repair(Some(format!("{}@{name}", self.image_id))).map(|()| name)
    }

    pub fn requested_repair(&self) -> Option<String> {
        let value = String::from_utf8_lossy(self.header.metadata.get(REPAIR_KEY)?);
        value.strip_prefix(&format!("{}@", self.image_id)).map(str::to_owned)
    }

    /// Says whether a repair is due, and makes sure of its snapshot. One from a try that was cut short is kept.
    pub fn begin_repair(&self) -> Result<bool> {
        let Some(name) = self.requested_repair() else { return Ok(false) };
        step(format_args!("snapshotting {self} before its repair"));
        let image = Image::open(&self.pool, &self.image_id)?;
        if image.snapshots()?.iter().all(|snapshot| snapshot.name != name) {
            image.create_snapshot(&name)?;
        }
        Ok(true)
    }

    pub fn end_repair(&self) -> Result<()> {
        self.set_repair(None)
    }

    fn set_repair(&self, value: Option<String>) -> Result<()> {
        self.swap_metadata(
            (REPAIR_KEY, &self.metadata(REPAIR_KEY)?),
            &[(REPAIR_KEY.to_owned(), value.map(String::into_bytes))].into(),
        )
    }
}
