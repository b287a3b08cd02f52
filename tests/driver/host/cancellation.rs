//! A signal cancels a command at a point from which a second run resumes.

use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::Signal;

use crate::support::random_writes::{contents, write_randomly};
use crate::support::*;

const SIZE: i64 = 24 * MIB;

fn volume_with_data(lab: &Lab, driver: &Driver, name: &str) -> (String, Vec<u8>) {
    let id = driver.new_volume(lab.request(name, SIZE, &[]));
    let mut model = vec![0; SIZE as usize];
    write_randomly(lab, &id, &mut model, &mut TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]));
    (id, model)
}

/// Starts the command, holds it at `point`, and returns once the command has received SIGTERM.
fn cancelled_at(lab: &Lab, arguments: &[&str], point: &str) -> Running {
    let mut command = lab.start(arguments, &[("RBD_CSI_HOLD_AT", point)]);
    command.await_point(point);
    command.signal(Signal::TERM);
    command.await_point("command.cancelled");
    command
}

#[track_caller]
fn assert_ends_as_cancelled(command: &mut Running) -> String {
    command.release();
    let (code, _, messages) = command.finish();
    assert_eq!(code, Some(1), "{messages}");
    assert!(messages.contains("the operation was cancelled"), "{messages}");
    messages
}

/// Runs the move again, and returns how many bytes that run has written.
#[track_caller]
fn finish_move(lab: &mut Lab, id: &str, pool: &str, model: &[u8]) -> u64 {
    let report = lab.ask_until_done(&["move", id, "--pool", pool]);
    assert_eq!(report["moves"][0]["outcome"], "moved");
    assert!(lab.in_pool(pool, |lab| contents(lab, id)) == model);
    report["moves"][0]["bytes"].as_u64().unwrap()
}

#[test]
fn a_move_that_is_cancelled_before_its_decision_is_resumed_by_a_second_run() {
    let mut lab = Lab::new();
    let driver = lab.driver();
    let new = lab.new_pool("new");
    for point in ["move.copy", "copy.chunk_written", "move.last_pass_done"] {
        let (id, model) = volume_with_data(&lab, &driver, point);
        let mut mover = cancelled_at(&lab, &["move", &id, "--pool", &new], point);
        assert_ends_as_cancelled(&mut mover);
        assert!(!mover.has_passed("move.decide"), "{point}");
        assert_eq!(mover.has_passed("copy.chunk_written"), point != "move.copy", "{point}");
        assert_eq!(driver.spec_of(&id), lab.spec(&id));
        assert!(contents(&lab, &id) == model);

        let written = finish_move(&mut lab, &id, &new, &model);
        if point == "move.last_pass_done" {
            assert_eq!(written, 0, "the second run must reuse the complete target");
        }
    }
    lab.assert_pool_empties();
}

#[test]
fn a_move_that_waits_for_an_idle_volume_is_cancelled_by_sigint() {
    let mut lab = Lab::new();
    let driver = lab.driver();
    let new = lab.new_pool("new");
    let (id, model) = volume_with_data(&lab, &driver, "busy");
    let holder = lab.cluster.hold(&lab.spec(&id));
    let mut mover = lab.start(&["move", &id, "--pool", &new, "--wait"], &[]);
    mover.await_point("move.waits");
    mover.signal(Signal::INT);
    assert_ends_as_cancelled(&mut mover);

    // A cancelled `--from-pool` still prints its table, and does not report success.
    let mut mover = lab.start(&["move", "--from-pool", &lab.pool, "--pool", &new, "--wait"], &[]);
    mover.await_point("move.waits");
    mover.signal(Signal::INT);
    let (code, report, messages) = mover.finish();
    assert_eq!(code, Some(3), "{messages}");
    assert!(report["moves"][0]["notes"][0].as_str().unwrap().contains("was cancelled"), "{report}");

    drop(holder);
    assert_eq!(finish_move(&mut lab, &id, &new, &model), 0);
}

#[test]
fn a_move_that_has_been_decided_ignores_cancellation() {
    let mut lab = Lab::new();
    let driver = lab.driver();
    let new = lab.new_pool("new");
    let (id, model) = volume_with_data(&lab, &driver, "decided");
    let mut mover = cancelled_at(&lab, &["move", &id, "--pool", &new], "move.decided");
    mover.release();
    let (code, report, messages) = mover.finish();
    assert_eq!(code, Some(0), "{messages}");
    assert_eq!(report["moves"][0]["outcome"], "moved");
    assert_eq!(report["moves"][0]["notes"], serde_json::json!([]));
    assert!(lab.in_pool(&new, |lab| contents(lab, &id)) == model);
    lab.assert_pool_empties();
}

#[test]
fn a_second_signal_ends_a_move_at_once() {
    let mut lab = Lab::new();
    let driver = lab.driver();
    let new = lab.new_pool("new");
    let (id, model) = volume_with_data(&lab, &driver, "stuck");
    // The move is never released, so only the second signal can end it.
    let mut mover = cancelled_at(&lab, &["move", &id, "--pool", &new], "move.copy");
    mover.signal(Signal::INT);
    assert_eq!(mover.finish().0, Some(1));
    finish_move(&mut lab, &id, &new, &model);
}

#[test]
fn a_cancelled_revert_keeps_the_volume_closed_until_a_second_run_finishes_it() {
    let lab = Lab::new();
    let driver = lab.driver();
    let (id, original) = volume_with_data(&lab, &driver, "reverted");
    let snapshot = driver.snapshot("before", &id).unwrap();
    let mut changed = original.clone();
    write_randomly(&lab, &id, &mut changed, &mut TestRng::from_seed(RngAlgorithm::ChaCha, &[8; 32]));

    let arguments = ["revert", &id, "--to", &snapshot];
    let messages = assert_ends_as_cancelled(&mut cancelled_at(&lab, &arguments, "revert.write"));
    assert!(messages.contains("cannot be used until its revert is finished"), "{messages}");
    assert!(contents(&lab, &id) == changed);
    assert!(driver.snapshot("meanwhile", &id).is_err_and(|status| status.message().contains("revert")));

    let report = lab.ask_until_done(&arguments);
    assert!(contents(&lab, &id) == original);
    lab.ask_until_done(&["revert", &id, "--to", report["undo"].as_str().unwrap()]);
    assert!(contents(&lab, &id) == changed);
}

#[test]
fn a_cancelled_flatten_leaves_a_whole_clone_that_a_second_run_flattens() {
    let lab = Lab::new();
    let driver = lab.driver();
    let (parent, model) = volume_with_data(&lab, &driver, "parent");
    let clone = driver.new_volume(lab.copy_request("clone", 0, &parent));
    // A controller would finish the flatten in the background.
    drop(driver);

    assert_ends_as_cancelled(&mut cancelled_at(&lab, &["flatten", &clone], "flatten.opened"));
    assert_eq!(lab.depth(&clone), 1);
    assert!(contents(&lab, &clone) == model);

    lab.ask_until_done(&["flatten", &clone]);
    assert_eq!(lab.depth(&clone), 0);
    assert!(contents(&lab, &clone) == model);
}

#[test]
fn a_cancelled_hand_back_finishes_its_current_volume_and_a_second_run_does_the_rest() {
    let lab = Lab::new();
    let driver = lab.driver();
    let specs = ["first", "second"].map(|name| lab.spec(&driver.new_volume(lab.request(name, MIB, &[]))));
    let count_not_handed_back = || {
        let images = lab.sh(&format!("rbd ls {}", lab.pool));
        specs.iter().filter(|spec| images.lines().any(|image| spec.ends_with(image))).count()
    };
    let arguments = ["hand-back", "--secret=ceph/user", "--pool", &lab.pool];

    assert_ends_as_cancelled(&mut cancelled_at(&lab, &arguments, "hand_back.image"));
    assert_eq!(count_not_handed_back(), 1);

    let list = lab.ask(&arguments);
    assert_eq!(count_not_handed_back(), 0);
    let volumes = list["items"].as_array().unwrap().iter().filter(|item| item["kind"] == "PersistentVolume");
    assert_eq!(volumes.count(), 2, "{list}");
}

#[test]
fn a_cancelled_import_writes_no_record() {
    let lab = Lab::new();
    let spec = format!("{}/disk", lab.pool);
    lab.sh(&format!("rbd create --size 1 {spec}"));
    let has_record = || lab.sh(&format!("rbd image-meta list {spec}")).contains("rbd-csi/volume");

    assert_ends_as_cancelled(&mut cancelled_at(&lab, &["import", &spec], "import.locked"));
    assert!(!has_record());
    lab.ask(&["import", &spec]);
    assert!(has_record());

    assert_ends_as_cancelled(&mut cancelled_at(&lab, &["import", &spec, "--undo"], "import.locked"));
    assert!(has_record());
}

#[test]
fn a_cancelled_undelete_leaves_the_volume_in_the_trash() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[("retention", "1h")]));
    lab.mark(&id, 7);
    driver.delete(&id).unwrap();

    assert_ends_as_cancelled(&mut cancelled_at(&lab, &["undelete", &id], "undelete.locked"));
    assert_eq!(lab.sh(&format!("rbd ls {}", lab.pool)), "");
    lab.ask(&["undelete", &id]);
    assert_eq!(lab.first_byte(&id), 7);
}
