//! Decides whether an entry of the trash may be purged. It does no I/O.
//!
//! Admins and rbd-mirror use the same trash, so an entry of the trash does not prove that the driver has deleted the
//! image.

use std::time::{Duration, SystemTime};

use crate::ceph::TrashEntry;
use crate::id::{ImageName, is_image_name};
use crate::store::State;

/// What is left of a trashed image.
#[derive(Clone, Copy, Debug)]
pub enum TrashedImage {
    /// A purge removes the header after the data, so an image without a header is one whose purge was interrupted.
    WithoutHeader,
    WithoutRecord,
    Recorded {
        state: State,
        was_retained: bool,
    },
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Verdict {
    Keep,
    /// Only librbd may remove the data, because `undelete` accepts a retained image for as long as librbd can restore
    /// it.
    PurgeThroughLibrbd,
    Purge,
}

/// Returns when the entry's retention ends, or `None` if the entry is not retained any more.
pub fn retained_until(entry: &TrashEntry, now: SystemTime) -> Option<SystemTime> {
    // RBD keeps the time to the nanosecond, but reports only whole seconds.
    let end = entry.kept_until + Duration::from_secs(1);
    let was_retained = entry.kept_until > entry.deleted_at;
    if was_retained && end > now { Some(end) } else { None }
}

/// Decides whether and how an image in the trash may be purged. The caller must have checked that it is not retained.
pub fn may_purge(name: &ImageName, image: TrashedImage) -> Verdict {
    match image {
        TrashedImage::WithoutHeader if name.looks_derived() || is_image_name(name) => Verdict::PurgeThroughLibrbd,
        TrashedImage::Recorded { state, was_retained: true } if state.allows_purge() => Verdict::PurgeThroughLibrbd,
        TrashedImage::Recorded { state, was_retained: false } if state.allows_purge() => Verdict::Purge,
        TrashedImage::WithoutHeader | TrashedImage::WithoutRecord | TrashedImage::Recorded { .. } => Verdict::Keep,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ceph::ImageId;

    const OURS: &str = "csi-vol-79551f9bd6f6423287af2197bc2df72c";

    #[test]
    fn only_what_the_driver_has_deleted_is_purged() {
        let recorded = |state, was_retained| TrashedImage::Recorded { state, was_retained };
        for (name, image, expected) in [
            (OURS, recorded(State::Deleted, false), Verdict::Purge),
            ("imported", recorded(State::Orphan, false), Verdict::Purge),
            (OURS, recorded(State::Deleted, true), Verdict::PurgeThroughLibrbd),
            (OURS, recorded(State::Live, false), Verdict::Keep),
            (OURS, recorded(State::Filling, false), Verdict::Keep),
            (OURS, recorded(State::CutoverSource, false), Verdict::Keep),
            (OURS, recorded(State::MovedSource, false), Verdict::Purge),
            (OURS, TrashedImage::WithoutRecord, Verdict::Keep),
            (OURS, TrashedImage::WithoutHeader, Verdict::PurgeThroughLibrbd),
            ("csi-vol-50d53503-9da1-11ed-847e-bacf8f2f1297", TrashedImage::WithoutHeader, Verdict::PurgeThroughLibrbd),
            ("an-admins-image", TrashedImage::WithoutHeader, Verdict::Keep),
        ] {
            assert_eq!(may_purge(&ImageName::new(name).unwrap(), image), expected, "{name} {image:?}");
        }
    }

    #[test]
    fn a_retention_is_never_cut_short() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        for (kept_until, now, expected) in [(10, 5, None), (20, 15, Some(21)), (20, 20, Some(21)), (20, 21, None)] {
            let (id, name) = (ImageId::new("1"), ImageName::new(OURS).unwrap());
            let entry = TrashEntry { id, name, deleted_at: at(10), kept_until: at(kept_until) };
            assert_eq!(retained_until(&entry, at(now)), expected.map(at), "{kept_until} {now}");
        }
    }
}
