//! The copy of an unfinished move does not outlive its volume.

use crate::support::*;

#[test]
fn the_copy_of_an_unfinished_move_is_removed_when_a_volume_with_a_snapshot_is_deleted() {
    let mut lab = Lab::alone(&[]);
    let (driver, new_pool) = (lab.driver(), lab.new_pool("new"));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.mark(&id, 7);
    let snapshot = driver.snapshot("s", &id).unwrap();
    let holder = lab.cluster.hold(&lab.spec(&id));
    lab.assert_fails(&["move", &id, "--pool", &new_pool], 3, "is in use by");
    drop(holder);

    retry(|| driver.delete(&id));
    lab.in_pool(&new_pool, Lab::assert_pool_empties);
    eventually("the tombstone no longer names a move", || {
        !lab.sh("rbd image-meta list $(rbd ls)").contains(".rbd-csi/move")
    });
    let restored = driver.new_volume(lab.copy_request("restored", 0, &snapshot));
    assert_eq!(lab.first_byte(&restored), 7);
    retry(|| driver.delete(&restored).and(driver.delete_snapshot(&snapshot)));
    lab.assert_pool_empties();
}

#[test]
fn the_complete_copy_of_a_move_killed_before_cutover_is_removed_after_the_volume_is_purged() {
    let mut lab = Lab::alone(&[]);
    let new_pool = lab.new_pool("new");
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.mark(&id, 7);
    let mut mover = lab.start(&["move", &id, "--pool", &new_pool], &[("RBD_CSI_STOP_BEFORE", "move.decide")]);
    assert!(mover.is_interrupted());
    drop(mover);

    retry_also_on(&[Code::FailedPrecondition], || driver.delete(&id));
    lab.assert_pool_empties();
    lab.in_pool(&new_pool, Lab::assert_pool_empties);
}

#[test]
fn the_complete_copy_of_a_tombstone_is_removed_after_its_last_snapshot_is_deleted_and_it_is_purged() {
    let mut lab = Lab::alone(&[]);
    let new_pool = lab.new_pool("new");
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.mark(&id, 7);
    let snapshot = driver.snapshot("s", &id).unwrap();
    driver.delete(&id).unwrap();
    eventually("the tombstone is trimmed", || lab.sh("rbd image-meta list $(rbd ls)").contains("trimmed"));
    let arguments = ["move", "--from-pool", &lab.pool, "--pool", &new_pool];
    let mut mover = lab.start(&arguments, &[("RBD_CSI_STOP_BEFORE", "move.decide")]);
    assert!(mover.is_interrupted());
    drop(mover);

    // The controller cannot reach the copy until it has purged the tombstone.
    let allow = |caps: &str| lab.sh(&format!("ceph auth caps client.csi mon 'profile rbd' osd '{caps}'"));
    drop(driver);
    allow("profile rbd pool=rbd");
    let driver = lab.driver();
    retry(|| driver.delete_snapshot(&snapshot));
    lab.assert_pool_empties();
    drop(driver);
    assert_eq!(lab.sh(&format!("rbd ls {new_pool}")).lines().count(), 1);

    allow("profile rbd");
    let _next = lab.driver();
    lab.in_pool(&new_pool, Lab::assert_pool_empties);
}

#[test]
fn an_import_cannot_be_undone_until_its_unfinished_move_is_cancelled() {
    let mut lab = Lab::alone(&[]);
    let new_pool = lab.new_pool("new");
    lab.sh("rbd create --size 1 disk");
    let id = lab.ask(&["import", "rbd/disk"])["id"].as_str().unwrap().to_owned();
    let holder = lab.cluster.hold("rbd/disk");
    lab.assert_fails(&["move", &id, "--pool", &new_pool], 3, "is in use by");
    drop(holder);

    lab.assert_fails(&["import", "rbd/disk", "--undo"], 1, "is being moved");
    lab.ask_until_done(&["move", &id, "--cancel"]);
    lab.ask(&["import", "rbd/disk", "--undo"]);
    assert_eq!(lab.sh("rbd snap ls disk"), "");
    lab.in_pool(&new_pool, Lab::assert_pool_empties);
}
