//! A node with a link of its own, which can be cut.

use std::process::Command;

use crate::node::one_writer::{a_node_that_has_vanished_is_shut_out_with_no_flag, a_node_that_is_cut_off_is_fenced};
use crate::support::*;

const PLAIN: &str = "layering";
const LOCKING: &str = "layering,exclusive-lock,object-map";

fn network(name: &str, host: u8) {
    shell(&format!(
        "ip netns add {name}; ip link add {name} link eth0 netns {name} type macvlan
         ip -n {name} address add 192.0.2.{host}/24 dev {name}; ip -n {name} link set {name} up"
    ));
}

/// Node `a`, whose kernel clients are in that network.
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
fn krbd_is_fenced_behind_a_partition() {
    partition("plain", 31, |lab, a, connect| a_node_that_is_cut_off_is_fenced(lab, a, PLAIN, connect));
}

#[test]
fn krbd_is_fenced_while_it_holds_the_lock() {
    partition("locked", 32, |lab, a, connect| a_node_that_is_cut_off_is_fenced(lab, a, LOCKING, connect));
}

#[test]
fn with_no_flag_krbd_is_shut_out_behind_a_partition() {
    partition("unflagged", 34, |lab, a, connect| {
        a_node_that_has_vanished_is_shut_out_with_no_flag(lab, a, PLAIN, connect)
    });
}

#[test]
fn with_no_flag_krbd_is_shut_out_while_it_holds_the_lock() {
    partition("holding", 35, |lab, a, connect| {
        a_node_that_has_vanished_is_shut_out_with_no_flag(lab, a, LOCKING, connect)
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
    // The lab has one monitor and one OSD.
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
