//! Tests of calls while a Ceph cluster hangs, is unreachable or has blocklisted the driver.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn a_hung_cluster_is_reported_before_the_deadline_and_delays_no_other_cluster() {
    let lab = Lab::alone(&[]);
    lab.write_config(&json!([entry("east", &lab.cluster), entry("west", &Cluster::ipv6())]));
    lab.write_credentials("west", &Cluster::ipv6());
    let mut driver = lab.driver();
    let existing = driver.new_volume(lab.request("existing", MIB, &[]));

    lab.cluster.signal("osd.0", Signal::STOP);
    let usual_deadline = std::mem::replace(&mut driver.deadline, Duration::from_secs(4));
    assert_refused(driver.create(lab.request("v", MIB, &[])), Code::Unavailable, "locking the name");
    assert_refused(driver.create(lab.request("v", MIB, &[])), Code::Aborted, "has been locking the name");
    // Fifty calls are more than the driver has threads for in one cluster.
    in_parallel(50, |index| assert!(driver.create(lab.request(&format!("stuck{index}"), MIB, &[])).is_err()));
    assert_refused(driver.delete(&existing), Code::Unavailable, "queueing");
    driver.deadline = usual_deadline;
    let elsewhere = driver.new_volume(lab.request("elsewhere", MIB, &[("clusterID", "west")]));
    driver.delete(&elsewhere).unwrap();

    lab.cluster.signal("osd.0", Signal::CONT);
    let id = retry(|| driver.create(lab.request("v", MIB, &[]))).volume_id;
    assert_eq!(lab.record(&id)["id"], id);
    assert_eq!(lab.record(&existing)["state"], "live");
}

#[test]
fn unreachable_monitors_are_named_in_the_error() {
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.write_config(&json!([{"clusterID": "east", "monitors": ["127.0.0.1:1"]}]));
    assert_refused(driver.delete(&id), Code::Unavailable, "check the monitors 127.0.0.1:1");
}

#[test]
fn unstaging_needs_no_config_no_credentials_and_no_monitor() {
    let lab = Lab::alone(&[]);
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    driver.bring_up(&id, &spot, &filesystem(""));
    write_file(spot.file(), 1);
    drop(driver);

    lab.cluster.signal("mon", Signal::STOP);
    fs::remove_file(lab.path("config.json")).unwrap();
    fs::remove_dir_all(lab.path("credentials")).unwrap();
    let driver = lab.driver();
    driver.bring_up(&id, &spot, &filesystem(""));
    assert_eq!(driver.abnormal_condition(&id, &spot), None);

    lab.cluster.signal("osd.0", Signal::STOP);
    assert!(driver.abnormal_condition(&id, &spot).unwrap().contains("has not returned"));
    lab.cluster.signal("osd.0", Signal::CONT);
    driver.take_down(&id, &spot);
}

#[test]
fn a_blocklisted_connection_is_replaced() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let addresses = lab.sh(r#"ceph tell mon.a sessions | jq -r '.[] | select(.entity_name == "client.csi") | .socket_addr | "\(.addr)/\(.nonce)"'"#);
    for address in addresses.lines() {
        lab.sh(&format!("ceph osd blocklist add {address}"));
    }
    let mut refusal = String::new();
    eventually("the OSD refuses the old connection", || {
        driver.expand(&id, MIB).map_err(|status| refusal = status.to_string()).is_err()
    });
    assert!(refusal.contains("blocklisted"), "{refusal}");
    driver.delete(&id).unwrap();
}

#[test]
fn a_call_that_waits_for_dead_monitors_ends_by_itself() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.cluster.signal("mon", Signal::STOP);
    let answer = driver.create(lab.request("w", MIB, &[("pool", "new")]));
    lab.cluster.signal("mon", Signal::CONT);
    assert!(!answer.as_ref().unwrap_err().message().contains("deadline"), "{answer:?}");
    assert_refused(answer, Code::Unavailable, "");
    retry(|| driver.delete(&id));
}
