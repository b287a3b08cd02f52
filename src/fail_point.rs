//! Lets tests kill the driver after each change that a call makes. Release builds have none of it.

#[cfg(not(debug_assertions))]
pub fn passed() {}

/// Ends the process at the point that `RBD_CSI_KILL_AT` counts to. `RBD_CSI_KILL_BACKGROUND_AT` counts outside calls.
#[cfg(debug_assertions)]
pub fn passed() {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicU64, Ordering};

    use rustix::process::{Signal, getpid, kill_process};

    static LAST: LazyLock<[Option<u64>; 2]> = LazyLock::new(|| {
        ["RBD_CSI_KILL_AT", "RBD_CSI_KILL_BACKGROUND_AT"].map(|name| std::env::var(name).ok()?.parse().ok())
    });
    static COUNT: AtomicU64 = AtomicU64::new(1);
    let [in_call, in_background] = *LAST;
    let last = if crate::progress::is_in_call() { in_call } else { in_background };
    if last.is_some_and(|last| COUNT.fetch_add(1, Ordering::Relaxed) == last) {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}
