//! Limits how much work runs at once. Every such limit in the driver is built from this module.
//!
//! | Type | Use it for |
//! |---|---|
//! | [`Semaphore`] | One limit. Blocking and async code can both wait for a [`Permit`]. |
//! | [`Limiter`] | One semaphore for each key, such as a volume, a device or a KMS. |
//! | [`WorkerPool`] | Threads, of which each key has a few for itself and borrows the others. |

mod semaphore;
mod worker_pool;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub use semaphore::{Permit, Semaphore};
pub use worker_pool::{Borrowing, PoolPolicy, WorkerPermit, WorkerPool};

/// A keyed semaphore. A key's semaphore and its state `S` exist only while somebody holds or waits for a permit.
pub struct Limiter<K, S = ()> {
    semaphores: Mutex<HashMap<K, Weak<Semaphore<S>>>>,
}

impl<K, S> Default for Limiter<K, S> {
    fn default() -> Self {
        Self { semaphores: Mutex::default() }
    }
}

impl<K: Eq + Hash, S: Default> Limiter<K, S> {
    /// Returns the semaphore of `key`. If the key is not in use, its new semaphore gets `permits` permits.
    pub fn semaphore(&self, key: K, permits: usize) -> Arc<Semaphore<S>> {
        let mut semaphores = self.semaphores.lock();
        if let Some(semaphore) = semaphores.get(&key).and_then(Weak::upgrade) {
            return semaphore;
        }
        // Unused keys are forgotten whenever the map would have to grow.
        if semaphores.len() == semaphores.capacity() {
            semaphores.retain(|_, semaphore| semaphore.strong_count() > 0);
        }
        let semaphore = Semaphore::new(permits);
        semaphores.insert(key, Arc::downgrade(&semaphore));
        semaphore
    }

    /// Returns the number of held permits for each key that is in use.
    fn held_per_key(&self) -> Vec<usize> {
        self.semaphores.lock().values().filter_map(Weak::upgrade).map(|semaphore| semaphore.held()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_has_its_own_permits() {
        let limiter = Limiter::<&str>::default();
        let held = limiter.semaphore("a", 1).try_acquire().unwrap();
        assert!(limiter.semaphore("a", 1).try_acquire().is_none());
        assert!(limiter.semaphore("b", 1).try_acquire().is_some());
        drop(held);
        assert!(limiter.semaphore("a", 1).try_acquire().is_some());
    }

    #[test]
    fn unused_keys_are_forgotten_and_a_held_key_is_kept() {
        let limiter = Limiter::<usize>::default();
        let _held = limiter.semaphore(0, 1).try_acquire().unwrap();
        for key in 1..10_000 {
            assert!(limiter.semaphore(key, 1).try_acquire().is_some());
        }
        assert!(limiter.semaphores.lock().len() < 100);
        assert!(limiter.semaphore(0, 1).try_acquire().is_none());
    }
}
