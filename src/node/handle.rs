//! The volume handle that a node call receives, and the file name that is derived from the handle.

use std::fmt;

use crate::error::{Result, ensure};
use crate::host::mapping::{Label, LabelDigest};

/// The `volume_id` of a node call. It is a volume ID or the name of a static volume's image, so it can be any string.
#[derive(Clone, Debug)]
pub struct VolumeHandle(String);

impl VolumeHandle {
    pub fn new(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), Invalid, "volume_id is required");
        Ok(Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the digest of the handle, which identifies the volume in the label of a mapping.
    pub fn tag(&self) -> LabelDigest {
        LabelDigest::of(self.0.as_bytes())
    }

    /// Returns the name of the volume's mount point in the staging directory. The name is the handle itself, or the
    /// digest if the handle is not a safe file name or could be mistaken for a label.
    pub fn file_name(&self) -> String {
        let is_plain = self.0.len() <= 255 && !self.0.contains(['/', '\0']) && !self.0.starts_with('.');
        if is_plain && Label::parse(&self.0).is_none() { self.0.clone() } else { self.tag().to_string() }
    }
}

impl fmt::Display for VolumeHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
