//! A problem that a check has found and reports to the operator.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    /// Something does not work now, or will fail later.
    Blocker,
    Warning,
}

#[derive(Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub subject: String,
    /// What is wrong, and what to do.
    pub message: String,
}

impl Finding {
    pub fn blocker(subject: impl Display, message: impl Display) -> Self {
        Self { severity: Severity::Blocker, subject: subject.to_string(), message: message.to_string() }
    }

    pub fn warning(subject: impl Display, message: impl Display) -> Self {
        Self { severity: Severity::Warning, ..Self::blocker(subject, message) }
    }
}
