//! Generates random keys, and limits the total memory that key derivations use in this process and its children.

use parking_lot::{Condvar, Mutex};

use crate::error::{Result, error};
use crate::progress::step;

const BUDGET_BYTES: u64 = 96 << 20;

static FREE_BYTES: Mutex<u64> = Mutex::new(BUDGET_BYTES);
static FREED: Condvar = Condvar::new();

/// A number of bytes taken from the budget. Dropping the reservation gives the bytes back.
struct Reservation(u64);

impl Drop for Reservation {
    fn drop(&mut self) {
        *FREE_BYTES.lock() += self.0;
        FREED.notify_all();
    }
}

/// Waits until `bytes` of the memory budget are free, and then runs `work`. Work that needs more than the whole budget
/// runs alone.
pub fn with_key_memory<T>(bytes: u64, work: impl FnOnce() -> T) -> T {
    step("deriving a key, in turn with other calls");
    let bytes = bytes.min(BUDGET_BYTES);
    let mut free = FREE_BYTES.lock();
    FREED.wait_while(&mut free, |free| *free < bytes);
    *free -= bytes;
    drop(free);

    let _reservation = Reservation(bytes);
    work()
}

/// Returns random bytes from the operating system, which are suitable for keys.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| error!(Internal, "no random bytes: {cause}"))?;
    Ok(bytes)
}
