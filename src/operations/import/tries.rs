//! The keys that imports have put in a KMS, or were about to, and that the image's record does not name.
//!
//! Until its keys are stored the image must stay what it was, and any state of a record would either
//! serve it or let a delete take it. So they are named beside the record. Each try has names of its
//! own, so that clearing up after one never touches a key of another.

use serde::{Deserialize, Serialize};

use crate::ceph::MetadataChanges;
use crate::error::{Result, error};
use crate::kms::{Encryption, Key};
use crate::session::{Backend, Session};
use crate::store::VolumeImage;
use crate::store::volume::record::encode;

const KEY: &str = ".rbd-csi/import";

#[derive(Clone, Deserialize, Serialize)]
pub struct Tries {
    /// RBD's ID of the image. A copy takes the metadata along, and must not remove the original's keys.
    image: String,
    tries: Vec<Encryption>,
    /// For compare-and-set.
    #[serde(skip)]
    stored_as: Vec<u8>,
}

impl Tries {
    pub fn read(image: &VolumeImage) -> Result<Self> {
        let stored_as = image.metadata(KEY)?;
        let found: Option<Self> = (!stored_as.is_empty())
            .then(|| serde_json::from_slice(&stored_as))
            .transpose()
            .map_err(|cause| error!(Precondition, "the metadata key {KEY} of {image} is damaged: {cause}"))?;
        let tries = found.filter(|found| found.image == image.image_id.as_str()).map(|found| found.tries);
        Ok(Self { image: image.image_id.to_string(), tries: tries.unwrap_or_default(), stored_as })
    }

    pub fn is_empty(&self) -> bool {
        self.tries.is_empty()
    }

    /// Names the `new` keys. Returns the change that unnames them, for the write of the record that takes them over.
    pub fn begin(self, image: &VolumeImage, new: Encryption) -> Result<MetadataChanges> {
        let with_new = Self { tries: [&self.tries[..], &[new]].concat(), ..self.clone() };
        image.swap_metadata((KEY, &self.stored_as), &with_new.as_change()?)?;
        self.as_change()
    }

    /// Only for tries that can no longer write their record.
    pub fn remove_keys(self, backend: &Backend, session: &Session, image: &VolumeImage) -> Result<()> {
        let is_in_use =
            |key: &Key| image.encryption().is_some_and(|own| own.all_keys().any(|own| own.name == key.name));
        for abandoned in &self.tries {
            let provider = backend.key_provider(session, abandoned)?;
            abandoned.all_keys().filter(|key| !is_in_use(key)).try_for_each(|key| provider.remove(key))?;
        }
        if self.stored_as.is_empty() {
            return Ok(());
        }
        image.swap_metadata((KEY, &self.stored_as), &[(KEY.to_owned(), None)].into())
    }

    fn as_change(&self) -> Result<MetadataChanges> {
        Ok([(KEY.to_owned(), (!self.is_empty()).then(|| encode(self)).transpose()?)].into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_never_changes() {
        let json = r#"{"image":"10a2b3c4","tries":[{"kms":"vault-1","headerBytes":16777216,"keys":[{"name":"k"}]}]}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Tries>(json).unwrap()).unwrap(), json);
    }
}
