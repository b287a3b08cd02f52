//! How a cleanup step tells its caller whether the step must be run again, and when.

use std::time::Duration;

use crate::ceph::ImageHeader;

/// How often a controller scans each pool for cleanup work.
pub const SCAN_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CleanupOutcome {
    Done,
    /// There is nothing to do until this much time has passed.
    RunAgainAfter(Duration),
    /// The step has not begun, because the image is in this size class, which is larger than the caller allows.
    TooLarge(SizeClass),
}

/// Groups images by their number of objects, so that work on huge images does not delay work on small images.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum SizeClass {
    /// Up to 4 GiB, with objects of 4 MiB.
    #[default]
    Small,
    /// Up to 128 GiB.
    Medium,
    /// Up to 4 TiB.
    Large,
    Unlimited,
}

impl SizeClass {
    pub fn of(header: &ImageHeader) -> Self {
        let objects = header.size.div_ceil(header.object_size);
        if objects <= 1 << 10 {
            Self::Small
        } else if objects <= 1 << 15 {
            Self::Medium
        } else if objects <= 1 << 20 {
            Self::Large
        } else {
            Self::Unlimited
        }
    }
}
