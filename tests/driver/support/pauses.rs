//! Runs a call many times, and pauses the driver at a different fail point each time.

use std::sync::Arc;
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
    fn pausing_driver(&self, point: usize) -> Driver {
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
        let call = &call;
        let mut cases = Vec::new();
        thread::scope(|scope| {
            for point in points() {
                let subject = Arc::new(prepare(&format!("{what} {point}")));
                let driver = Arc::new(self.pausing_driver(point));
                cases.push((subject.clone(), driver.clone()));

                let called_driver = driver.clone();
                let calling = scope.spawn(move || call(&called_driver, &subject).map(drop));
                eventually("the call pauses or ends", || driver.is_paused() || calling.is_finished());

                // A call that ends without a pause has no more points.
                if !driver.is_paused() {
                    calling.join().unwrap().unwrap();
                    break;
                }
            }
        });
        assert!(cases.len() > 1, "{what} has no pause point");
        announce(&format!("pause points: {} in {what}", cases.len() - 1));
        in_parallel(cases.len(), |index| {
            let (subject, paused_driver) = &cases[index];
            let state = meanwhile(subject, retry(|| call(&self.steady, subject)));
            paused_driver.wake_and_finish();
            check(subject, state);
        });
    }
}
