//! Tests of what the driver asks the monitors, and of a Ceph user who is confined to one pool.

use serde_json::Value;

use crate::support::csi::*;
use crate::support::*;

#[test]
fn no_call_on_one_volume_asks_for_a_report_on_the_whole_cluster() {
    let lab = Lab::alone(&[]);
    lab.sh("ceph tell mon.a config set debug_mon 1");
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    // The check is repeated, because the driver asks whether the pool is full when a write takes a second, which can
    // happen on a busy machine.
    eventually("a volume is staged and described without one", || {
        let count = || lab.cluster.file("mon.a.log").lines().filter(|line| is_report(line)).count();
        let before = count();
        driver.bring_up(&id, &spot, &filesystem(""));
        assert!(!driver.status(&id).volume_condition.unwrap().abnormal);
        driver.take_down(&id, &spot);
        // A listing does ask for a report. Its line proves that the log is up to date, and that the test can recognise
        // such lines.
        driver.call(ListVolumesRequest::default()).unwrap();
        eventually("the monitor logs the listing's report", || count() > before);
        count() == before + 1
    });
}

fn is_report(line: &str) -> bool {
    line.contains("handle_command") && ["osd pool ls", "osd dump", "\"df\""].iter().any(|prefix| line.contains(prefix))
}

fn connections(lab: &Lab) -> Vec<u64> {
    let sessions: Vec<Value> = serde_json::from_str(&lab.sh("ceph tell mon.a sessions")).unwrap();
    let own = sessions.iter().filter(|session| session["entity_name"] == "client.csi");
    own.map(|session| session["global_id"].as_u64().unwrap()).collect()
}

#[test]
fn a_user_confined_to_one_pool_lists_on_one_connection_and_can_repeat_a_delete_in_a_renumbered_pool() {
    let mut lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let (record, left_behind) = (lab.record(&id), driver.new_volume(lab.request("left", MIB, &[])));
    drop(driver);
    // Set the pools up as on a mirror site, where the pool number in the ID belongs to somebody else's pool.
    lab.sh(&format!(
        "ceph osd pool rename rbd theirs; ceph osd pool create rbd 1; rbd pool init rbd
         rbd create --size 1 {0}; rbd image-meta set {0} rbd-csi/volume '{record}'; rbd rm --no-progress theirs/{1}
         ceph auth caps client.csi mon 'profile rbd' osd 'profile rbd pool=rbd'",
        lab.spec(&id),
        image_of(&id)
    ));
    let driver = lab.driver();
    let list = || driver.call(ListVolumesRequest::default()).unwrap().entries.len();
    assert_eq!(list(), 1);
    let before = connections(&lab);
    assert_eq!([list(), list()], [1, 1]);
    assert_eq!(connections(&lab), before);
    // The driver has no evidence yet that the new pool has replaced the pool that the ID names.
    assert_refused(driver.delete(&left_behind), Code::PermissionDenied, "profile rbd");
    driver.delete(&id).unwrap();
    lab.assert_pool_empties();
    driver.delete(&id).unwrap();

    // If no pool has the name that is in the ID, a denied read does not prove that the volume is gone.
    lab.sh("ceph osd pool rename rbd renamed");
    assert_refused(driver.delete(&id), Code::PermissionDenied, "profile rbd");
    lab.pool = "theirs".to_owned();
    lab.sh("ceph auth caps client.csi mon 'profile rbd' osd 'profile rbd'");
    retry_also_on(&[Code::PermissionDenied], || driver.create(lab.request("w", MIB, &[])));
}
