//! Measures CSI drivers and bare librbd in alternation on one cluster. `scripts/bench` sets up the cluster and the
//! drivers, and runs this program.

mod agent;
mod bare;
mod blocks;
mod chart;
mod contender;
mod crowd;
mod csi;
mod figures;
mod flags;
mod guest;
mod librbd;
mod load;
mod meter;
mod node_works;
mod osd;
mod process;
mod report;
mod scale;
mod session;
mod setting;
mod space;
mod timing;
mod works;

use std::process::ExitCode;

use clap::Parser;

use flags::{Flags, Role};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    let outcome = match Role::parse() {
        Role::Measure(flags) => measure(&flags),
        Role::Agent { listen, endpoint } => agent::serve(listen, &endpoint),
    };
    outcome.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn measure(flags: &Flags) -> Result<()> {
    let session = session::Session::open(flags)?;
    let (mut figures, mut failures) = (Vec::new(), Vec::new());
    for work in flags.works() {
        match session.run(work) {
            Ok(measured) => figures.extend(measured),
            Err(error) => {
                eprintln!("{error}");
                failures.push(error.to_string());
            }
        }
    }
    for figure in &figures {
        failures.extend(figure.failures.iter().map(|failure| format!("{}: {failure}", figure.work)));
    }
    if !flags.trace {
        let setting = setting::describe(flags, &session.meter.osd)?;
        report::Report { setting, figures, failures: &failures }.publish(&flags.output)?;
    }
    if failures.is_empty() { Ok(()) } else { Err(format!("Failed:\n{}", failures.join("\n")).into()) }
}
