//! The changes of the record during CreateVolume.

use super::commit::{commit, commit_with, ensure_legal, log_taken};
use super::states::{Event, State, Transition};
use crate::ceph::{ImageId, ImageTemplate, MetadataChanges, Pool};
use crate::error::Result;
use crate::id::ImageName;
use crate::store::VolumeImage;
use crate::store::locks::LockedName;
use crate::store::volume::record::{RECORD_KEY, Record, StoredState, encode};

/// Makes a new empty image or a new clone a volume.
pub fn finish_create(
    lock: &LockedName,
    image: &mut VolumeImage,
    record: Record,
    others: MetadataChanges,
) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    commit_with(image, Event::Create, record, others)
}

/// An image that has its name and its RBD ID, and no header yet.
pub struct TemplateImage<'a> {
    pub pool: &'a Pool,
    pub name: &'a ImageName,
    pub image_id: ImageId,
    pub size: u64,
    pub template: ImageTemplate,
}

/// Writes the header of a new empty image together with its record, which makes the image a volume in one step.
pub fn finish_create_from_template(
    lock: &LockedName,
    new: TemplateImage<'_>,
    mut record: Record,
    mut metadata: MetadataChanges,
) -> Result<VolumeImage> {
    let TemplateImage { pool, name, image_id, size, template } = new;
    lock.assert_covers(pool, name);
    let transition = Transition(State::Unrecorded, Event::Create, State::of(&record));
    ensure_legal(name.as_str(), transition)?;

    record.image_id = Some(image_id.to_string());
    metadata.insert(RECORD_KEY.to_owned(), Some(encode(&record)?));
    let header = pool.finish_image(&image_id, size, template, metadata)?;
    log_taken(transition);
    Ok(VolumeImage { pool: pool.clone(), name: name.clone(), image_id, header, record: Some(record) })
}

/// Names the keys of a new volume before they go to the KMS. If the create is killed after this step, its retry
/// removes the keys together with the image.
pub fn name_new_keys(lock: &LockedName, image: &mut VolumeImage, mut record: Record) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    record.state = StoredState::Discarded;
    commit(image, Event::StoreKeys, record)
}

/// Records that the data of the new volume's source is about to be copied into the image.
pub fn start_copy(lock: &LockedName, image: &mut VolumeImage, mut record: Record) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    record.state = StoredState::Copying;
    commit(image, Event::StartCopy, record)
}

/// Records that the image has its source's data up to this offset, so that a retry can go on from there.
pub fn record_copied_up_to(lock: &LockedName, image: &mut VolumeImage, offset: u64) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    let mut record = image.own_record()?.clone();
    record.copied = Some(offset);
    commit(image, Event::RecordCopyProgress, record)
}

/// Makes an image a volume once all of its source's data has been copied.
pub fn finish_copy(lock: &LockedName, image: &mut VolumeImage, others: MetadataChanges) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    let mut record = image.own_record()?.clone();
    record.state = StoredState::Live;
    record.copied = None;
    commit_with(image, Event::FinishCopy, record, others)
}

/// Marks an image for removal whose copy will never be finished.
pub fn abandon_copy(lock: &LockedName, image: &mut VolumeImage) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    let mut record = image.own_record()?.clone();
    record.state = StoredState::Discarded;
    commit(image, Event::AbandonCreate, record)
}

/// Marks an empty image for removal that a killed create has left without a record.
pub fn abandon_unrecorded(lock: &LockedName, image: &mut VolumeImage, mut record: Record) -> Result<()> {
    lock.assert_covers(&image.pool, &image.name);
    record.state = StoredState::Discarded;
    commit(image, Event::AbandonCreate, record)
}
