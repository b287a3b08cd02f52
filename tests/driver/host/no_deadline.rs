//! A caller that sets no deadline does not retry, so the driver waits for temporary obstacles to pass.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn a_staging_without_a_deadline_waits_for_a_dead_node_and_is_refused_by_a_live_node() {
    let lab = Lab::new();
    let [old, new] = ["old", "new"].map(|name| lab.driver_with(|command| _ = command.args(["--nodeid", name])));
    let (id, there, here) = (old.new_volume(lab.request("v", 16 * MIB, &[])), lab.spot("old"), lab.spot("new"));
    old.bring_up(&id, &there, &filesystem(""));
    write_file(there.file(), 1);
    let stage = || new.call_without_deadline(stage_request(&id, &here, &filesystem("")));
    assert_refused(stage(), Code::FailedPrecondition, "node old");

    lab.signal_daemons("old ", "STOP");
    let staged = stage();
    lab.signal_daemons("old ", "CONT");
    staged.unwrap();
    assert_file(here.staging.join(&id).join("file"), 1);
    old.take_down(&id, &there);
    new.take_down(&id, &here);
}

#[test]
fn a_call_without_a_deadline_waits_for_other_work_on_its_volume() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    // Lock the staging directory, as another driver process would.
    let lock = fs::File::open(&spot.staging).unwrap();
    lock.lock().unwrap();
    assert_refused(driver.stage(&id, &spot, &filesystem("")), Code::Aborted, "another process");
    std::thread::scope(|scope| {
        let staging = scope.spawn(|| driver.call_without_deadline(stage_request(&id, &spot, &filesystem(""))));
        eventually("it has been turned away once", || driver.times_at("call.retry") > 0 || staging.is_finished());
        lock.unlock().unwrap();
        staging.join().unwrap().unwrap();
    });
    driver.take_down(&id, &spot);
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_call_without_a_deadline_lets_a_slow_mkfs_finish() {
    let lab = Lab::new();
    let slow = lab.path("mkfs.ext4");
    fs::write(&slow, format!("#!/bin/sh\nsleep 125\nexec {} \"$@\"\n", shell("command -v mkfs.ext4"))).unwrap();
    fs::set_permissions(&slow, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", text(&lab.path("")), std::env::var("PATH").unwrap());
    let (driver, spot) = (lab.driver_with(|command| _ = command.env("PATH", path)), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    driver.call_without_deadline(stage_request(&id, &spot, &filesystem(""))).unwrap();
    assert_eq!(driver.times_at("call.retry"), 0);
    driver.take_down(&id, &spot);
}
