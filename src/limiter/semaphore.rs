//! A fair semaphore that blocking and async code can share. It adds blocking waits to tokio's semaphore.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

/// Gives out permits in the order in which they were asked for.
pub struct Semaphore<S = ()> {
    free: Arc<tokio::sync::Semaphore>,
    permits: usize,
    /// What the holders of permits want the waiters to know.
    pub state: S,
}

/// A permit of a [`Semaphore`]. The permit is released when it is dropped, also during a panic.
pub struct Permit<S = ()> {
    /// This is `None` only for a closed tokio semaphore, and nothing closes one.
    _inner: Option<OwnedSemaphorePermit>,
    /// Keeps the semaphore in its limiter.
    semaphore: Arc<Semaphore<S>>,
}

impl<S: Default> Semaphore<S> {
    pub fn new(permits: usize) -> Arc<Self> {
        Arc::new(Self { free: Arc::new(tokio::sync::Semaphore::new(permits)), permits, state: S::default() })
    }

    /// Returns the number of permits that are held now.
    pub fn held(&self) -> usize {
        self.permits - self.free.available_permits()
    }

    pub fn try_acquire(self: &Arc<Self>) -> Option<Permit<S>> {
        let inner = self.free.clone().try_acquire_owned().ok()?;
        Some(Permit { _inner: Some(inner), semaphore: self.clone() })
    }

    /// Waits for a permit without holding a thread. Dropping the future leaves the queue.
    pub async fn acquire(self: &Arc<Self>) -> Permit<S> {
        self.acquire_many(1).await
    }

    /// Blocks this thread until a permit is free. Returns `None` after `timeout`.
    pub fn acquire_within(self: &Arc<Self>, timeout: Duration) -> Option<Permit<S>> {
        let started = Instant::now();
        let mut permit = pin!(self.acquire());
        loop {
            if let Poll::Ready(permit) = poll_on_this_thread(permit.as_mut()) {
                return Some(permit);
            }
            thread::park_timeout(timeout.checked_sub(started.elapsed())?);
        }
    }

    /// Blocks this thread until `count` permits are free. A request for more than all permits gets all of them.
    pub fn acquire_blocking(self: &Arc<Self>, count: usize) -> Permit<S> {
        let mut permit = pin!(self.acquire_many(count));
        loop {
            if let Poll::Ready(permit) = poll_on_this_thread(permit.as_mut()) {
                return permit;
            }
            thread::park();
        }
    }

    async fn acquire_many(self: &Arc<Self>, count: usize) -> Permit<S> {
        let count = u32::try_from(count.min(self.permits)).unwrap_or(u32::MAX);
        let inner = self.free.clone().acquire_many_owned(count).await;
        Permit { _inner: inner.ok(), semaphore: self.clone() }
    }
}

impl<S> Permit<S> {
    pub fn semaphore(&self) -> &Semaphore<S> {
        &self.semaphore
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls the future once. If it is not ready, this thread is unparked when the future can go on.
fn poll_on_this_thread<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    future.poll(&mut Context::from_waker(&waker))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_times_out_leaves_the_queue() {
        let semaphore = Semaphore::<()>::new(1);
        let held = semaphore.acquire_blocking(1);
        assert!(semaphore.acquire_within(Duration::from_millis(5)).is_none());
        drop(held);
        assert_eq!(semaphore.held(), 0);
    }

    #[test]
    fn a_request_for_more_than_all_permits_runs_alone() {
        let semaphore = Semaphore::<()>::new(10);
        let _all = semaphore.acquire_blocking(11);
        assert_eq!(semaphore.held(), 10);
    }

    #[test]
    fn async_and_blocking_waiters_are_served_in_order() {
        let semaphore = Semaphore::<()>::new(1);
        let held = semaphore.try_acquire().unwrap();
        let mut first = pin!(semaphore.acquire());
        assert!(poll_on_this_thread(first.as_mut()).is_pending());
        thread::scope(|scope| {
            let second = scope.spawn(|| semaphore.acquire_within(Duration::from_secs(60)));
            drop(held);
            let Poll::Ready(permit) = poll_on_this_thread(first.as_mut()) else {
                panic!("the first waiter was passed")
            };
            drop(permit);
            assert!(second.join().unwrap().is_some());
        });
    }
}
