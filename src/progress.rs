//! What blocking work and its call know of each other: what it waits for, and whether the caller still does.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Result, ensure};

thread_local! {
    static CURRENT: RefCell<Option<Progress>> = const { RefCell::new(None) };
}

#[derive(Clone)]
pub struct Progress(Arc<Mutex<Step>>);

struct Step {
    activity: String,
    since: Instant,
    /// When the caller stops waiting.
    deadline: Option<Instant>,
    is_patient: bool,
    /// `NAMESPACE/NAME`, or empty if the call is known to be about none.
    claim: Option<String>,
    /// The first that it has connected to.
    cluster: Option<String>,
}

impl Progress {
    pub fn new(activity: &str) -> Self {
        Self(Arc::new(Mutex::new(Step {
            activity: activity.to_owned(),
            since: Instant::now(),
            deadline: None,
            is_patient: false,
            claim: None,
            cluster: None,
        })))
    }

    pub fn set(&self, activity: String) {
        let mut step = self.0.lock();
        (step.activity, step.since) = (activity, Instant::now());
    }

    /// The caller waits for this much longer.
    pub fn awaited_for(&self, patience: Duration) {
        self.0.lock().deadline = Instant::now().checked_add(patience);
    }

    /// The caller has set no deadline, and may not retry either.
    pub fn awaited_to_the_end(&self) {
        self.0.lock().is_patient = true;
    }

    /// Names the claim in the call's log lines. The first one counts, since a clone goes on to look up its source.
    pub fn set_claim(&self, claim: String) {
        self.0.lock().claim.get_or_insert_with(|| {
            if !claim.is_empty() {
                tracing::Span::current().record("claim", tracing::field::display(claim.escape_debug()));
            }
            claim
        });
    }

    pub fn claim(&self) -> Option<String> {
        self.0.lock().claim.clone()
    }

    pub fn cluster(&self) -> Option<String> {
        self.0.lock().cluster.clone()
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
        let step = self.0.lock();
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

pub fn name_cluster(cluster: &str) {
    if let Some(progress) = current() {
        progress.0.lock().cluster.get_or_insert_with(|| cluster.to_owned());
    }
}

pub fn name_claim(claim: String) {
    if let Some(progress) = current() {
        progress.set_claim(claim);
    }
}

/// For a call that has just got its lock, or has just read what it will compare and set. If the caller is
/// still there, any retry comes later. If not, the volume may have moved on, and a late start would undo that.
pub fn ensure_awaited() -> Result<()> {
    let has_left = current().and_then(|progress| progress.0.lock().deadline).is_some_and(|end| end <= Instant::now());
    ensure!(!has_left, Unavailable, "the caller had given up before the work could begin; retry");
    Ok(())
}

/// Whether the caller would rather wait than be told to come back, and is still there.
pub fn has_patient_caller() -> bool {
    current().is_some_and(|progress| matches!(*progress.0.lock(), Step { is_patient: true, deadline: None, .. }))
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

/// The receiver of this thread's steps, for a thread that helps it.
pub fn current() -> Option<Progress> {
    CURRENT.with_borrow(Clone::clone)
}
