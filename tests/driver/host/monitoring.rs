use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;

use crate::support::*;

fn figure(address: &str, series: &str) -> Option<f64> {
    let text = http_get(address, "/metrics");
    text.lines().find_map(|line| line.strip_prefix("rbd_csi_")?.strip_prefix(series)?.trim().parse().ok())
}

#[test]
fn metrics_show_calls_traffic_backlog_and_a_stuck_cluster() {
    const ADDRESS: &str = "127.0.0.1:9808";
    let lab = Lab::alone(&[]);
    let (mut driver, spot) =
        (lab.driver_with(|command| _ = command.args(["--metrics-address", ADDRESS])), lab.spot("a"));
    let shows =
        |series: &str, holds: fn(f64) -> bool| eventually(series, || figure(ADDRESS, series).is_some_and(holds));

    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    assert_refused(driver.create(lab.request("v", GIB, &[])), Code::AlreadyExists, "");
    for code in ["OK", "AlreadyExists"] {
        assert_eq!(figure(ADDRESS, &format!("calls_total{{method=\"CreateVolume\",code=\"{code}\"}}")), Some(1.0));
    }
    assert_eq!(figure(ADDRESS, "call_duration_seconds_count{method=\"CreateVolume\"}"), Some(2.0));
    shows("cluster_reachable{cluster_id=\"east\"}", |value| value == 1.0);

    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    write_device(&spot.target, 0, &pattern(1)).unwrap();
    shows(&format!("volume_written_bytes_total{{volume_id=\"{id}\"}}"), |bytes| bytes >= 256.0 * 1024.0);
    shows(&format!("volume_served{{volume_id=\"{id}\"}}"), |value| value == 1.0);
    driver.take_down(&id, &spot);

    // A deleted image that somebody holds open cannot be purged.
    let (image_id, backlog) =
        (lab.image_info(&id)["id"].as_str().unwrap().to_owned(), "purge_backlog{cluster_id=\"east\",pool=\"rbd\"}");
    let holder = lab.cluster.hold(&lab.spec(&id));
    lab.edit_record(&id, "state", "deleted");
    lab.sh(&format!("rbd trash mv {}", lab.spec(&id)));
    driver.delete(&id).unwrap();
    shows(backlog, |images| images == 1.0);
    drop(holder);
    shows(backlog, |images| images == 0.0);
    assert!(!lab.sh("rbd trash ls").contains(&image_id));
    shows("flatten_backlog{cluster_id=\"east\",pool=\"rbd\"}", |images| images == 0.0);

    ["osd.0", "mon"].into_iter().for_each(|daemon| lab.cluster.signal(daemon, Signal::STOP));
    driver.deadline = Duration::from_secs(1);
    assert_refused(driver.create(lab.request("w", MIB, &[])), Code::Unavailable, "deadline");
    shows("oldest_operation_age_seconds", |age| age > 2.0);
    shows("cluster_reachable{cluster_id=\"east\"}", |value| value == 0.0);
    assert!(http_get(ADDRESS, "/healthz").contains("200 OK"));
    ["osd.0", "mon"].into_iter().for_each(|daemon| lab.cluster.signal(daemon, Signal::CONT));
    shows("running_operations", |count| count == 0.0);

    for (content, state) in [(Some("[{"), "invalid"), (Some("[]"), "empty"), (None, "missing")] {
        content
            .map_or_else(|| fs::remove_file(lab.path("config.json")), |text| fs::write(lab.path("config.json"), text))
            .unwrap();
        assert_eq!(figure(ADDRESS, &format!("config_state{{state=\"{state}\"}}")), Some(1.0));
    }
}

#[test]
fn the_health_service_knows_which_services_are_served() {
    let driver = Lab::on(Cluster::main(), "rbd").driver_with(|command| _ = command.arg("--nodeserver"));
    let check =
        |service: &str| driver.call(HealthCheckRequest { service: service.to_owned() }).map(|reply| reply.status());
    assert_eq!([check("").unwrap(), check("csi.v1.Node").unwrap()], [ServingStatus::Serving; 2]);
    assert_refused(check("csi.v1.Controller"), Code::NotFound, "");
}
