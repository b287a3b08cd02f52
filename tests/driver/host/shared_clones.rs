//! Tests of clones of one volume that are requested at the same time, and so share one snapshot.

use std::thread;
use std::time::Duration;

use crate::support::pauses::points;
use crate::support::*;

const CUT: &str = "snapshot.take";

fn golden(lab: &Lab, driver: &Driver, name: &str) -> String {
    let id = driver.new_volume(lab.request(name, MIB, &[("imageFeatures", "layering")]));
    lab.mark(&id, 7);
    id
}

fn clone_all(lab: &Lab, driver: &Driver, source: &str, count: usize) -> Vec<Answer<String>> {
    let request = |index| lab.copy_request(&format!("{} {index}", image_of(source)), MIB, source);
    in_parallel(count, |index| driver.create(request(index)).map(|volume| volume.volume_id))
}

/// Retries all clones until they succeed, checks their data, and deletes them and their source.
fn finish(lab: &Lab, driver: &Driver, source: &str, count: usize) {
    let clones: Vec<String> = retry(|| clone_all(lab, driver, source, count).into_iter().collect());
    assert!(clones.iter().all(|id| lab.first_byte(id) == 7));
    eventually("the shared snapshot is gone", || lab.sh(&format!("rbd snap ls {}", lab.spec(source))).is_empty());
    clones.iter().map(String::as_str).chain([source]).for_each(|id| retry(|| driver.delete(id)));
}

#[test]
fn many_concurrent_clones_take_few_snapshots_and_few_threads() {
    let (lab, count) = (Lab::new(), rounds(48, 200));
    let driver = lab.driver();
    let source = golden(&lab, &driver, "golden");
    let clones: Vec<String> = clone_all(&lab, &driver, &source, count).into_iter().map(Result::unwrap).collect();
    assert!(driver.times_at(CUT) <= count / 4, "{} snapshots", driver.times_at(CUT));
    assert!(driver.threads_named(&["tokio"]) < 24);
    assert_eq!(lab.sh(&format!("rbd snap ls {}", lab.spec(&source))), "");
    assert!(clones.iter().step_by(16).all(|id| lab.first_byte(id) == 7));
}

#[test]
fn a_clone_has_every_write_from_before_its_request() {
    let lab = Lab::new();
    let source = golden(&lab, &lab.driver(), "golden");
    let driver = lab.driver_with(|command| _ = command.env("RBD_CSI_HOLD_AT", "create.image"));
    thread::scope(|scope| {
        let early = scope.spawn(|| driver.new_volume(lab.copy_request("early", MIB, &source)));
        driver.await_point("create.image");
        assert_eq!(driver.times_at(CUT), 1);
        lab.mark(&source, 8);
        let late = scope.spawn(|| driver.new_volume(lab.copy_request("late", MIB, &source)));
        // The second request arrives while the first clone still has its snapshot, which lacks the write.
        eventually("the driver has the second request", || driver.times_at("create.received") == 2);
        driver.release_held_thread();
        assert_eq!([early, late].map(|clone| lab.first_byte(&clone.join().unwrap())), [7, 8]);
    });
}

/// Interrupts a batch of clones at each fail point, with the environment variable `variable`. The retries come after
/// all interruptions, so that the locks expire at the same time.
fn at_every_point(variable: &str, end: impl Fn(&Driver) + Sync) {
    const CLONES: usize = 3;
    let (lab, mut cases) = (Lab::alone(&[]), Vec::new());
    let steady = lab.driver();
    for point in points() {
        let source = golden(&lab, &steady, &point.to_string());
        let mut victim = lab.driver_with(|command| _ = command.env(variable, point.to_string()));
        victim.deadline = Duration::from_secs(4);
        let answers = clone_all(&lab, &victim, &source, CLONES);
        cases.push((source, victim));
        if answers.iter().all(Result::is_ok) {
            break;
        }
    }
    assert!(cases.len() > CLONES);
    announce(&format!("{variable}: {} points in shared clones", cases.len()));
    in_parallel(cases.len(), |index| {
        let (source, victim) = &cases[index];
        retry(|| clone_all(&lab, &steady, source, CLONES).into_iter().collect::<Answer<Vec<_>>>());
        end(victim);
        finish(&lab, &steady, source, CLONES);
    });
    drop((cases, steady));
    let _sweeper = lab.driver();
    lab.assert_pool_empties();
}

#[test]
fn a_kill_at_any_point_leaves_complete_clones_and_no_shared_snapshot() {
    at_every_point("RBD_CSI_KILL_AT", |_| {});
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_pause_at_any_point_leaves_complete_clones_and_no_shared_snapshot() {
    at_every_point("RBD_CSI_STOP_AT", Driver::wake_and_finish);
}
