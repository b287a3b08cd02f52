//! Reports what a test could not run. `scripts/lab/results.sh` reads these lines and counts each as a skip.
//!
//! In CI a skip fails the run unless its reason is in `tests/allowed-skips.txt`.

use super::announce;

/// Marks the running test as skipped, so that it is not counted as passed: `return skip("it needs Ceph 20")`.
pub fn skip(reason: &str) {
    // The test harness gives each test's thread the name of the test.
    let thread = std::thread::current();
    let test = thread.name().expect("call skip on the test's own thread, or use skip_part");
    skip_part(test, reason);
}

/// Reports a check that was left out of a test whose other checks run. The test can still pass.
pub fn skip_part(name: &str, reason: &str) {
    announce(&format!("SKIPPED [{name}] {reason}"));
}

/// Returns the value of an environment variable that names an optional program or folder. An empty value counts as
/// unset.
pub fn optional_path(variable: &str) -> Option<String> {
    std::env::var(variable).ok().filter(|path| !path.is_empty())
}

/// Like [`optional_path`], but marks the running test as skipped if the variable is not set.
pub fn path_or_skip(variable: &str) -> Option<String> {
    let path = optional_path(variable);
    if path.is_none() {
        skip(&format!("{variable} is not set"));
    }
    path
}
