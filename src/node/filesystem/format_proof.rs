//! Decides whether a device may be formatted. This module does no I/O.
//!
//! The caller has found no usable filesystem or LUKS header on the device. That alone proves nothing: a volume whose
//! superblock is damaged looks the same.

use crate::store::Contents;

/// What probing a device has found.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ProbeResult {
    /// The device has no signature, and has zeros at both ends.
    Zeros,
    /// The device has no signature, but has bytes other than zeros. An unwritten encrypted device reads like this too.
    Unrecognised,
    /// The device has an xfs filesystem whose mkfs has not finished.
    UnfinishedXfs,
    /// The device has any other known signature, such as a filesystem or a partition table.
    Signature,
}

/// The state of a device's LUKS header.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LuksHeader {
    Missing,
    /// The header has no key, so the data behind the header can never be read.
    Keyless,
    /// The header has at least one key.
    WithKey,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FormatVerdict {
    Format,
    /// Format only if Ceph stores no data for the image or its parents. The caller makes that slower check.
    FormatIfUnallocated,
    Refuse,
}

/// Decides for an unencrypted device. `contents` is what the record says, and is `None` for a static volume.
pub fn may_format(contents: Option<Contents>, probe: ProbeResult) -> FormatVerdict {
    match (contents, probe) {
        (Some(Contents::Used), _) | (_, ProbeResult::Signature) => FormatVerdict::Refuse,
        // The driver's own first mkfs was interrupted.
        (Some(Contents::Formatting), _) => FormatVerdict::Format,
        (_, ProbeResult::Zeros) => FormatVerdict::FormatIfUnallocated,
        (_, ProbeResult::Unrecognised | ProbeResult::UnfinishedXfs) => FormatVerdict::Refuse,
    }
}

/// Decides for the area behind a LUKS header. An unwritten device reads as random bytes when it is decrypted, so the
/// probe `inside` cannot show that the device is new.
pub fn may_format_encrypted(contents: Option<Contents>, header: LuksHeader, inside: ProbeResult) -> FormatVerdict {
    match (contents, header) {
        (Some(Contents::Used), _) | (_, LuksHeader::Missing) => FormatVerdict::Refuse,
        (Some(Contents::Formatting), LuksHeader::Keyless) => FormatVerdict::Format,
        (Some(Contents::Formatting), LuksHeader::WithKey) => may_format(contents, inside),
        _ => FormatVerdict::FormatIfUnallocated,
    }
}

#[cfg(test)]
mod tests {
    use super::FormatVerdict::{Format, FormatIfUnallocated, Refuse};
    use super::*;

    const PROBES: [ProbeResult; 4] =
        [ProbeResult::Zeros, ProbeResult::Unrecognised, ProbeResult::UnfinishedXfs, ProbeResult::Signature];
    const NEW: [Option<Contents>; 3] = [Some(Contents::Blank), Some(Contents::Unknown), None];

    #[test]
    fn an_unencrypted_device_is_formatted_only_if_it_is_provably_unused() {
        let row = |contents| PROBES.map(|probe| may_format(contents, probe));
        assert_eq!(row(Some(Contents::Used)), [Refuse; 4]);
        assert_eq!(row(Some(Contents::Formatting)), [Format, Format, Format, Refuse]);
        for contents in NEW {
            assert_eq!(row(contents), [FormatIfUnallocated, Refuse, Refuse, Refuse], "{contents:?}");
        }
    }

    #[test]
    fn an_encrypted_device_is_formatted_only_if_it_is_provably_unused() {
        let used = Some(Contents::Used);
        let formatting = Some(Contents::Formatting);
        let mut table = vec![
            (used, LuksHeader::WithKey, [Refuse; 4]),
            (used, LuksHeader::Keyless, [Refuse; 4]),
            (formatting, LuksHeader::Missing, [Refuse; 4]),
            (formatting, LuksHeader::Keyless, [Format; 4]),
            (formatting, LuksHeader::WithKey, [Format, Format, Format, Refuse]),
        ];
        table.extend(NEW.map(|contents| (contents, LuksHeader::Missing, [Refuse; 4])));
        table.extend(NEW.map(|contents| (contents, LuksHeader::WithKey, [FormatIfUnallocated; 4])));
        for (contents, header, expected) in table {
            assert_eq!(
                PROBES.map(|probe| may_format_encrypted(contents, header, probe)),
                expected,
                "{contents:?} {header:?}"
            );
        }
    }
}
