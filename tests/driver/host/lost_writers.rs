//! Tests of writers whose watch Ceph has dropped, and of fences that must not expire. A stopped rbd-fuse daemon
//! simulates a node that is cut off.

use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::node::lost_writers::{self, LOCKING, WrittenVolume, attachments, node_without_the_flag, while_cut_off};
use crate::support::addons::{Cidr, FenceClusterNetworkRequest, UnfenceClusterNetworkRequest};
use crate::support::*;

fn connection_switch(lab: &Lab) -> impl Fn(bool) {
    |is_up| lab.signal_daemons("a ", if is_up { "CONT" } else { "STOP" })
}

fn node_a(lab: &Lab) -> Driver {
    node_without_the_flag(lab, "a")
}

#[test]
fn a_call_that_needs_the_lock_fences_its_owner_for_years() {
    let lab = Lab::new();
    lost_writers::a_call_that_needs_the_lock_fences_its_owner_for_years(&lab, &node_a(&lab), connection_switch(&lab));
}

#[test]
fn the_short_blocklist_entry_from_the_mirror_schedule_of_the_mgr_is_replaced() {
    let lab = Lab::alone(&["mgr"]);
    let a = node_a(&lab);
    let volume = WrittenVolume::on(&lab, &a, "v", LOCKING);
    let (pool, image) = (&lab.pool, image_of(&volume.id));
    lab.sh(&format!(
        "ceph config set mon mon_osd_blocklist_default_expire 25
         rbd mirror pool enable {pool} image; rbd mirror pool peer add {pool} client.peer@west
         rbd mirror image enable {pool}/{image} snapshot"
    ));
    volume.write(2).unwrap();
    let break_the_lock = || {
        let schedule =
            format!("rbd mirror snapshot schedule add --pool {pool} --image {image} 1m && echo added || true");
        eventually("the mgr takes the schedule", || lab.sh(&schedule) == "added");
        eventually("the mgr has broken the lock", || volume.fenced_for(&lab).is_some());
    };
    lost_writers::a_short_blocklist_entry_is_replaced_when_it_expires(
        &lab,
        &a,
        &volume,
        break_the_lock,
        connection_switch(&lab),
    );
}

#[test]
fn a_short_blocklist_entry_is_replaced_when_it_expires() {
    let lab = Lab::alone(&["default-timing"]);
    let a = node_a(&lab);
    let old = WrittenVolume::on(&lab, &a, "v", "layering");
    lost_writers::a_short_blocklist_entry_is_replaced_when_it_expires(
        &lab,
        &a,
        &old,
        || old.blocklist_by_hand(&lab),
        connection_switch(&lab),
    );

    // The last three OSD maps have the short entry, no entry, and the lasting entry.
    let times = lab.sh("last=$(ceph osd stat -f json | jq '.epoch // .osdmap.epoch')
         for epoch in $((last - 1)) $last; do ceph osd dump $epoch -f json | jq -r .modified; done");
    let times: Vec<jiff::Timestamp> = times.lines().map(|time| time.parse().unwrap()).collect();
    announce(&format!("a short fence was replaced {:#} after Ceph had dropped it", times[1].duration_since(times[0])));
}

#[test]
fn a_writer_that_reconnects_late_after_a_pause_of_the_cluster_keeps_its_volume() {
    let lab = Lab::alone(&[]);
    let pause_the_cluster = |_: &[WrittenVolume]| {
        lab.sh("ceph osd pause");
        eventually("the OSD has dropped all watches", || lab.sh("ceph daemon osd.0 dump_watchers | jq length") == "0");
        connection_switch(&lab)(false);
        lab.sh("ceph osd unpause");
    };
    lost_writers::a_writer_that_reconnects_late_keeps_its_volume(&lab, &node_a(&lab), pause_the_cluster, || {
        connection_switch(&lab)(true)
    });
}

#[test]
fn a_lost_writer_is_not_fenced_if_the_monitors_stop_answering_during_the_wait() {
    let lab = Lab::alone(&[]);
    let (a, b) = (node_a(&lab), node_without_the_flag(&lab, "b"));
    let volume = WrittenVolume::on(&lab, &a, "v", "layering");
    while_cut_off(connection_switch(&lab), || {
        volume.await_lost_watch(&lab);
        thread::scope(|scope| {
            let delete = scope.spawn(|| b.delete(&volume.id));
            eventually("the delete waits", || b.times_at("fence.await_absence") > 0 || delete.is_finished());
            lab.cluster.signal("mon", Signal::STOP);
            let answer = delete.join().unwrap();
            lab.cluster.signal("mon", Signal::CONT);
            assert_refused(answer, Code::Unavailable, "monitors");
        });
    });
    assert_eq!(volume.fenced_for(&lab), None);
    volume.write(2).unwrap();
    a.take_down(&volume.id, &volume.spot);
}

#[test]
fn a_change_that_is_under_way_does_not_break_the_lock_of_a_writer_that_loses_its_watch() {
    let lab = Lab::alone(&[]);
    let a = node_a(&lab);
    let volume = WrittenVolume::on(&lab, &a, "v", LOCKING);
    let snapshot = a.snapshot("s", &volume.id).unwrap();
    volume.write(2).unwrap();
    let controller = lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", "snapshot.remove_opened"));
    thread::scope(|scope| {
        let removal = scope.spawn(|| controller.delete_snapshot(&snapshot));
        eventually("the controller has opened the image", || controller.is_paused());
        // The driver of node `a` is killed, because it would take over the paused controller's lock on the volume's
        // name.
        a.stop(Signal::KILL);
        while_cut_off(connection_switch(&lab), || {
            controller.signal(Signal::CONT);
            assert!(removal.join().unwrap().is_err());
        });
    });
    assert_eq!(volume.fenced_for(&lab), None);
    volume.write(3).unwrap();
    retry(|| controller.delete_snapshot(&snapshot));
    controller.take_down(&volume.id, &volume.spot);
}

#[test]
fn a_growth_and_a_flatten_are_retried_if_the_lock_owner_loses_its_watch_meanwhile() {
    let lab = Lab::alone(&[]);
    let a = node_a(&lab);
    let grown = WrittenVolume::on(&lab, &a, "grown", LOCKING);
    let template = a.new_volume(lab.request("template", 16 * MIB, &[]));
    let clone = WrittenVolume::stage(&lab, &a, a.new_volume(lab.copy_request("clone", 16 * MIB, &template)));
    // The driver of node `a` is killed, because its background job might otherwise do the flatten.
    a.stop(Signal::KILL);
    let mut grower = lab.driver_with(|command| _ = command.env("RBD_CSI_HOLD_AT", "expand.opened"));
    grower.deadline = Duration::from_secs(120);
    let flattener = lab.driver_with(|command| {
        command.args(["--rbdsoftmaxclonedepth=1", "--rbdhardmaxclonedepth=1"]).env("RBD_CSI_HOLD_AT", "flatten.opened");
    });
    assert_refused(flattener.create(lab.copy_request("deep", 0, &clone.id)), Code::Aborted, "being flattened");
    flattener.await_point("flatten.opened");

    thread::scope(|scope| {
        let growth = scope.spawn(|| grower.expand(&grown.id, 32 * MIB));
        grower.await_point("expand.opened");
        while_cut_off(connection_switch(&lab), || {
            grown.await_lost_watch(&lab);
            clone.await_lost_watch(&lab);
            grower.release_held_thread();
            flattener.release_held_thread();
            let answer = growth.join().unwrap();
            eventually("the clone is flattened", || lab.depth(&clone.id) == 0);
            assert_refused(answer, Code::Aborted, "exclusive lock");
        });
    });
    assert_eq!(retry(|| grower.expand(&grown.id, 32 * MIB)), 32 * MIB);
    for volume in [grown, clone] {
        flattener.take_down(&volume.id, &volume.spot);
    }
}

#[test]
fn flattening_and_purging_a_clone_fence_the_lost_owners_of_their_locks() {
    let lab = Lab::new();
    let a = node_a(&lab);
    let parent = WrittenVolume::on(&lab, &a, "parent", LOCKING);
    let clone = a.new_volume(lab.copy_request("clone", 16 * MIB, &parent.id));
    let template = a.new_volume(lab.request("template", 16 * MIB, &[]));
    let flattened = WrittenVolume::stage(&lab, &a, a.new_volume(lab.copy_request("flattened", 16 * MIB, &template)));
    parent.write(2).unwrap();
    while_cut_off(connection_switch(&lab), || {
        flattened.await_lost_watch(&lab);
        parent.await_lost_watch(&lab);
        a.delete(&clone).unwrap();
        lab.ask(&["flatten", &flattened.id]);
        eventually("the clone is purged", || lab.sh(&format!("rbd snap ls --all {}", lab.spec(&parent.id))).is_empty());
    });
    assert_eq!(lab.depth(&flattened.id), 0);
    for volume in [parent, flattened] {
        assert!(volume.is_fenced_for_years(&lab));
        a.take_down(&volume.id, &volume.spot);
    }
}

#[test]
fn the_record_of_a_dead_daemon_from_an_earlier_version_does_not_hold_up_a_snapshot() {
    let lab = Lab::new();
    let a = node_a(&lab);
    let volume = WrittenVolume::on(&lab, &a, "v", "layering");
    let mut recorded = attachments(&lab, &volume.id);
    recorded["clients"]["99"] = json!({"node": "a", "address": "198.51.100.1:0/7", "alone": true, "fenceable": true});
    lab.sh(&format!("rbd image-meta set {} .rbd-csi/nodes '{recorded}'", lab.spec(&volume.id)));
    a.snapshot("s", &volume.id).unwrap();
    a.take_down(&volume.id, &volume.spot);
}

#[test]
fn no_snapshot_is_taken_while_a_writer_does_not_answer() {
    let lab = Lab::new();
    lost_writers::no_snapshot_is_taken_while_a_writer_does_not_answer(&lab, &node_a(&lab), connection_switch(&lab));
}

#[test]
fn a_snapshot_is_given_up_if_a_writer_does_not_confirm_it() {
    let lab = Lab::new();
    let a = node_a(&lab);
    let volume = WrittenVolume::on(&lab, &a, "v", "layering");
    let controller = lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", "snapshot.taken"));
    thread::scope(|scope| {
        let snapshot = scope.spawn(|| controller.snapshot("s", &volume.id));
        eventually("the RBD snapshot is taken", || controller.is_paused() || snapshot.is_finished());
        while_cut_off(connection_switch(&lab), || {
            controller.signal(Signal::CONT);
            assert_refused(snapshot.join().unwrap(), Code::Aborted, "does not answer");
        });
    });
    assert_eq!(lab.sh(&format!("rbd snap ls --all {}", lab.spec(&volume.id))), "");
    a.take_down(&volume.id, &volume.spot);
}

#[test]
fn neither_a_lost_reader_nor_a_released_writer_holds_up_a_snapshot() {
    let lab = Lab::new();
    let a = node_a(&lab);
    let volume = WrittenVolume::on(&lab, &a, "written", "layering");
    let (read, spot) = (a.new_volume(lab.request("read", MIB, &[("imageFeatures", "layering")])), lab.spot("a read"));
    a.stage(&read, &spot, &block(Mode::MultiNodeReaderOnly)).unwrap();
    while_cut_off(connection_switch(&lab), || {
        a.snapshot("of the reader", &read).unwrap();
        lab.ask(&["release", &volume.id, "--node=a", "--force"]);
        a.snapshot("of the writer", &volume.id).unwrap();
    });
    a.take_down(&read, &spot);
    a.take_down(&volume.id, &volume.spot);
}

#[test]
fn a_node_that_unstages_while_the_monitors_are_silent_removes_its_record_later() {
    let lab = Lab::alone(&[]);
    let a = node_a(&lab);
    let volume = WrittenVolume::on(&lab, &a, "v", "layering");
    lab.cluster.signal("mon", Signal::STOP);
    a.take_down(&volume.id, &volume.spot);
    a.await_point("unstage.record_not_removed");
    lab.cluster.signal("mon", Signal::CONT);
    eventually("the record is gone", || attachments(&lab, &volume.id)["clients"].is_null());
    assert_eq!(volume.fenced_for(&lab), None);
}

#[test]
fn a_network_fence_outlasts_a_short_entry_for_the_same_range() {
    let lab = Lab::alone(&[]);
    lab.sh("ceph auth caps client.csi mon 'profile rbd, allow command \"osd blocklist\"' osd 'profile rbd'");
    let (driver, parameters) = (lab.driver(), strings(&[("clusterID", "east")]));
    let cidrs =
        ["198.51.100.0/24", "203.0.113.7/32", "2001:db8:7::/48"].map(|cidr| Cidr { cidr: cidr.to_owned() }).to_vec();
    for Cidr { cidr } in &cidrs {
        lab.sh(&format!("ceph osd blocklist range add {cidr} 3600"));
    }
    let fence =
        FenceClusterNetworkRequest { parameters: parameters.clone(), cidrs: cidrs.clone(), ..Default::default() };
    driver.call(fence.clone()).and(driver.call(fence)).unwrap();

    let in_four_years = lab.sh("date --date '+4 years' +%F");
    let listing = lab.sh("ceph osd blocklist ls");
    let lasting = listing.lines().filter(|line| line.split(' ').nth(1) > Some(&in_four_years));
    assert_eq!(lasting.count(), cidrs.len(), "{listing}");
    driver.call(UnfenceClusterNetworkRequest { parameters, cidrs, ..Default::default() }).unwrap();
    assert_eq!(lab.sh("ceph osd blocklist ls"), "");
}
