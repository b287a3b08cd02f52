//! What a node call names a volume by, and the file name that goes with it.

use std::fmt;

use crate::error::{Result, ensure};
use crate::host::mapping::{Label, Tag};

/// A volume ID, or the name of a static volume's image: any string.
#[derive(Clone, Debug)]
pub struct Handle(String);

impl Handle {
    pub fn new(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), Invalid, "volume_id is required");
        Ok(Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn tag(&self) -> Tag {
        Tag::of(self.0.as_bytes())
    }

    pub fn file_name(&self) -> String {
        let is_plain = self.0.len() <= 255 && !self.0.contains(['/', '\0']) && !self.0.starts_with('.');
        if is_plain && Label::parse(&self.0).is_none() { self.0.clone() } else { self.tag().to_string() }
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
