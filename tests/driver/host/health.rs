//! Tests of the health calls of CSI 1.13, and of the volume condition that they replace.

use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

fn summary(health: &VolumeHealth) -> Vec<(VolumeHealthErrorType, &str)> {
    health.health_statuses.iter().map(|entry| (entry.status(), entry.reason.as_str())).collect()
}

#[test]
fn the_controller_reports_health_and_condition_alike_and_lists_only_unhealthy_volumes() {
    let lab = Lab::new();
    let (driver, data) = (lab.driver(), lab.new_pool("data"));
    let sound = driver.new_volume(lab.request("sound", MIB, &[]));
    let lost = driver.new_volume(lab.request("lost", MIB, &[("dataPool", &data)]));
    lab.sh(&format!("ceph osd pool delete {data} {data} --yes-i-really-really-mean-it"));
    let get = |id: &str| {
        let request = ControllerGetVolumeHealthRequest { volume_id: id.to_owned(), ..Default::default() };
        driver.call(request).map(|response| response.volume_health.unwrap())
    };
    assert_eq!(get(&sound).unwrap(), VolumeHealth { volume_id: sound.clone(), health_statuses: Vec::new() });
    let health = get(&lost).unwrap();
    assert_eq!(summary(&health), [(VolumeHealthErrorType::DataLoss, "DataPoolDeleted")]);
    assert_eq!(driver.status(&lost).volume_condition.unwrap().message, health.health_statuses[0].message);
    assert_eq!(driver.call(ControllerListVolumeHealthRequest::default()).unwrap().entries, [health]);
    driver.delete(&sound).unwrap();
    assert_refused(get(&sound), Code::NotFound, "");
}

#[test]
fn the_node_reports_a_dead_daemon_and_an_unreachable_cluster() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let get = || {
        let request = NodeGetVolumeHealthRequest { volume_id: id.clone(), ..Default::default() };
        driver.call(request).unwrap().volume_health.unwrap()
    };
    assert_eq!(summary(&get()), []);
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    assert_eq!(summary(&get()), []);
    lab.signal_daemons("a ", "KILL");
    eventually("the daemon is missed", || summary(&get()) == [(VolumeHealthErrorType::Inaccessible, "DaemonDead")]);
    driver.take_down(&id, &spot);

    let storage = || driver.call(NodeGetStorageHealthRequest::default()).unwrap().backend_health;
    assert_eq!(storage(), []);
    lab.write_config(&json!([entry("east", &lab.cluster), {"clusterID": "west", "monitors": ["127.0.0.1:1"]}]));
    lab.write_credentials("west", &lab.cluster);
    let [entry] = &storage()[..] else { panic!("not one entry") };
    assert!(entry.status() == StorageHealthErrorType::StorageUnreachable && entry.message.contains("\"west\""));
}

#[test]
fn the_health_calls_are_announced_only_with_their_flag() {
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let counts = |driver: Driver| {
        let node = driver.call(NodeGetCapabilitiesRequest {}).unwrap().capabilities;
        [driver.call(ControllerGetCapabilitiesRequest {}).unwrap().capabilities.len(), node.len()]
    };
    let announcing = lab.driver_with(|command| _ = command.arg("--announce-volume-health"));
    assert_eq!(counts(announcing), counts(lab.driver()).map(|count| count + 2));
}
