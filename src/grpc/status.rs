//! The one mapping from errors to gRPC statuses.

use tonic::{Code, Status};

use crate::error::{Error, Kind};

/// The message is sent in an HTTP/2 header, and clients drop the connection if that header is too large.
const MAX_MESSAGE_BYTES: usize = 2048;

fn code_of(error: &Error) -> Code {
    match error.cause_of_last_step() {
        Kind::Busy => Code::Aborted,
        // Orchestrators take most other codes for "nothing was made", and would not come back to finish or undo the
        // work.
        _ if error.is_after_write() => Code::Unavailable,
        // CSI prescribes this code for a `starting_token` that cannot be used.
        Kind::StaleListing => Code::Aborted,
        Kind::Invalid => Code::InvalidArgument,
        Kind::NotFound => Code::NotFound,
        Kind::Conflict => Code::AlreadyExists,
        Kind::Precondition => Code::FailedPrecondition,
        // After INVALID_ARGUMENT the provisioner would wait five minutes, although the pool may appear at any moment.
        Kind::MissingPool => Code::FailedPrecondition,
        Kind::OutOfRange => Code::OutOfRange,
        Kind::Exhausted => Code::ResourceExhausted,
        Kind::Unavailable => Code::Unavailable,
        Kind::Unauthenticated => Code::Unauthenticated,
        Kind::Denied => Code::PermissionDenied,
        Kind::Unsupported => Code::Unimplemented,
        Kind::Cancelled => Code::Cancelled,
        Kind::Internal => Code::Internal,
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = code_of(&error);
        let mut message = error.message;
        if message.len() > MAX_MESSAGE_BYTES {
            // Cut out the middle, because the start says what failed and the end says what to do.
            let half = MAX_MESSAGE_BYTES / 2;
            let cut_start = message.floor_char_boundary(half);
            let cut_end = message.ceil_char_boundary(message.len() - half);
            message.replace_range(cut_start..cut_end, "...");
        }
        Self::new(code, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::error;

    #[test]
    fn a_failure_after_a_write_gets_a_code_that_makes_the_caller_retry() {
        for (kind, code) in [
            (Kind::Internal, Code::Unavailable),
            (Kind::NotFound, Code::Unavailable),
            (Kind::Invalid, Code::Unavailable),
            (Kind::Busy, Code::Aborted),
        ] {
            assert_eq!(Status::from(Error::new(kind, String::new()).after_write()).code(), code);
        }
    }

    #[test]
    fn causes_without_a_code_of_their_own_get_the_code_that_the_caller_needs() {
        assert_eq!(Status::from(error!(MissingPool, "no pool")).code(), Code::FailedPrecondition);
        assert_eq!(Status::from(error!(StaleListing, "bad token")).code(), Code::Aborted);
    }

    #[test]
    fn a_long_message_keeps_its_start_and_its_end() {
        let status = Status::from(error!(Invalid, "cause{}cure", "é".repeat(5000)));
        let message = status.message();
        assert!(message.starts_with("cause") && message.ends_with("cure") && message.len() <= MAX_MESSAGE_BYTES + 3);
    }
}
