//! Lets tests kill or pause the driver around each change that it makes. Release builds have no fail points.
//!
//! | Variable | Effect |
//! |---|---|
//! | `RBD_CSI_KILL_AT=N` | SIGKILL after the Nth change |
//! | `RBD_CSI_STOP_AT=N` | SIGSTOP at the Nth point, counting one before and one after each change |
//! | `RBD_CSI_STOP_BEFORE=NAME` | SIGSTOP at the first point of that name |
//! | `RBD_CSI_TRACE=FILE` | Appends the name of each named point that is reached |
//! | `RBD_CSI_TRANSITION_LOG=FILE` | Appends every legal transition of an image's state once, and then each transition that is taken |
//! | `RBD_CSI_HOLD_AT=NAME` | The first thread at that point waits until the file `FILE.release` exists. Other threads go on. |
//!
//! `RBD_CSI_KILL_AT` and `RBD_CSI_STOP_AT` count the changes within calls. `RBD_CSI_KILL_BACKGROUND_AT` and
//! `RBD_CSI_STOP_BACKGROUND_AT` count the changes outside calls.
//!
//! The name of a point says what comes next, or in the past tense what has happened. Tests wait for these names, so
//! that the wording of the log is free to change.

pub use points::{entering, log_transition, named, passed};

/// Returns the names of the `RBD_CSI_` variables that are set. A child process must not inherit these variables.
pub fn variables() -> impl Iterator<Item = std::ffi::OsString> {
    std::env::vars_os().map(|(name, _)| name).filter(|name| name.as_encoded_bytes().starts_with(b"RBD_CSI_"))
}

#[cfg(not(debug_assertions))]
mod points {
    pub fn entering(_: impl std::fmt::Display) {}

    pub fn passed() {}
    pub fn log_transition<T>(_: T, _: &[T]) {}

    pub fn named(_: impl std::fmt::Display) {}
}

#[cfg(debug_assertions)]
mod points {
    use std::fmt::Display;
    use std::fs::File;
    use std::io::Write;
    use std::path::Path;
    use std::sync::atomic::{AtomicU64, Ordering};
    use std::sync::{LazyLock, OnceLock};
    use std::time::Duration;
    use std::{env, thread};

    use parking_lot::Mutex;
    use rustix::process::{Signal, getpid, kill_process};

    use crate::progress;

    static KILL: LazyLock<Countdown> = LazyLock::new(|| Countdown::of("RBD_CSI_KILL"));
    static STOP: LazyLock<Countdown> = LazyLock::new(|| Countdown::of("RBD_CSI_STOP"));
    static STOP_BEFORE: LazyLock<Mutex<Option<String>>> =
        LazyLock::new(|| Mutex::new(env::var("RBD_CSI_STOP_BEFORE").ok()));
    static HOLD_AT: LazyLock<Mutex<Option<String>>> = LazyLock::new(|| Mutex::new(env::var("RBD_CSI_HOLD_AT").ok()));
    static TRACE: LazyLock<Option<File>> = LazyLock::new(|| open_log("RBD_CSI_TRACE"));

    /// Opens the file that an environment variable names, for appending.
    fn open_log(variable: &str) -> Option<File> {
        let path = env::var_os(variable)?;
        File::options().create(true).append(true).open(path).ok()
    }

    /// Counts points until the number that the test has asked for.
    struct Countdown {
        in_call: Option<u64>,
        in_background: Option<u64>,
        count: AtomicU64,
    }

    impl Countdown {
        fn of(prefix: &str) -> Self {
            let read = |suffix| env::var(format!("{prefix}_{suffix}")).ok()?.parse().ok();
            Self { in_call: read("AT"), in_background: read("BACKGROUND_AT"), count: AtomicU64::new(1) }
        }

        /// Counts one point, and returns true if the test has asked for this point.
        fn ends_now(&self) -> bool {
            let wanted = if progress::is_in_call() { self.in_call } else { self.in_background };
            match wanted {
                Some(wanted) => self.count.fetch_add(1, Ordering::Relaxed) == wanted,
                None => false,
            }
        }
    }

    /// Marks the point just before a change.
    pub fn entering(change: impl Display) {
        if STOP.ends_now() {
            tracing::info!("stopping, about to {change}");
            raise(Signal::STOP);
        }
    }

    /// Marks the point just after a change.
    pub fn passed() {
        if KILL.ends_now() {
            raise(Signal::KILL);
        }
        if STOP.ends_now() {
            raise(Signal::STOP);
        }
    }

    /// Marks a point that tests can stop at by its name.
    pub fn named(name: impl Display) {
        if let Some(mut trace) = TRACE.as_ref() {
            // The line is written in one call, so that the lines of two threads do not mix.
            let _ = trace.write_all(format!("{name}\n").as_bytes());
        }
        if STOP_BEFORE.lock().take_if(|wanted| *wanted == name.to_string()).is_some() {
            raise(Signal::STOP);
        }
        if HOLD_AT.lock().take_if(|wanted| *wanted == name.to_string()).is_some() {
            await_release();
        }
    }

    /// Logs a state transition. The first call also logs all legal transitions.
    pub fn log_transition<T: Display>(taken: T, legal: &[T]) {
        static LOG: OnceLock<Option<File>> = OnceLock::new();
        let log = LOG.get_or_init(|| {
            let mut file = open_log("RBD_CSI_TRANSITION_LOG")?;
            for transition in legal {
                file.write_all(format!("legal {transition}\n").as_bytes()).ok()?;
            }
            Some(file)
        });
        if let Some(mut file) = log.as_ref() {
            let _ = file.write_all(format!("taken {taken}\n").as_bytes());
        }
    }

    fn await_release() {
        let Ok(trace) = env::var("RBD_CSI_TRACE") else { return };
        while !Path::new(&format!("{trace}.release")).exists() {
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn raise(signal: Signal) {
        let _ = kill_process(getpid(), signal);
        // Another thread may receive the signal, so this thread must not continue at once.
        thread::sleep(Duration::from_millis(200));
    }
}
