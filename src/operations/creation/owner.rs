//! Tells a retry of a create from another caller who has chosen the same name.

use crate::error::Result;
use crate::id::digest;
use crate::operations::Settings;
use crate::params::{Class, OWNER_KEYS};
use crate::store::SnapshotPurpose;
use crate::store::nodes::attachments;
use crate::store::{CLUSTER_NAME_KEY, Contents, Record, VolumeImage, snapshot_records};

const KEYS: [&str; 3] = [OWNER_KEYS[0], OWNER_KEYS[1], CLUSTER_NAME_KEY];

/// The values of [`KEYS`], each empty if it is not known.
pub struct Owner<'a>([&'a str; 3]);

impl<'a> Owner<'a> {
    pub fn of(class: &'a Class, settings: &'a Settings) -> Self {
        let named = |key| class.owner.get(key).map_or("", String::as_str);
        Self([named(KEYS[0]), named(KEYS[1]), settings.cluster_name.as_deref().unwrap_or_default()])
    }

    /// For the record, which must tell also where the names are kept off the images.
    pub fn digest(&self) -> String {
        hex::encode(digest::<8>(&self.0.map(str::as_bytes)))
    }

    /// Why the volume is not this caller's, if it is not.
    pub fn objection_to(&self, image: &VolumeImage) -> Result<Option<String>> {
        let record = image.own_record()?;
        let (differs, names_claim) = match &record.owner {
            Some(owner) => (*owner != self.digest(), !self.0[0].is_empty()),
            None => {
                let labels =
                    image.pool.header(&image.image_id, &KEYS)?.map(|header| header.metadata).unwrap_or_default();
                let is_other = |(key, own): (&str, &str)| labels.get(key).is_some_and(|label| label != own.as_bytes());
                (KEYS.into_iter().zip(self.0).any(is_other), labels.contains_key(KEYS[0]))
            }
        };
        Ok(if differs {
            Some("it was made for another claim, or under another --clustername".to_owned())
        } else if !names_claim && has_been_staged(image, record)? {
            Some(
                "it has been staged, so this is no retry (the parameter volumeNamePrefix keeps tenants' names apart)"
                    .to_owned(),
            )
        } else {
            None
        })
    }
}

fn has_been_staged(image: &VolumeImage, record: &Record) -> Result<bool> {
    let by_record = match record.source {
        None => matches!(record.contents, Contents::Formatting | Contents::Used),
        // Only a record with an owner says so of a copy.
        Some(_) => record.owner.is_some() && !record.unstaged,
    };
    if by_record || record.reverted || image.header.metadata.contains_key(attachments::KEY) {
        return Ok(true);
    }
    // An earlier release did not set `reverted`. Its reverts are known by the snapshots that would undo them.
    Ok(snapshot_records(image, "")?.iter().any(|snapshot| snapshot.purpose == SnapshotPurpose::UndoRevert))
}
