//! A moved volume has the data that `rbd snap rollback` has left in it.

use rustix::process::Signal;
use serde_json::json;

use crate::support::random_writes::contents;
use crate::support::*;

/// Small objects make the volume large enough for `move` to use fast-diff.
const FAST_DIFF: [(&str, &str); 2] =
    [("imageFeatures", "layering,exclusive-lock,object-map,fast-diff"), ("objectSize", "32768")];
const SIZE: i64 = 24 * MIB;

/// Creates a volume in which a rollback to the snapshot `second` changes the first byte from 3 to 1. The object with
/// that byte is clean in the snapshot's object map, so fast-diff does not report the change.
fn volume_with_history(lab: &Lab, driver: &Driver, name: &str, parameters: &[(&str, &str)]) -> String {
    let id = driver.new_volume(lab.request(name, SIZE, parameters));
    let spec = lab.spec(&id);
    lab.mark(&id, 1);
    lab.sh(&format!("rbd snap create --no-progress {spec}@first"));
    lab.mark_at(&id, 16 * MIB, 2);
    lab.sh(&format!("rbd snap create --no-progress {spec}@second"));
    lab.mark(&id, 3);
    id
}

/// Rolls the volume back to the snapshot `second`, and returns the volume's bytes.
fn roll_back(lab: &Lab, id: &str) -> Vec<u8> {
    lab.sh(&format!("rbd snap rollback --no-progress {}@second", lab.spec(id)));
    let bytes = contents(lab, id);
    assert_eq!(bytes[0], 1);
    bytes
}

#[track_caller]
fn assert_moved_contents(lab: &mut Lab, pool: &str, id: &str, expected: &[u8]) {
    let bytes = lab.in_pool(pool, |lab| contents(lab, id));
    assert!(bytes == expected, "the moved volume differs, and starts with {}", bytes[0]);
}

#[test]
fn a_resumed_move_copies_the_changes_of_a_rollback() {
    let mut lab = Lab::new();
    let (driver, new) = (lab.driver(), lab.new_pool("new"));
    for (name, parameters) in [("fast-diff", &FAST_DIFF[..]), ("layering", &[("imageFeatures", "layering")])] {
        let id = volume_with_history(&lab, &driver, name, parameters);
        let holder = lab.cluster.hold(&lab.spec(&id));
        lab.assert_fails(&["move", &id, "--pool", &new], 3, "is in use by");
        drop(holder);
        let expected = roll_back(&lab, &id);
        lab.ask(&["move", &id, "--pool", &new]);
        assert_moved_contents(&mut lab, &new, &id, &expected);
    }
}

#[test]
fn a_waiting_move_copies_the_changes_of_a_rollback_even_if_the_snapshot_is_then_removed() {
    let mut lab = Lab::new();
    let (driver, new) = (lab.driver(), lab.new_pool("new"));
    for (name, afterwards) in
        [("kept", "true"), ("removed", "rbd snap rm $0@second"), ("later", "rbd snap create $0@s")]
    {
        let id = volume_with_history(&lab, &driver, name, &FAST_DIFF);
        let holder = lab.cluster.hold(&lab.spec(&id));
        let mut mover = lab.start(&["move", &id, "--pool", &new, "--wait"], &[]);
        mover.await_point("move.waits");
        let expected = roll_back(&lab, &id);
        lab.sh(&afterwards.replace("$0", &lab.spec(&id)));
        drop(holder);
        let (code, _, messages) = mover.finish();
        assert_eq!(code, Some(0), "{messages}");
        assert_moved_contents(&mut lab, &new, &id, &expected);
    }
}

#[test]
fn a_rollback_after_the_last_pass_stops_the_cutover() {
    let mut lab = Lab::new();
    let (driver, new) = (lab.driver(), lab.new_pool("new"));
    for (name, parameters) in [("fast-diff", &FAST_DIFF[..]), ("layering", &[("imageFeatures", "layering")])] {
        let id = volume_with_history(&lab, &driver, name, parameters);
        let mut mover = lab.start(&["move", &id, "--pool", &new], &[("RBD_CSI_STOP_BEFORE", "move.last_pass_done")]);
        assert!(mover.is_interrupted());
        let expected = roll_back(&lab, &id);
        let (code, report, messages) = mover.finish();
        assert_eq!((code, &report["moves"][0]["outcome"]), (Some(3), &json!("copied")), "{messages}");
        lab.ask_until_done(&["move", &id, "--pool", &new]);
        assert_moved_contents(&mut lab, &new, &id, &expected);
    }
}

#[test]
fn the_check_for_a_rollback_during_cutover_does_not_query_each_object() {
    const OBJECTS: u64 = (SIZE / 32768) as u64;
    let lab = Lab::alone(&[]);
    let (driver, new) = (lab.driver(), lab.new_pool("new"));
    let id = driver.new_volume(lab.request("v", SIZE, &FAST_DIFF));
    lab.fill_start(&id, SIZE);
    driver.snapshot("first", &id).unwrap();
    lab.mark(&id, 1);
    driver.snapshot("second", &id).unwrap();
    lab.mark(&id, 3);
    drop(driver);

    let command = ["move", &id, "--pool", &new, "--wait"];
    let mut mover = lab.start(&command, &[("RBD_CSI_STOP_BEFORE", "move.waits"), ("RBD_CSI_HOLD_AT", "move.landed")]);
    assert!(mover.is_interrupted());
    // The count ends with the cutover, because the removal of the old image is not part of the pause.
    let (operations, _) = lab.cluster.cost_of(|| {
        mover.signal(Signal::CONT);
        mover.await_point("move.landed");
    });
    mover.release();
    assert_eq!(mover.finish().0, Some(0));
    assert!(operations < OBJECTS, "{operations} operations");
}
