//! The one error type. Its kind tells the caller what to do, its message tells a person.

use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Kind {
    /// The request is wrong, and will be wrong on every retry.
    Invalid,
    /// The thing is certainly absent. A failed look-up is never this.
    NotFound,
    /// The name or path is taken by something else.
    Conflict,
    /// The request is right, but something else must change first.
    Precondition,
    OutOfRange,
    Exhausted,
    /// Other work holds the volume.
    Busy,
    /// The outcome is unknown, or a retry may go through.
    Unavailable,
    Unauthenticated,
    Denied,
    /// The call does not apply to this kind of volume.
    Unsupported,
    Internal,
}

#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

impl Error {
    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// Puts `subject` before the message.
    pub fn about(self, subject: impl Display) -> Self {
        Self { kind: self.kind, message: format!("{subject}: {}", self.message) }
    }

    /// For a failure after something was written. Orchestrators take every other kind as
    /// "nothing was made" and would not come back to finish or undo the work.
    pub fn retryable(self) -> Self {
        match self.kind {
            Kind::Busy => self,
            _ => self.with_kind(Kind::Unavailable),
        }
    }
}

/// Builds an [`Error`] from a [`Kind`] and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error { kind: $crate::error::Kind::$kind, message: format!($($message)+) }
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($kind, $($message)+));
        }
    };
}

macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error::error!($kind, $($message)+))
    };
}

pub(crate) use bail;
pub(crate) use ensure;
pub(crate) use error;

/// Turns a system error into an internal one that says what was being done.
pub trait Context<T> {
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| error!(Internal, "cannot {action}: {}", cause.into()))
    }
}
