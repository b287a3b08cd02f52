//! DeleteSnapshot. Clones of the snapshot keep their data, since RBD holds on to it for them.

use std::slice;

use super::inventory;
use crate::ceph::NameLock;
use crate::config::Secrets;
use crate::error::{Result, bail};
use crate::id::SnapshotId;
use crate::volume::{Session, State, Stored, Volumes};

impl Volumes {
    pub fn delete_snapshot(&self, id: &SnapshotId, secrets: &Secrets) -> Result<()> {
        self.with_holder(&self.backend.connect(&id.volume.cluster, secrets)?, id, |holder| {
            let Some(record) = holder.snapshot_record(&id.key)? else { return Ok(()) };
            if let Some(group) = &record.group {
                bail!(Invalid, "this snapshot is a member of the group snapshot {group}; delete that");
            }
            inventory::remove(holder, &record)
        })
    }

    /// Runs `remove` on the snapshot's image, if that exists, and then disposes of a tombstone
    /// that has no snapshot left.
    pub(super) fn with_holder(
        &self,
        session: &Session,
        id: &SnapshotId,
        remove: impl FnOnce(&Stored) -> Result<()>,
    ) -> Result<()> {
        let Some((lock, mut holder)) = session.locked_holder(&id.volume)? else { return Ok(()) };
        NameLock::hold_during(slice::from_ref(&lock), || {
            if holder.is_left_to_primary(&holder.peek()?)? {
                return Ok(());
            }
            remove(&holder)?;
            if holder.state() == Some(State::Discarded) { self.dispose(session, &lock, &mut holder) } else { Ok(()) }
        })
    }
}
