//! Tests of node topology, and of pools that are chosen by topology.

use std::process::Command;

use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

const ZONE: &str = "topology.stateless.rbd.csi/zone";

fn zone(name: &str) -> Topology {
    Topology { segments: strings(&[(ZONE, name)]) }
}

#[test]
fn a_retry_with_another_topology_preference_makes_no_second_image() {
    let lab = Lab::alone(&["mgr"]);
    let (driver, [a, b]) = (
        lab.driver_with(|command| _ = command.arg("--node-labels=example.org/zone=a")),
        ["a", "b"].map(|name| lab.new_pool(name)),
    );
    assert_eq!(driver.call(NodeGetInfoRequest {}).unwrap().accessible_topology, Some(zone("a")));
    let pools = [(&a, "a"), (&b, "b")]
        .map(|(pool, zone)| json!({"poolName": pool, "domainSegments": [{"domainLabel": "zone", "value": zone}]}));
    let parameters = strings(&[("clusterID", "east"), ("topologyConstrainedPools", &json!(pools).to_string())]);
    let create = |driver: &Driver, name, zones: &[&str]| {
        let zones: Vec<_> = zones.iter().map(|name| zone(name)).collect();
        let accessibility_requirements = Some(TopologyRequirement { preferred: zones[..1].to_vec(), requisite: zones });
        driver.create(CreateVolumeRequest {
            accessibility_requirements,
            parameters: parameters.clone(),
            ..lab.request(name, MIB, &[])
        })
    };

    let volume = create(&driver, "v", &["b", "a"]).unwrap();
    assert_eq!((&volume.accessible_topology, &volume.volume_context["pool"]), (&vec![zone("b")], &b));
    assert_eq!(create(&driver, "v", &["a", "b"]).unwrap(), volume);
    assert_refused(create(&driver, "v", &["a"]), Code::AlreadyExists, "topology");
    assert_refused(create(&driver, "w", &["c"]), Code::ResourceExhausted, "topologyConstrainedPools");
    let racers = [lab.driver(), lab.driver()];
    let raced = in_parallel(2, |index| retry(|| create(&racers[index], "raced", &[["a", "b"], ["b", "a"]][index])));
    assert_eq!(raced[0], raced[1]);
    assert_eq!(lab.sh(&format!("rbd ls {a}; rbd ls {b}")).lines().count(), 2);

    lab.sh(&format!("ceph osd pool set-quota {a} max_bytes {GIB}"));
    let room = |name| {
        let request = || GetCapacityRequest {
            parameters: parameters.clone(),
            accessible_topology: Some(zone(name)),
            ..Default::default()
        };
        retry(|| driver.call(request())).available_capacity
    };
    eventually("each zone has its pool's room", || room("a") <= GIB && room("b") > GIB && room("c") == 0);
}

#[test]
fn domain_labels_come_from_a_real_api_server() {
    let lab = Lab::on(Cluster::main(), "rbd");
    let Some(server) = ApiServer::start(&lab, 6443) else { return };
    let dir = &server.dir;
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1", "labels": {"topology.kubernetes.io/zone": "a"}}});
    server.apply(&node);

    let in_pod = |token: &str, label: &str| {
        let mut command = server.in_pod(token, &Driver::command());
        command.args([
            "--nodeserver",
            "--nodeid=n1",
            &format!("--domainlabels={label}"),
            &format!("--endpoint={}/unused.sock", dir.display()),
        ]);

        command
    };
    let driver = Driver::start(dir, in_pod("admin", "topology.kubernetes.io/zone"));
    assert_eq!(driver.call(NodeGetInfoRequest {}).unwrap().accessible_topology, Some(zone("a")));
    let node_info = |driver: &Driver| driver.call(NodeGetInfoRequest {});
    let denied = Driver::start(dir, in_pod("node", "rack"));
    assert_refused(node_info(&denied), Code::PermissionDenied, "may not get /api/v1/nodes/n1");

    let driver = Driver::start(dir, in_pod("admin", "rack"));
    assert_refused(node_info(&driver), Code::FailedPrecondition, "has no label rack");
    output_of(&mut server.kubectl(&["label", "node", "n1", "rack=r1"]));
    let segments = node_info(&driver).unwrap().accessible_topology.unwrap().segments;
    assert_eq!(segments, strings(&[("topology.stateless.rbd.csi/rack", "r1")]));
}

#[test]
fn the_node_plugin_starts_and_serves_its_volumes_while_the_api_server_is_down() {
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let (spot, ext4, account) = (lab.spot("a"), filesystem(""), "/var/run/secrets/kubernetes.io/serviceaccount");
    let id = lab.driver().new_volume(lab.request("v", 16 * MIB, &[]));
    // The script simulates a pod whose API server refuses every connection. The driver's mounts stay in the pod's mount
    // namespace.
    let script = format!(
        "mount -t tmpfs none /run; mkdir -p {account}; cd {account}; printf token >token
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab -keyout key -out ca.crt
         exec \"$@\""
    );
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-ec", &script, "sh"])
        .arg(lab.command().get_program())
        .args(lab.command().get_args());
    command.args(["--nodeserver", "--nodeid=n1", "--domainlabels=topology.kubernetes.io/zone"]);
    command.args(["--enable-read-affinity", "--crush-location-labels=topology.kubernetes.io/zone"]);
    command.envs([("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", "1")]);
    let driver = Driver::start(&lab.path(""), command);

    driver.call(ProbeRequest {}).unwrap();
    driver.bring_up(&id, &spot, &ext4);
    assert_eq!(driver.abnormal_condition(&id, &spot), None);
    driver.take_down(&id, &spot);
    assert_refused(driver.call(NodeGetInfoRequest {}), Code::Unavailable, "127.0.0.1:1");
}

#[test]
fn domain_labels_that_the_command_line_lacks_are_refused_at_the_start() {
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let flags = ["--nodeserver", "--node-labels=zone=a", "--domainlabels=rack"];
    let output = lab.command().args(flags).arg("--endpoint").arg(lab.path("unused.sock")).output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && messages.contains("has no label rack"), "{output:?}");
}

#[test]
fn a_node_with_no_labels_has_an_empty_topology_that_a_create_accepts() {
    let lab = Lab::new();
    let driver = lab.driver();
    let topology = driver.call(NodeGetInfoRequest {}).unwrap().accessible_topology;
    assert_eq!(topology, Some(Topology::default()));
    let accessibility_requirements =
        Some(TopologyRequirement { requisite: vec![Topology::default()], preferred: Vec::new() });
    let volume = driver.create(CreateVolumeRequest { accessibility_requirements, ..lab.request("v", MIB, &[]) });
    assert_eq!(volume.unwrap().accessible_topology, []);
}
