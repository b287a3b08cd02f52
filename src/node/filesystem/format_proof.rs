//! Decides whether a device may be formatted. It does no I/O.
//!
//! The caller has found no usable filesystem or LUKS header on the device. That alone proves nothing: a volume whose
//! superblock is damaged looks the same.

use crate::store::Contents;

/// What probing a device has found.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Probe {
    /// No signature, and zeros at both ends.
    Zeros,
    /// No signature, and other bytes. An unwritten encrypted device reads like this too.
    Unrecognised,
    /// An xfs whose mkfs has not ended.
    UnfinishedXfs,
    Signature,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LuksHeader {
    Missing,
    /// Nothing inside can ever be read.
    Keyless,
    Whole,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Verdict {
    Format,
    /// Only if Ceph has no data of the image or a parent, which takes longer to find out.
    FormatIfUnallocated,
    Refuse,
}

/// `contents` is what the record says, and `None` for a static volume.
pub fn may_format(contents: Option<Contents>, probe: Probe) -> Verdict {
    match (contents, probe) {
        (Some(Contents::Used), _) | (_, Probe::Signature) => Verdict::Refuse,
        // Our own first mkfs was cut short.
        (Some(Contents::Formatting), _) => Verdict::Format,
        (_, Probe::Zeros) => Verdict::FormatIfUnallocated,
        (_, Probe::Unrecognised | Probe::UnfinishedXfs) => Verdict::Refuse,
    }
}

/// For what follows a LUKS header. Decrypted, an unwritten device reads as noise, so `inside` cannot show it to be new.
pub fn may_format_encrypted(contents: Option<Contents>, header: LuksHeader, inside: Probe) -> Verdict {
    match (contents, header) {
        (Some(Contents::Used), _) | (_, LuksHeader::Missing) => Verdict::Refuse,
        (Some(Contents::Formatting), LuksHeader::Keyless) => Verdict::Format,
        (Some(Contents::Formatting), LuksHeader::Whole) => may_format(contents, inside),
        _ => Verdict::FormatIfUnallocated,
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Format, FormatIfUnallocated, Refuse};
    use super::*;

    const PROBES: [Probe; 4] = [Probe::Zeros, Probe::Unrecognised, Probe::UnfinishedXfs, Probe::Signature];
    const NEW: [Option<Contents>; 3] = [Some(Contents::Blank), Some(Contents::Unknown), None];

    #[test]
    fn a_plain_device_is_formatted_only_on_proof() {
        let row = |contents| PROBES.map(|probe| may_format(contents, probe));
        assert_eq!(row(Some(Contents::Used)), [Refuse; 4]);
        assert_eq!(row(Some(Contents::Formatting)), [Format, Format, Format, Refuse]);
        for contents in NEW {
            assert_eq!(row(contents), [FormatIfUnallocated, Refuse, Refuse, Refuse], "{contents:?}");
        }
    }

    #[test]
    fn an_encrypted_device_is_formatted_only_on_proof() {
        let (used, formatting) = (Some(Contents::Used), Some(Contents::Formatting));
        let mut table = vec![
            (used, LuksHeader::Whole, [Refuse; 4]),
            (used, LuksHeader::Keyless, [Refuse; 4]),
            (formatting, LuksHeader::Missing, [Refuse; 4]),
            (formatting, LuksHeader::Keyless, [Format; 4]),
            (formatting, LuksHeader::Whole, [Format, Format, Format, Refuse]),
        ];
        table.extend(NEW.map(|contents| (contents, LuksHeader::Missing, [Refuse; 4])));
        table.extend(NEW.map(|contents| (contents, LuksHeader::Whole, [FormatIfUnallocated; 4])));
        for (contents, header, expected) in table {
            assert_eq!(
                PROBES.map(|probe| may_format_encrypted(contents, header, probe)),
                expected,
                "{contents:?} {header:?}"
            );
        }
    }
}
