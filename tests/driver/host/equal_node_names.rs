//! Two orchestrator clusters share one Ceph cluster, and each has a node `worker-0`.

use std::collections::BTreeMap;

use serde_json::json;

use crate::node::lost_writers::attachments;
use crate::support::csi::{NodeStageVolumeRequest, VolumeCapability};
use crate::support::*;

const NODE: &str = "worker-0";
const FLAGS: [&str; 3] = ["--enable-fencing", "--nodeid", NODE];

fn cluster_named(lab: &Lab, name: &str) -> Driver {
    lab.driver_with(|command| _ = command.args(FLAGS).args(["--clustername", name]))
}

/// Publishes the volume to the node and stages it there. Returns the publish context.
fn attach_and_stage(driver: &Driver, id: &str, spot: &Spot, capability: &VolumeCapability) -> BTreeMap<String, String> {
    let context = driver.attach(id, NODE, capability).unwrap();
    let request = NodeStageVolumeRequest { publish_context: context.clone(), ..stage_request(id, spot, capability) };
    retry_also_on(&[Code::FailedPrecondition], || driver.call(request.clone()));
    context
}

/// The first cluster's node is fenced, the second cluster takes the volume, and then the first cluster detaches it.
fn fail_over_and_detach_late(lab: &Lab, first: &Driver, second: &Driver, can_tell_apart: bool) {
    let (raw, [old, new]) = (block(Mode::SingleNodeWriter), ["old", "new"].map(|name| lab.spot(name)));
    let id = first.new_volume(lab.request("v", 16 * MIB, &[("imageFeatures", "layering")]));
    let old_context = attach_and_stage(first, &id, &old, &raw);
    if can_tell_apart {
        assert_refused(second.attach(&id, NODE, &raw), Code::FailedPrecondition, "node worker-0 of the cluster");
    }
    let clients = attachments(lab, &id)["clients"].as_object().unwrap().clone();
    lab.sh(&format!("ceph osd blocklist add {}", clients.values().next().unwrap()["address"]));

    attach_and_stage(second, &id, &new, &raw);
    first.take_down(&id, &old);
    first.detach(&id, NODE).unwrap();
    write_device(new.staging.join(&id), 0, &pattern(2)).unwrap();
    assert_eq!(lab.first_byte(&id), 2);

    if can_tell_apart {
        first.detach(&id, "").unwrap();
        assert_refused(first.attach(&id, "worker-1", &raw), Code::FailedPrecondition, "published to node worker-0");
        assert_refused(first.delete(&id), Code::FailedPrecondition, "in use");
        write_device(new.staging.join(&id), 0, &pattern(3)).unwrap();
    }
    second.take_down(&id, &new);
    let late_staging = NodeStageVolumeRequest { publish_context: old_context, ..stage_request(&id, &old, &raw) };
    assert_refused(first.call(late_staging), Code::FailedPrecondition, "not published");
    second.detach(&id, NODE).unwrap();
    first.attach(&id, "worker-1", &raw).unwrap();
}

#[test]
fn a_late_detach_spares_the_writer_of_a_cluster_with_another_name() {
    let lab = Lab::new();
    fail_over_and_detach_late(&lab, &cluster_named(&lab, "first"), &cluster_named(&lab, "second"), true);
}

#[test]
fn a_late_detach_spares_the_writer_of_another_kubernetes_cluster_that_has_no_name() {
    let lab = Lab::new();
    let (Some(first), Some(second)) = (ApiServer::start(&lab, 6603), ApiServer::start(&lab, 6613)) else { return };
    let drivers = [&first, &second].map(|server| {
        // This is the rule that the chart's role has.
        let rule = json!({"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"], "resourceNames": ["kube-system"]});
        server.apply(&json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "driver"}, "rules": [rule],
        }));
        output_of(&mut server.kubectl(&["create", "clusterrolebinding", "driver", "--clusterrole=driver", "--user=node"]));
        eventually("the namespace kube-system exists", || server.list("namespaces").to_string().contains("kube-system"));
        Driver::start(&lab.path(""), server.in_pod("node", lab.command().args(FLAGS)))
    });
    // A driver in a pod has mounts of its own, so other processes serve as the nodes.
    let node = lab.node(NODE);
    let (raw, spot) = (block(Mode::SingleNodeWriter), lab.spot("new"));
    let id = node.new_volume(lab.request("v", 16 * MIB, &[]));
    drivers[0].attach(&id, NODE, &raw).unwrap();
    assert_refused(drivers[1].attach(&id, NODE, &raw), Code::FailedPrecondition, "kube-system has the UID");
    lab.ask(&["release", &id, "--node", NODE]);

    let publish_context = drivers[1].attach(&id, NODE, &raw).unwrap();
    node.call(NodeStageVolumeRequest { publish_context, ..stage_request(&id, &spot, &raw) }).unwrap();
    drivers[0].detach(&id, NODE).unwrap();
    assert_refused(drivers[0].attach(&id, "worker-1", &raw), Code::FailedPrecondition, "published to node worker-0");
    write_device(spot.staging.join(&id), 0, &pattern(2)).unwrap();
    node.take_down(&id, &spot);
}

#[test]
fn a_late_detach_spares_a_writer_that_answers_if_nothing_identifies_the_clusters() {
    let lab = Lab::new();
    fail_over_and_detach_late(&lab, &lab.node(NODE), &lab.node(NODE), false);
}

#[test]
fn readers_of_two_clusters_are_unpublished_separately() {
    let lab = Lab::new();
    let (drivers, readers) =
        (["first", "second"].map(|name| cluster_named(&lab, name)), block(Mode::MultiNodeReaderOnly));
    let spots = ["first", "second"].map(|name| lab.spot(name));
    let id = drivers[0].new_volume(lab.request("v", MIB, &[]));
    for (driver, spot) in drivers.iter().zip(&spots) {
        attach_and_stage(driver, &id, spot, &readers);
    }
    drivers[0].take_down(&id, &spots[0]);
    drivers[0].detach(&id, NODE).unwrap();
    let writer = block(Mode::SingleNodeWriter);
    assert_refused(drivers[0].attach(&id, "worker-1", &writer), Code::FailedPrecondition, "of the cluster \"second\"");
    assert_eq!(read_device(spots[1].staging.join(&id), 0, 4096), [0; 4096]);

    drivers[1].take_down(&id, &spots[1]);
    drivers[1].detach(&id, NODE).unwrap();
    drivers[0].attach(&id, "worker-1", &writer).unwrap();
}

#[test]
fn an_unstage_keeps_the_record_of_a_lost_writer_on_another_machine_of_the_same_name() {
    let lab = Lab::new();
    let (driver, spot) = (lab.node(NODE), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    driver.stage(&id, &spot, &block(Mode::MultiNodeMultiWriter)).unwrap();
    let mut recorded = attachments(&lab, &id);
    recorded["clients"]["99"] =
        json!({"node": NODE, "address": "198.51.100.1:0/7", "alone": false, "fenceable": true, "boot": "another"});
    lab.sh(&format!("rbd image-meta set {} .rbd-csi/nodes '{recorded}'", lab.spec(&id)));

    driver.take_down(&id, &spot);
    eventually("only the other machine's record is left", || {
        attachments(&lab, &id)["clients"].as_object().is_some_and(|clients| clients.keys().eq(["99"]))
    });
}

#[test]
fn a_staging_waits_for_a_machine_of_the_same_name_that_is_replacing_its_daemon() {
    let lab = Lab::new();
    let (driver, spot) = (lab.node(NODE), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let dead_daemon =
        json!({"node": NODE, "address": "198.51.100.1:0/7", "alone": true, "fenceable": true, "boot": "another"});
    let recorded = json!({"image": lab.image_info(&id)["id"], "clients": {"99": dead_daemon}, "reattaching": [NODE]});
    lab.sh(&format!("rbd image-meta set {} .rbd-csi/nodes '{recorded}'", lab.spec(&id)));

    // The second attempt shows that the cleanup after the first attempt has left the other machine's `reattaching`
    // entry alone.
    for _ in 0..2 {
        let answer = driver.stage(&id, &spot, &block(Mode::SingleNodeWriter));
        assert_refused(answer, Code::FailedPrecondition, "is replacing the rbd-nbd");
    }
}
