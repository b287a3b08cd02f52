//! Refuses a copy that was read from an image while that image was being written.
//!
//! Such a copy mixes blocks from different moments, which no journal can repair. The evidence is in the metadata that
//! came with the copy. `rbd export --export-format 2` always exports the live image, even if it is given a snapshot,
//! and it takes along the key that lists the nodes' clients. `rbd clone` and `rbd cp` leave that key out, so a backup
//! that is made from a snapshot never has it, however busy the volume was.

use super::Importer;
use crate::error::{Result, ensure};
use crate::params::AccessMode;
use crate::store::attachments::{self, Attachments};
use crate::store::{Record, State, Swap, VolumeImage};

/// The attachments that came with a copy, and that show a writer.
#[must_use]
pub(super) struct Evidence(Vec<u8>);

impl Evidence {
    /// Keeps a later export of this image from being refused too. Call it only once the image is a volume, because a
    /// forced import that fails must leave the copy as suspect as it was.
    ///
    /// The erasure is not a part of the record's commit, which compares only the record. A node that stages the image
    /// during the import replaces the key with its own attachment, and fencing depends on that attachment.
    pub(super) fn erase(self, image: &VolumeImage) -> Result<()> {
        let key = attachments::KEY;
        match image.try_swap_metadata((key, &self.0), &[(key.to_owned(), None)].into())? {
            Swap::Applied | Swap::Outdated => Ok(()),
        }
    }
}

/// Changes nothing. Returns the evidence of a writer if `--force` has overruled it.
pub(super) fn check(importer: &mut Importer<'_>, image: &VolumeImage) -> Result<Option<Evidence>> {
    let source = source_record(image)?;
    let mut evidence = None;
    if let Some(node) = writing_node(image, source.as_ref())? {
        refuse_unless_forced(importer, image, &format!("node {node} had the source staged for writing"))?;
        evidence = Some(Evidence(copied_attachments(image).to_vec()));
    }
    // A clone has the record of its parent's live image, but the data of a snapshot.
    if let Some(source) = source
        && image.header.parent_pool.is_none()
    {
        if source.revert.is_some() {
            refuse_unless_forced(importer, image, "the source was being reverted")?;
        }
        if source.state == State::Copying {
            refuse_unless_forced(importer, image, "the source was still being filled with data")?;
        }
    }
    Ok(evidence)
}

fn refuse_unless_forced(importer: &mut Importer<'_>, image: &VolumeImage, reason: &str) -> Result<()> {
    let finding = format!("{image} was copied while {reason}, so its data may be corrupt");
    ensure!(
        importer.request.force,
        Precondition,
        "{finding}. If snapshots came with it, they are sound: copy a snapshot with \
         `rbd-csi rbd -- cp {}/{}@SNAPSHOT POOL/NEW`, and import that copy. To import this image as it is, add --force",
        image.pool,
        image.name
    );
    importer.notes.push(finding);
    Ok(())
}

/// The record that came with the copy. A copy that has its source's name takes that record for its own.
fn source_record(image: &VolumeImage) -> Result<Option<Record>> {
    if image.is_original() == Some(false) { Ok(image.record.clone()) } else { image.foreign_record() }
}

fn copied_attachments(image: &VolumeImage) -> &[u8] {
    image.header.metadata.get(attachments::KEY).map_or(&[], Vec::as_slice)
}

/// A node that could write to the source when the copy was made.
fn writing_node(image: &VolumeImage, source: Option<&Record>) -> Result<Option<String>> {
    let is_about_this_image = !attachments::as_read(image)?.clients.is_empty();
    if is_about_this_image {
        return Ok(None);
    }
    // `as_read` has reported a damaged value, so this fails only if the key is not set.
    let Ok(copied) = serde_json::from_slice::<Attachments>(copied_attachments(image)) else { return Ok(None) };
    // Nodes of version 0.2 do not mark their readers, so the access modes must tell whether sharing clients can write.
    let may_have_shared_writers = match source.and_then(|record| record.access.as_ref()) {
        Some(access) => access.modes.contains(&AccessMode::Shared),
        None => true,
    };
    for client in copied.clients.into_values() {
        if !client.reader && (client.alone || may_have_shared_writers) {
            return Ok(Some(client.node));
        }
    }
    Ok(None)
}
