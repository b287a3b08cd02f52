//! Tests of volumes that are still published to the nodes of an orchestrator that no longer exists.

use serde_json::{Value, json};

use crate::support::csi::NodeStageVolumeRequest;
use crate::support::*;

#[test]
fn a_volume_of_a_blocklisted_node_can_be_published_to_another_node() {
    let lab = Lab::alone(&[]);
    let (driver, raw) = (lab.node("new"), block(Mode::SingleNodeWriter));
    for (index, fence) in ["range add 198.51.100.0/24", "add 203.0.113.1:0/7"].into_iter().enumerate() {
        let (id, address) =
            (driver.new_volume(lab.request(fence, MIB, &[])), ["198.51.100.1:0/7", "203.0.113.1:0/7"][index]);
        driver.attach(&id, "lost", &raw).unwrap();
        assert_refused(driver.attach(&id, "new", &raw), Code::FailedPrecondition, "published to node lost");
        let client = json!({"99": {"node": "lost", "address": address, "alone": true, "fenceable": index == 1}});
        let key = format!("{} .rbd-csi/nodes", lab.spec(&id));
        lab.sh(&format!(r#"rbd image-meta set {key} "$(rbd image-meta get {key} | jq -c '.clients = {client}')""#));
        assert_refused(driver.attach(&id, "new", &raw), Code::FailedPrecondition, "published to node lost");

        lab.sh(&format!("ceph osd blocklist {fence}"));
        let (publish_context, spot) = (driver.attach(&id, "new", &raw).unwrap(), lab.spot("a"));
        driver.call(NodeStageVolumeRequest { publish_context, ..stage_request(&id, &spot, &raw) }).unwrap();
        driver.take_down(&id, &spot);
        assert!(lab.sh("ceph osd blocklist ls").contains(address));
    }
}

#[test]
fn release_frees_all_volumes_of_a_node_except_those_in_use() {
    let lab = Lab::new();
    let (driver, spot, raw) = (lab.node("alive"), lab.spot("a"), block(Mode::SingleNodeWriter));
    let ids = [("1", "a"), ("2", "a"), ("3", "b"), ("4", "alive")].map(|(name, node)| {
        let id = driver.new_volume(lab.request(name, MIB, &[]));
        driver.attach(&id, node, &raw).unwrap();
        id
    });
    driver.bring_up(&ids[3], &spot, &raw);
    let release = |nodes: &str| {
        let (code, out, _) = lab.operate(&["release", nodes, "--pool", &lab.pool, "--output=json"]);
        let report: Value = serde_json::from_str(&out).unwrap();
        let describe = |one: &Value| format!("{} {}", one["requestName"].as_str().unwrap(), one["refusal"].is_null());
        let mut lines: Vec<_> = report["releases"].as_array().unwrap().iter().map(describe).collect();
        lines.sort();
        (code, lines.join(", "))
    };
    assert_eq!(release("--node=a"), (0, "1 true, 2 true".to_owned()));
    assert_eq!(release("--node=a"), (4, String::new()));
    assert_eq!(release("--all-nodes"), (1, "3 true, 4 false".to_owned()));
    ids[..3].iter().for_each(|id| _ = driver.attach(id, "new", &raw).unwrap());
    write_device(&spot.target, 0, &pattern(1)).unwrap();
    driver.take_down(&ids[3], &spot);
}
