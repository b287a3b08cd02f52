//! Turns this process into a daemon in two steps, so that a start that is cut short leaves nothing running.

use std::io::{self, PipeWriter, Read, Write};

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal, setsid};

use super::sys;

/// A daemon that still ends with whoever has started it.
pub struct Detaching(PipeWriter);

impl Detaching {
    /// Returns only in a new process. The old one waits, and exits with 0 if that has finished detaching. Call it before
    /// any thread starts.
    pub fn begin() -> io::Result<Self> {
        let ((mut waiting, ready), parent) = (io::pipe()?, getpid());
        if !sys::fork()? {
            drop(ready);
            sys::exit_at_once(waiting.read_exact(&mut [0]).is_err().into());
        }
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            sys::exit_at_once(1);
        }
        Ok(Self(ready))
    }

    /// On the thread that began it.
    pub fn finish(mut self) -> io::Result<()> {
        set_parent_process_death_signal(None)?;
        setsid()?;
        self.0.write_all(&[0])
    }
}
