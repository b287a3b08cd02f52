//! The changes of the record while a volume is reverted to a snapshot.

use super::commit::commit;
use super::states::Event;
use super::travel::{Journey, carry_record};
use crate::error::Result;
use crate::kms::Encryption;
use crate::store::locks::{LockedName, MappingLock};
use crate::store::{Contents, Revert, VolumeImage};

/// Marks the volume before its data is overwritten. A marked volume is not staged, snapshotted or cloned.
pub fn start_revert(
    lock: &LockedName,
    _mapping_lock: &MappingLock,
    image: &mut VolumeImage,
    revert: Revert,
) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    let mut record = image.own_record()?.clone();
    record.revert = Some(revert);
    record.reverted = true;
    commit(image, Event::StartRevert, record)
}

/// Clears the mark once the volume has the snapshot's data. `contents` and `encryption` describe that data.
pub fn finish_revert(
    lock: &LockedName,
    image: &mut VolumeImage,
    contents: Contents,
    encryption: Option<Encryption>,
) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    let present = image.own_record()?;
    let mut new = present.blank_for(&image.name);
    new.contents = contents;
    new.encryption = encryption;
    let record = carry_record(present, Journey::Revert, new);
    commit(image, Event::FinishRevert, record)
}

/// Records that the volume has been reverted at some time. Release 0.2.0 did not record that.
pub fn record_earlier_revert(image: &mut VolumeImage) -> Result<()> {
    let mut record = image.own_record()?.clone();
    record.reverted = true;
    commit(image, Event::ChangeContents, record)
}
