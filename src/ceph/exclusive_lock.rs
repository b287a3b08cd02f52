//! Deals with the owner of an image's exclusive lock before librbd or krbd can break the lock.
//!
//! librbd and krbd break the lock after one look at the watchers, which can hit a healthy client. They also blocklist
//! the owner for only an hour, and Ceph keeps that first expiry. `rbd_blocklist_expire_seconds` is no help: with any
//! value but 0, the monitors reject the request of librbd 16 and 20, which then cannot break a lock at all.

use super::absence::{Absence, Clients};
use super::clients::Locker;
use super::header::ImageId;
use super::pool::Pool;
use crate::error::{Error, Result, bail, ensure};

/// librbd and krbd break only a lock with this tag. A lock from `rbd lock add` has another tag.
const MANAGED_TAG: &str = "internal";

impl Pool {
    /// Afterwards the image's exclusive lock is free, or its owner answers, or its owner is fenced.
    pub fn ensure_lock_can_be_taken(&self, id: &ImageId) -> Result<()> {
        let Some(owner) = self.lock_owner(id)? else { return Ok(()) };
        if owner.tag != MANAGED_TAG || owner.client == self.cluster().client_id() {
            return Ok(());
        }
        let [answering, silent] = self.watchers_of(&id.header_object())?;
        if answering.contains(&owner.client) {
            return Ok(());
        }
        if silent.contains(&owner.client) && !self.owner_if_unchanged(id, &owner)?.is_empty() {
            ensure!(
                self.cluster().blocklisted()?.contains(&owner.address),
                Busy,
                "{owner} holds the exclusive lock of image {id}, and does not answer; retry"
            );
        }
        match self.await_absence(id, || self.owner_if_unchanged(id, &owner))? {
            Absence::Reconnected(_) => bail!(Busy, "{owner} has just reconnected to image {id}; retry"),
            Absence::Gone(clients) if clients.is_empty() => Ok(()),
            Absence::Gone(_) => {
                let blocklisted = self.cluster().blocklisted()?;
                if blocklisted.contains(&owner.address) {
                    return self.keep_fenced(&owner.address, &blocklisted);
                }
                let about = |error: Error| error.about(format_args!("the lost lock owner {owner} must be fenced"));
                self.fence(&owner.address).map_err(about)?;
                tracing::warn!("fenced {owner}, which had left the exclusive lock of image {id} behind");
                Ok(())
            }
        }
    }

    /// The answer is empty if `earlier` has released the lock.
    fn owner_if_unchanged(&self, id: &ImageId, earlier: &Locker) -> Result<Clients> {
        match self.lock_owner(id)? {
            Some(owner) if owner.client == earlier.client => Ok([(owner.client, owner.address)].into()),
            _ => Ok(Clients::new()),
        }
    }
}
