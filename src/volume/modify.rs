//! ControllerModifyVolume. The record and librbd's settings change in one step.

use super::{Limits, Stored, Volumes};
use crate::config::Secrets;
use crate::error::Result;
use crate::legacy::VolumeRef;

impl Volumes {
    pub fn modify(&self, id: &VolumeRef, changes: &Limits, secrets: &Secrets) -> Result<()> {
        let (_, mut stored) = self.backend.live_volume(id, None, secrets)?;
        let limits = stored.own_record()?.limits.updated(changes)?;
        stored.ensure_not_secondary(&stored.peek()?)?;
        stored.set_limits(limits)
    }
}

impl Stored {
    /// rbd-nbd takes them up at once. Nodes with krbd read the record from time to time.
    pub fn set_limits(&mut self, limits: Limits) -> Result<()> {
        let mut record = self.own_record()?.clone();
        let settings = limits.librbd_settings(&record.limits, self.header.size);
        record.limits = limits;
        self.commit_with(record, settings)?;
        // A user that has died cannot answer, and reads the header anyway when it comes back.
        if let Err(cause) = self.pool.announce_change(&self.image_id) {
            tracing::warn!("{cause}");
        }
        Ok(())
    }
}
