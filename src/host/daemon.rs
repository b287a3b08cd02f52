//! Turns this process into a daemon in two steps, so that an interrupted start leaves no process running.

use std::io::{self, PipeWriter, Read, Write};

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal, setsid};

use super::sys;

/// A daemon that is still starting. The kernel kills the daemon if its parent process dies before `finish` is called.
pub struct StartingDaemon(PipeWriter);

impl StartingDaemon {
    /// Forks, and returns only in the child. The parent waits, and exits with status 0 if the child calls `finish`.
    /// This function must be called before any thread starts.
    pub fn begin() -> io::Result<Self> {
        let (mut ready_reader, ready_writer) = io::pipe()?;
        let parent = getpid();

        let is_child = sys::fork()?;
        if !is_child {
            drop(ready_writer);
            let exit_code = if ready_reader.read_exact(&mut [0]).is_ok() { 0 } else { 1 };
            sys::exit_at_once(exit_code);
        }

        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the signal was set.
        if getppid() != Some(parent) {
            sys::exit_at_once(1);
        }
        Ok(Self(ready_writer))
    }

    /// Detaches the daemon and lets its parent exit. This function must run on the thread that called `begin`.
    pub fn finish(mut self) -> io::Result<()> {
        set_parent_process_death_signal(None)?;
        setsid()?;
        self.0.write_all(&[0])
    }
}
