//! Lets tests kill the driver after each change that a call makes. Release builds have none of it.

#[cfg(not(debug_assertions))]
pub fn passed() {}

/// Ends the process at the point that `RBD_CSI_KILL_AT` counts to.
#[cfg(debug_assertions)]
pub fn passed() {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicU64, Ordering};

    use rustix::process::{Signal, getpid, kill_process};

    static LAST: LazyLock<Option<u64>> = LazyLock::new(|| std::env::var("RBD_CSI_KILL_AT").ok()?.parse().ok());
    static COUNT: AtomicU64 = AtomicU64::new(1);
    if LAST.is_some() && crate::progress::is_in_call() && Some(COUNT.fetch_add(1, Ordering::Relaxed)) == *LAST {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}
