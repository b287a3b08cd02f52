//! The command line.

mod flags;
mod go_syntax;
mod logging;
mod serve;

use clap::{CommandFactory, Parser};

use self::flags::Flags;

/// Returns the exit code: 0 after a clean shutdown, 1 for a failure, 2 for a wrong flag.
pub fn run() -> u8 {
    let flags = Flags::parse_from(go_syntax::normalise(std::env::args_os(), &Flags::command()));
    if let Err(error) = flags.check().and_then(|()| logging::start(&flags.log)) {
        eprintln!("error: {error}");
        return 2;
    }
    match serve::run(&flags) {
        Ok(()) => 0,
        Err(error) => {
            tracing::error!("{error}");
            1
        }
    }
}
