//! Tests of fencing krbd. The node has its own network link, which the tests take down.

use std::process::Command;

use crate::node::lost_writers::{self, LOCKING, WrittenVolume, attachments, node_without_the_flag};
use crate::node::one_writer::{a_lost_node_is_fenced_without_the_fencing_flag, a_node_that_is_cut_off_is_fenced};
use crate::support::*;

const PLAIN: &str = "layering";

fn network(name: &str, host: u8) {
    shell(&format!(
        "ip netns add {name}; ip link add {name} link eth0 netns {name} type macvlan
         ip -n {name} address add 192.0.2.{host}/24 dev {name}; ip -n {name} link set {name} up"
    ));
}

/// Starts the driver of node `a`, whose kernel clients run in the network namespace `network`.
fn node_in(lab: &Lab, network: &str) -> Driver {
    let mut config = entry("east", &lab.cluster);
    config["rbd"] = serde_json::json!({"netNamespaceFilePath": format!("/run/netns/{network}")});
    std::fs::write(lab.path("a.json"), format!("[{config}]")).unwrap();
    lab.driver_with(|command| _ = command.arg("--nodeid=a").arg("--config").arg(lab.path("a.json")))
}

fn partition(name: &str, host: u8, scenario: impl Fn(&Lab, &Driver, &dyn Fn(bool))) {
    network(name, host);
    let lab = Lab::on(Cluster::main(), "rbd");
    let a = node_in(&lab, name);
    scenario(&lab, &a, &|is_up| {
        shell(&format!("ip -n {name} link set {name} {}", if is_up { "up" } else { "down" }));
    });
}

#[test]
fn krbd_is_fenced_behind_a_network_partition() {
    partition("plain", 31, |lab, a, connect| a_node_that_is_cut_off_is_fenced(lab, a, PLAIN, connect));
}

#[test]
fn krbd_is_fenced_while_it_holds_the_exclusive_lock() {
    partition("locked", 32, |lab, a, connect| a_node_that_is_cut_off_is_fenced(lab, a, LOCKING, connect));
}

#[test]
fn krbd_is_fenced_behind_a_network_partition_without_the_fencing_flag() {
    partition("unflagged", 34, |lab, a, connect| {
        a_lost_node_is_fenced_without_the_fencing_flag(lab, a, PLAIN, connect)
    });
}

#[test]
fn krbd_is_fenced_while_it_holds_the_exclusive_lock_without_the_fencing_flag() {
    partition("holding", 35, |lab, a, connect| {
        a_lost_node_is_fenced_without_the_fencing_flag(lab, a, LOCKING, connect)
    });
}

#[test]
fn a_call_that_needs_the_lock_fences_krbd_for_years() {
    partition("broken", 37, |lab, a, connect| {
        lost_writers::a_call_that_needs_the_lock_fences_its_owner_for_years(lab, a, connect)
    });
}

#[test]
fn a_short_blocklist_entry_of_krbd_is_replaced_when_it_expires() {
    partition("short", 38, |lab, a, connect| {
        let old = WrittenVolume::on(lab, a, "v", LOCKING);
        lost_writers::a_short_blocklist_entry_is_replaced_when_it_expires(
            lab,
            a,
            &old,
            || old.blocklist_by_hand(lab),
            connect,
        )
    });
}

#[test]
fn krbd_keeps_its_volume_if_it_reconnects_late() {
    partition("late", 39, |lab, a, connect| {
        let lose_watches = |volumes: &[WrittenVolume]| {
            connect(false);
            volumes.iter().for_each(|volume| volume.await_lost_watch(lab));
        };
        lost_writers::a_writer_that_reconnects_late_keeps_its_volume(lab, a, lose_watches, || connect(true))
    });
}

#[test]
fn no_snapshot_is_taken_while_krbd_does_not_answer() {
    partition("silent", 40, |lab, a, connect| {
        lost_writers::no_snapshot_is_taken_while_a_writer_does_not_answer(lab, a, connect)
    });
}

#[test]
fn a_shared_kernel_client_that_answers_only_for_another_volume_keeps_its_volume_until_a_release() {
    partition("shared", 41, |lab, a, _| {
        let (raw, [spot, beside, at_b]) = (block(Mode::SingleNodeWriter), ["a", "beside", "b"].map(|it| lab.spot(it)));
        let parameters = [("imageFeatures", PLAIN), ("mapOptions", "share")];
        let [id, neighbour] = ["v", "neighbour"].map(|name| a.new_volume(lab.request(name, MIB, &parameters)));
        a.stage(&id, &spot, &raw).and(a.stage(&neighbour, &beside, &raw)).unwrap();
        // The test restores the attachment record after the unstage. The result looks the same as a client that still
        // maps the image but cannot reach its header.
        let recorded = attachments(lab, &id);
        a.take_down(&id, &spot);
        eventually("the node has removed its record", || attachments(lab, &id)["clients"].is_null());
        lab.sh(&format!("rbd image-meta set {} .rbd-csi/nodes '{recorded}'", lab.spec(&id)));

        let b = node_without_the_flag(lab, "b");
        assert_refused(b.stage(&id, &at_b, &raw), Code::FailedPrecondition, "has not reported that it has unmapped");
        lab.ask(&["release", &id, "--node=a"]);
        b.stage(&id, &at_b, &raw).unwrap();
        write_device(beside.staging.join(&neighbour), 0, &pattern(1)).unwrap();
        b.take_down(&id, &at_b);
        a.take_down(&neighbour, &beside);
    });
}

#[test]
fn each_volume_has_a_kernel_client_with_one_connection_to_each_daemon() {
    network("counted", 36);
    let (lab, raw) = (Lab::on(Cluster::main(), "rbd"), block(Mode::SingleNodeWriter));
    let (driver, spots) = (node_in(&lab, "counted"), ["a", "b", "c"].map(|name| lab.spot(name)));
    let ids = spots.each_ref().map(|spot| {
        let id = driver.new_volume(lab.request(&text(&spot.staging), MIB, &[]));
        driver.stage(&id, spot, &raw).unwrap();
        write_device(spot.staging.join(&id), 0, &pattern(1)).unwrap();
        id
    });
    // The lab has one monitor and one OSD, so three clients have six connections.
    assert_eq!(shell("ip netns exec counted cat /proc/net/tcp | awk '$4 == \"01\"' | wc -l"), "6");
    ids.iter().zip(&spots).for_each(|(id, spot)| driver.take_down(id, spot));
}

#[test]
fn krbd_is_refused_on_a_network_that_ends_with_the_container() {
    network("pod", 33);
    let lab = Lab::on(Cluster::main(), "rbd");
    let mut command = Command::new("nsenter");
    command.arg("--net=/run/netns/pod").arg(lab.command().get_program()).args(lab.command().get_args());
    let driver = Driver::start(&lab.path(""), command);
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    assert_refused(driver.stage(&id, &lab.spot("a"), &filesystem("")), Code::FailedPrecondition, "host's network");
    driver.delete(&id).unwrap();
}
