//! A node with a link of its own, which can be cut.

use std::process::Command;

use crate::node::one_writer::a_node_that_is_cut_off_is_fenced;
use crate::support::*;

fn network(name: &str, host: u8) {
    shell(&format!(
        "ip netns add {name}; ip link add {name} link eth0 netns {name} type macvlan
         ip -n {name} address add 192.0.2.{host}/24 dev {name}; ip -n {name} link set {name} up"
    ));
}

fn partition(name: &str, host: u8, features: &str) {
    network(name, host);
    let lab = Lab::on(Cluster::main(), "rbd");
    let mut config = entry("east", &lab.cluster);
    config["rbd"] = serde_json::json!({"netNamespaceFilePath": format!("/run/netns/{name}")});
    std::fs::write(lab.path("a.json"), format!("[{config}]")).unwrap();
    let a = lab.driver_with(|command| _ = command.arg("--nodeid=a").arg("--config").arg(lab.path("a.json")));
    a_node_that_is_cut_off_is_fenced(&lab, &a, features, |is_up| {
        shell(&format!("ip -n {name} link set {name} {}", if is_up { "up" } else { "down" }));
    });
}

#[test]
fn krbd_is_fenced_behind_a_partition() {
    partition("plain", 31, "layering");
}

#[test]
fn krbd_is_fenced_while_it_holds_the_lock() {
    partition("locked", 32, "layering,exclusive-lock,object-map");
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
