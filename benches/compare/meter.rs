//! Takes all measurements of one run. A run begins and ends at a moment when the OSD is idle.

use std::cell::Cell;

use crate::Result;
use crate::osd::{Operations, Osd};
use crate::process::{Process, Usage, Watch};
use crate::timing::Timing;

pub struct Meter {
    pub osd: Osd,
    pub is_tracing: bool,
    /// The client ID of the benchmark's own connection, whose operations a trace leaves out.
    pub own_client: u64,
    pub own_operations: Cell<Operations>,
}

pub struct Turn {
    pub timing: Timing,
    pub operations: Operations,
    pub usage: Option<Usage>,
    pub trace: Vec<String>,
}

impl Meter {
    pub fn measure(&self, process: Option<Process>, calls: impl FnOnce() -> Result<Timing>) -> Result<Turn> {
        if self.is_tracing {
            self.osd.settled_operations()?;
            self.osd.start_history()?;
        }
        let before = self.osd.settled_operations()?;
        self.own_operations.take();
        let watch = process.map(Process::watch).transpose()?;
        let timing = calls()?;
        let operations = self.osd.settled_operations()?.without(before).without(self.own_operations.take());
        let usage = watch.map(Watch::usage).transpose()?;
        let trace = if self.is_tracing { self.osd.history(self.own_client)? } else { Vec::new() };
        Ok(Turn { timing, operations, usage, trace })
    }

    /// Excludes from the count one OSD operation that the benchmark itself has made.
    pub fn discount(&self, has_succeeded: bool) {
        self.own_operations.update(|own| Operations {
            succeeded: own.succeeded + u64::from(has_succeeded),
            received: own.received + 1,
            ..own
        });
    }
}
