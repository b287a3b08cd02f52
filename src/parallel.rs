//! Runs blocking work on several threads.

use std::thread;

use parking_lot::Mutex;

use crate::progress;

/// Works through all items, up to `threads` at a time, and returns the results in their order.
pub fn map<T: Send, R: Send>(items: Vec<T>, threads: usize, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let helpers = threads.min(items.len()).saturating_sub(1);
    let queue = Mutex::new(items.into_iter().enumerate());
    let results = Mutex::new(Vec::new());
    let drain = || {
        loop {
            // The queue's lock is released at the end of this statement, before the work begins.
            let Some((index, item)) = queue.lock().next() else { break };
            let result = work(item);
            results.lock().push((index, result));
        }
    };

    // The helper threads log and report progress as the calling thread does.
    let span = tracing::Span::current();
    let progress = progress::current();
    let help = || {
        let _entered = span.enter();
        match &progress {
            Some(progress) => progress.follow(drain),
            None => drain(),
        }
    };
    thread::scope(|scope| {
        for _ in 0..helpers {
            // If a helper thread cannot be started, the other threads do its share of the work.
            let _ = thread::Builder::new().spawn_scoped(scope, help);
        }
        drain();
    });

    let mut results = results.into_inner();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::progress::Progress;

    #[test]
    fn every_thread_reports_progress_and_sees_a_cancellation() {
        let progress = Progress::new("starting");
        progress.cancel();
        // The barrier forces each item onto a thread of its own.
        let barrier = Barrier::new(3);
        let cancelled = progress.follow(|| {
            progress::begin_stage("counting", 10);
            map(vec![1, 2, 3], 3, |amount| {
                barrier.wait();
                progress::advance(amount);
                progress::ensure_not_cancelled().is_err()
            })
        });
        assert_eq!(cancelled, [true; 3]);
        assert!(progress.to_string().ends_with("(counting: 6 of 10)"), "{progress}");
    }
}
