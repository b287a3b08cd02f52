//! Runs a call many times, and pauses the driver at a different fail point each time.

use std::thread;
use std::time::Duration;

use super::*;

/// The caller of a paused driver gives up after this long, and retries with another driver.
const DEADLINE: Duration = Duration::from_secs(20);

/// Returns the numbers of the points to pause at. A usual run takes only every second point. Each point that it leaves
/// out comes just after a write, and only reads separate that point from the next.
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

    /// Runs `call` once for each pause point, each time on a new subject from `prepare` and with a driver that pauses
    /// there. A second driver then repeats the call, and `meanwhile` runs while the first driver is still paused.
    /// `check` runs after the paused driver has resumed and exited. All drivers are paused first, so that their locks
    /// expire at the same time.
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
