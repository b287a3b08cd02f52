//! Describes what is wrong with a volume. The volume condition and the volume health calls of CSI report this
//! description.

use std::fmt::Display;

/// How badly a problem affects the volume.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Impact {
    /// The volume can still be used.
    Degraded,
    Inaccessible,
    DataLoss,
}

/// A problem that makes a volume unhealthy.
#[derive(Debug)]
pub struct VolumeProblem {
    pub impact: Impact,
    /// One word in CamelCase, which programs may match.
    pub reason: &'static str,
    pub message: String,
}

impl VolumeProblem {
    pub fn new(impact: Impact, reason: &'static str, message: impl Display) -> Self {
        Self { impact, reason, message: message.to_string() }
    }
}
