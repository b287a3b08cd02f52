//! Lets blocking work say what it waits for, so that a call can name it at its deadline.

use std::cell::RefCell;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

thread_local! {
    static CURRENT: RefCell<Option<Progress>> = const { RefCell::new(None) };
}

#[derive(Clone)]
pub struct Progress(Arc<Mutex<Step>>);

struct Step {
    activity: String,
    since: Instant,
}

impl Progress {
    pub fn new(activity: &str) -> Self {
        Self(Arc::new(Mutex::new(Step { activity: activity.to_owned(), since: Instant::now() })))
    }

    pub fn set(&self, activity: String) {
        *lock(&self.0) = Step { activity, since: Instant::now() };
    }

    /// Runs `work` with this as the receiver of its [`step`] calls.
    pub fn follow<T>(&self, work: impl FnOnce() -> T) -> T {
        CURRENT.set(Some(self.clone()));
        let outcome = work();
        CURRENT.set(None);
        outcome
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = lock(&self.0);
        write!(f, "{} for {:.1} s", step.activity, step.since.elapsed().as_secs_f32())
    }
}

/// Notes what this thread does next, as in "mounting /dev/rbd0".
pub fn step(activity: impl fmt::Display) {
    tracing::debug!("{activity}");
    CURRENT.with_borrow(|current| {
        if let Some(progress) = current {
            progress.set(activity.to_string());
        }
    });
}

#[cfg(debug_assertions)]
pub fn is_in_call() -> bool {
    CURRENT.with_borrow(Option::is_some)
}

/// Repeats `attempt` until it gives a value or an error, or `patience` runs out.
pub fn poll<T, E>(patience: Duration, mut attempt: impl FnMut() -> Result<Option<T>, E>) -> Result<Option<T>, E> {
    let start = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        let outcome = attempt()?;
        if outcome.is_some() || start.elapsed() >= patience {
            return Ok(outcome);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

/// Locks a mutex whose contents stay valid even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The receiver of this thread's steps, for a thread that helps it.
pub fn current() -> Option<Progress> {
    CURRENT.with_borrow(Clone::clone)
}
