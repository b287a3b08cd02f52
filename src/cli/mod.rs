//! The command line: flags, the wiring of the services, and printing.
//!
//! This module owns the flags' names and the exit codes. It decides nothing about volumes.

mod changes;
mod command_flags;
mod commands;
mod flags;
mod fuse;
mod go_syntax;
mod hand_back;
mod inherited;
mod listings;
mod logging;
mod output;
mod progress_bar;
mod serve;
mod signals;
mod takeover;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};

use self::flags::Flags;
use crate::error::Kind;
use crate::host::mapping::FUSE_DAEMON;

/// Returns the exit code: 0 for success, 1 for a failure, 2 for wrong input, 3 if a check has found a blocker,
/// 4 if what a command names does not exist.
pub fn run() -> u8 {
    if std::env::args_os().next().is_some_and(|name| name == FUSE_DAEMON) {
        return fuse::run();
    }
    let mut flags = parse(std::env::args_os()).unwrap_or_else(|refusal| refusal.exit());
    if let Some(inherited) = flags.command.as_ref().and_then(|_| inherited::driver_arguments()) {
        // The command's own come later, and so win. Its messages are not the driver's log.
        let all = std::env::args_os().take(1).chain(inherited).chain(std::env::args_os().skip(1));
        let mut merged = parse(all).unwrap_or_else(|refusal| refusal.exit());
        merged.log = flags.log;
        flags = merged;
    }
    if let Err(error) = flags.check().and_then(|()| logging::start(&flags.log, flags.command.is_some())) {
        eprintln!("error: {error}");
        return 2;
    }
    if let Some(command) = &flags.command {
        return commands::run(command, &flags).unwrap_or_else(|error| {
            eprintln!("error: {error}");
            match error.kind() {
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

fn parse(args: impl Iterator<Item = OsString>) -> Result<Flags, clap::Error> {
    let command = Flags::command();
    Flags::try_parse_from(go_syntax::hoist_driver_flags(go_syntax::normalise(args, &command), &command))
}
