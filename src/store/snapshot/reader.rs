//! Opens a snapshot for reading, and tells afterwards whether the reads can be trusted.
//!
//! Ceph gives no error for a read or a diff of a snapshot that has been removed. It returns other data. A clone also
//! reads from the snapshots of the ancestors that it had when it was opened, even if an ancestor is flattened later.
//! So a reader calls [`SnapshotReader::verify`] after it has read, and before it passes the result on. A removal
//! cannot be undone, so a check that succeeds covers all earlier reads.

use super::chain::{self, AncestorSnapshots};
use crate::ceph::{Image, RbdSnapshot};
use crate::error::{Result, ensure};
use crate::store::volume::image::VolumeImage;

pub struct SnapshotReader {
    /// The image, set to the snapshot.
    pub opened: Image,
    holder: VolumeImage,
    snapshot: RbdSnapshot,
    ancestors: AncestorSnapshots,
}

impl SnapshotReader {
    pub fn open(holder: &VolumeImage, snapshot: &RbdSnapshot) -> Result<Self> {
        let ancestors = AncestorSnapshots::of(holder)?;
        let mut opened = holder.peek()?;
        opened.select(snapshot)?;
        Ok(Self { opened, holder: holder.clone(), snapshot: snapshot.clone(), ancestors })
    }

    /// Fails if a read so far may have returned wrong data. It checks the image that was opened. Looking the snapshot
    /// up again would not do, because after a move its ID leads to another image.
    pub fn verify(&self) -> Result<()> {
        let (holder, name) = (&self.holder, &self.snapshot.name);
        ensure!(
            holder.pool.is_snapshot_intact(&holder.image_id, self.snapshot.number)?,
            Busy,
            "snapshot {name} was removed from {holder} while it was being read; retry"
        );
        chain::ensure_parent_is_kept(holder)?;
        self.ancestors.ensure_intact(holder)
    }
}
