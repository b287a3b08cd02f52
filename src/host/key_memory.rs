//! Draws keys, and bounds the memory that key derivations take together, in this process and in its children.

use parking_lot::{Condvar, Mutex};

use crate::error::{Result, error};
use crate::progress::step;

const BUDGET_BYTES: u64 = 96 << 20;

static FREE_BYTES: Mutex<u64> = Mutex::new(BUDGET_BYTES);
static FREED: Condvar = Condvar::new();

struct Share(u64);

impl Drop for Share {
    fn drop(&mut self) {
        *FREE_BYTES.lock() += self.0;
        FREED.notify_all();
    }
}

/// Work that needs more than the budget runs alone.
pub fn with_key_memory<T>(bytes: u64, work: impl FnOnce() -> T) -> T {
    step("deriving a key, in turn with other calls");
    let bytes = bytes.min(BUDGET_BYTES);
    let mut free = FREE_BYTES.lock();
    FREED.wait_while(&mut free, |free| *free < bytes);
    *free -= bytes;
    drop(free);
    let _share = Share(bytes);
    work()
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| error!(Internal, "no random bytes: {cause}"))?;
    Ok(bytes)
}
