//! The command line.

mod command_flags;
mod commands;
mod flags;
mod go_syntax;
mod logging;
mod output;
mod serve;

use clap::{CommandFactory, Parser};

use self::flags::Flags;
use crate::error::Kind;
use crate::progress::Progress;

/// Returns the exit code: 0 for success, 1 for a failure, 2 for wrong input, 3 if a check has found a blocker,
/// 4 if what a command names does not exist.
pub fn run() -> u8 {
    let flags = Flags::parse_from(go_syntax::normalise(std::env::args_os(), &Flags::command()));
    if let Err(error) = flags.check().and_then(|()| logging::start(&flags.log, flags.command.is_some())) {
        eprintln!("error: {error}");
        return 2;
    }
    if let Some(command) = &flags.command {
        return Progress::new("starting").follow(|| commands::run(command, &flags)).unwrap_or_else(|error| {
            eprintln!("error: {error}");
            match error.kind {
                Kind::Invalid => 2,
                Kind::NotFound => 4,
                _ => 1,
            }
        });
    }
    match serve::run(&flags) {
        Ok(()) => 0,
        Err(error) => {
            tracing::error!("{error}");
            1
        }
    }
}
