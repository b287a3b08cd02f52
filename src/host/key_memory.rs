//! Bounds the memory that key derivations take together, in this process and in its children.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::progress::{lock, step};

const BUDGET_BYTES: u64 = 96 << 20;

static FREE_BYTES: Mutex<u64> = Mutex::new(BUDGET_BYTES);
static FREED: Condvar = Condvar::new();

struct Share(u64);

impl Drop for Share {
    fn drop(&mut self) {
        *lock(&FREE_BYTES) += self.0;
        FREED.notify_all();
    }
}

/// Work that needs more than the budget runs alone.
pub fn with_key_memory<T>(bytes: u64, work: impl FnOnce() -> T) -> T {
    step("deriving a key, in turn with other calls");
    let bytes = bytes.min(BUDGET_BYTES);
    *FREED.wait_while(lock(&FREE_BYTES), |free| *free < bytes).unwrap_or_else(PoisonError::into_inner) -= bytes;
    let _share = Share(bytes);
    work()
}
