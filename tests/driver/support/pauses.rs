//! Pauses a driver at each point of a call in turn.

use std::thread;
use std::time::Duration;

use super::*;

/// The caller of a paused process gives up after this long, and turns to another.
const DEADLINE: Duration = Duration::from_secs(20);

/// Every other point is just after a change, with only reads between it and the next.
pub fn points() -> impl Iterator<Item = usize> {
    (1..).step_by(rounds(2, 1))
}

impl Trial {
    fn sleeper(&self, point: usize) -> Driver {
        let mut driver = self.lab.driver_with(|command| {
            command.args(["--enable-fencing", "--nodeid=sleeper"]).env("RBD_CSI_STOP_AT", point.to_string());
        });
        driver.deadline = DEADLINE;
        driver
    }

    /// All pauses come first, so that the locks of the sleepers run out together. `meanwhile` runs
    /// while the sleeper sleeps, and `check` when it has woken and done all that it can.
    pub fn across_every_pause<S: Send + Sync, R, T>(
        &self,
        what: &str,
        prepare: impl Fn(&str) -> S,
        call: impl Fn(&Driver, &S) -> Answer<R> + Sync,
        meanwhile: impl Fn(&S, R) -> T + Sync,
        check: impl Fn(&S, T) + Sync,
    ) {
        let (call, mut cases) = (&call, Vec::new());
        thread::scope(|scope| {
            for point in points() {
                let case = std::sync::Arc::new((prepare(&format!("{what} {point}")), self.sleeper(point)));
                cases.push(case.clone());
                let first = case.clone();
                let calling = scope.spawn(move || call(&first.1, &first.0).map(drop));
                eventually("the call pauses or ends", || case.1.is_paused() || calling.is_finished());
                if !case.1.is_paused() {
                    return calling.join().unwrap().unwrap();
                }
            }
        });
        assert!(cases.len() > 1, "{what} has no pause point");
        announce(&format!("pause points: {} in {what}", cases.len() - 1));
        in_parallel(cases.len(), |index| {
            let (subject, sleeper) = &*cases[index];
            let state = meanwhile(subject, retry(|| call(&self.steady, subject)));
            sleeper.wake_and_finish();
            check(subject, state);
        });
    }
}
