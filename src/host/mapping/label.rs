//! The mark on a mapping: `rbd-csi.<volume>.<staging>[.force][.watch]`. It outlives the process
//! that wrote it, so its form may only be added to.

use std::fmt;

use crate::id::digest;

const PREFIX: &str = "rbd-csi";

/// A short digest of a volume handle or a path.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Tag(u128);

impl Tag {
    pub fn of(text: &[u8]) -> Self {
        Self(u128::from_be_bytes(digest(&[text])))
    }

    fn parse(digits: &str) -> Option<Self> {
        u128::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 32).map(Self)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Label {
    pub volume: Tag,
    /// The staging that owns the mapping.
    pub staging: Tag,
    /// The one unmap option, kept here because unstaging is told nothing.
    pub force_unmap: bool,
    /// The device carries no I/O. It only makes Ceph see that the image is in use.
    pub watch_only: bool,
}

impl Label {
    pub fn parse(text: &str) -> Option<Self> {
        let parts: Vec<&str> = text.split('.').collect();
        let [PREFIX, volume, staging, marks @ ..] = &parts[..] else { return None };
        Some(Self {
            volume: Tag::parse(volume)?,
            staging: Tag::parse(staging)?,
            force_unmap: marks.contains(&"force"),
            watch_only: marks.contains(&"watch"),
        })
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = |on, text| if on { text } else { "" };
        write!(
            f,
            "{PREFIX}.{}.{}{}{}",
            self.volume,
            self.staging,
            mark(self.force_unmap, ".force"),
            mark(self.watch_only, ".watch")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_golden_label_never_changes() {
        let golden = "rbd-csi.1044dec7206e8d7c9fbb4ae8f7666684.e86bfcda82869c4ab8fd3dc80f5fe980.force";
        let label =
            Label { volume: Tag::of(b"disk"), staging: Tag::of(b"/stage/disk"), force_unmap: true, watch_only: false };
        assert_eq!(label.to_string(), golden);
        assert_eq!(Label::parse(golden), Some(label));
        assert_eq!(Label::parse("client.admin"), None);
        assert!(include_str!("../../../docs/formats.md").contains(golden));
    }
}
