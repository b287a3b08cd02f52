//! Blocking work on several threads.

use std::sync::Mutex;
use std::thread;

use crate::progress::{self, lock};

/// Works through all items, up to `threads` at a time, and returns the results in their order.
pub fn map<T: Send, R: Send>(items: Vec<T>, threads: usize, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let helpers = threads.min(items.len()).saturating_sub(1);
    let (queue, results) = (Mutex::new(items.into_iter().enumerate()), Mutex::new(Vec::new()));
    let drain = || {
        let next = || lock(&queue).next();
        while let Some((index, item)) = next() {
            let result = work(item);
            lock(&results).push((index, result));
        }
    };
    let (span, progress) = (tracing::Span::current(), progress::current());
    let help = || span.in_scope(|| progress.as_ref().map_or_else(drain, |progress| progress.follow(drain)));
    thread::scope(|scope| {
        for _ in 0..helpers {
            // A helper that does not start only makes it slower.
            let _ = thread::Builder::new().spawn_scoped(scope, help);
        }
        drain();
    });
    let mut results = std::mem::take(&mut *lock(&results));
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
