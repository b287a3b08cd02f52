//! The one mapping from errors to gRPC statuses.

use tonic::{Code, Status};

use crate::error::{Error, Kind};

/// The message travels in a header, and clients drop the connection over a large one.
const MAX_MESSAGE_BYTES: usize = 2048;

impl From<Error> for Status {
    fn from(Error { kind, mut message }: Error) -> Self {
        let code = match kind {
            Kind::Invalid => Code::InvalidArgument,
            Kind::NotFound => Code::NotFound,
            Kind::Conflict => Code::AlreadyExists,
            Kind::Precondition => Code::FailedPrecondition,
            Kind::OutOfRange => Code::OutOfRange,
            Kind::Exhausted => Code::ResourceExhausted,
            Kind::Busy => Code::Aborted,
            Kind::Unavailable => Code::Unavailable,
            Kind::Unauthenticated => Code::Unauthenticated,
            Kind::Denied => Code::PermissionDenied,
            Kind::Unsupported => Code::Unimplemented,
            Kind::Internal => Code::Internal,
        };
        if message.len() > MAX_MESSAGE_BYTES {
            // The start says what failed, and the end what to do.
            let half = MAX_MESSAGE_BYTES / 2;
            message.replace_range(
                message.floor_char_boundary(half)..message.ceil_char_boundary(message.len() - half),
                "...",
            );
        }
        Self::new(code, message)
    }
}
