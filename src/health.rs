//! What is wrong with a volume, as its condition and its health report it.

use std::fmt::Display;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Impact {
    /// It can still be used.
    Degraded,
    Inaccessible,
    DataLoss,
}

#[derive(Debug)]
pub struct Trouble {
    pub impact: Impact,
    /// One word in CamelCase, which programs may match.
    pub reason: &'static str,
    pub message: String,
}

impl Trouble {
    pub fn new(impact: Impact, reason: &'static str, message: impl Display) -> Self {
        Self { impact, reason, message: message.to_string() }
    }
}
