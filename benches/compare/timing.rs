//! Makes calls from several threads, and times them.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::Result;

#[derive(Default, Deserialize, Serialize)]
pub struct Timing {
    pub latencies_ms: Vec<f64>,
    pub seconds: f64,
    pub failures: Vec<String>,
}

/// The result of one call, and its duration in milliseconds.
pub type Timed<T> = (Result<T>, f64);

pub fn timed<T>(call: impl FnOnce() -> Result<T>) -> Timed<T> {
    let start = Instant::now();
    (call(), start.elapsed().as_secs_f64() * 1e3)
}

/// Makes one call for each item, from `callers` threads. The results are in the order of the items.
pub fn call_each<I: Sync, T: Send>(
    items: &[I],
    callers: usize,
    call: impl Fn(&I) -> Result<T> + Sync,
) -> Vec<Timed<T>> {
    let next = AtomicUsize::new(0);
    let caller = || {
        let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        turns.map_while(|index| items.get(index).map(|item| (index, timed(|| call(item))))).collect::<Vec<_>>()
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..callers.min(items.len())).map(|_| scope.spawn(caller)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap_or_else(|cause| resume_unwind(cause))).collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

impl Timing {
    /// Adds one call, and returns its result. The durations are summed, so this is only for calls that are made one
    /// after another.
    pub fn add<T>(&mut self, (result, milliseconds): Timed<T>) -> Result<T> {
        self.latencies_ms.push(milliseconds);
        self.seconds += milliseconds / 1e3;
        result
    }

    /// Times one call for each item, from `callers` threads. Fails if any call fails.
    pub fn of<I: Sync, T: Send>(items: &[I], callers: usize, call: impl Fn(&I) -> Result<T> + Sync) -> Result<Self> {
        let start = Instant::now();
        let results = call_each(items, callers, call);
        let seconds = start.elapsed().as_secs_f64();
        let latencies_ms = results.into_iter().map(|(result, ms)| result.map(|_| ms)).collect::<Result<_>>()?;
        Ok(Self { latencies_ms, seconds, failures: Vec::new() })
    }
}
