//! Tests of the metrics, the health endpoints and the dashboard.

use std::fs;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;

use crate::support::*;

fn figure(address: &str, series: &str) -> Option<f64> {
    let text = http_get(address, "/metrics");
    text.lines().find_map(|line| line.strip_prefix("rbd_csi_")?.strip_prefix(series)?.trim().parse().ok())
}

/// Returns the line of the metric `name` for one image. The metrics also have lines for the volumes that other tests
/// have staged on this machine.
fn volume_line(address: &str, name: &str, image: &str) -> Option<String> {
    let is_meant = |line: &&str| line.starts_with(&format!("rbd_csi_{name}{{")) && line.contains(image);
    http_get(address, "/metrics").lines().find(is_meant).map(str::to_owned)
}

#[test]
fn metrics_name_claims_and_images_and_reveal_no_volume_id() {
    const ADDRESS: &str = "127.0.0.1:9809";
    let lab = Lab::new();
    let start = || lab.driver_with(|command| _ = command.args(["--metrics-address", ADDRESS]));
    let (driver, old) = (start(), CephCsi::best(&lab));
    let (own, adopted) = (driver.new_volume(old.request("data", MIB, &[], None)), old.volume("old", MIB, &[], None));
    let volumes = [(&own, lab.spot("own")), (&adopted.id, lab.spot("adopted"))];
    volumes.iter().for_each(|(id, spot)| driver.bring_up(id, spot, &block(Mode::SingleNodeWriter)));

    // Restart the driver, so that it cannot use anything that it has remembered from the staging.
    drop(driver);
    let driver = start();
    let assert_no_id = || {
        let text = http_get(ADDRESS, "/metrics");
        assert!(!text.contains(&own) && !text.contains(adopted.uuid()), "{text}");
    };
    for (claim, image) in [("data", image_of(&own).to_owned()), ("old", format!("csi-vol-{}*", &adopted.uuid()[..8]))] {
        let labels = format!(
            r#"{{claim_namespace="team",claim="{claim}",cluster_id="east",pool="{}",image="{image}",device="loop"#,
            lab.pool
        );
        eventually(&labels, || {
            assert_no_id();
            volume_line(ADDRESS, "volume_served", &labels).is_some()
        });
    }
    assert_no_id();
    volumes.iter().for_each(|(id, spot)| driver.take_down(id, spot));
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
    let shows_volume = |name: &str, holds: fn(f64) -> bool| {
        let value = || volume_line(ADDRESS, name, image_of(&id))?.rsplit(' ').next()?.parse().ok();
        eventually(name, || value().is_some_and(holds));
    };
    shows_volume("volume_written_bytes_total", |bytes| bytes >= 256.0 * 1024.0);
    shows_volume("volume_served", |value| value == 1.0);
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

#[test]
fn a_fenced_volume_shows_in_its_metrics() {
    const ADDRESS: &str = "127.0.0.1:9811";
    let lab = Lab::new();
    let start = || {
        lab.driver_with(|command| _ = command.args(["--metrics-address", ADDRESS, "--nodeid=a", "--enable-fencing"]))
    };
    let (driver, spot, ext4) = (start(), lab.spot("a"), filesystem("ext4"));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    let shows = |name: &str, holds: fn(f64) -> bool| {
        eventually(name, || {
            volume_line(ADDRESS, name, image_of(&id))
                .is_some_and(|line| holds(line.rsplit(' ').next().unwrap().parse().unwrap()))
        });
    };
    let publish_context = driver.attach(&id, "a", &ext4).unwrap();
    driver.call(csi::NodeStageVolumeRequest { publish_context, ..stage_request(&id, &spot, &ext4) }).unwrap();
    write_file(spot.staging.join(&id).join("file"), 1);
    shows("volume_healthy", |value| value == 1.0);
    shows("volume_fenced", |value| value == 0.0);
    shows("volume_used_bytes", |bytes| bytes > 0.0);
    shows("volume_write_seconds_total", |seconds| seconds > 0.0);

    driver.detach(&id, "a").unwrap();
    assert_eq!(figure(ADDRESS, "fences_total{cluster_id=\"east\"}"), Some(1.0));
    assert_eq!(
        figure(ADDRESS, "cluster_calls_total{cluster_id=\"east\",method=\"CreateVolume\",code=\"OK\"}"),
        Some(1.0)
    );
    shows("volume_fenced", |value| value == 1.0);
    shows("volume_healthy", |value| value == 0.0);
    driver.take_down(&id, &spot);
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn each_query_of_the_dashboard_has_an_answer_in_prometheus() {
    const ADDRESS: &str = "127.0.0.1:9812";
    const SERVER: &str = "127.0.0.1:9813";
    if optional_path("KUBERNETES_PROGRAMS").is_none() {
        return skip("it needs --all, for Prometheus");
    }
    let lab = Lab::new();
    let (driver, spot) = (lab.driver_with(|command| _ = command.args(["--metrics-address", ADDRESS])), lab.spot("a"));
    let scrape = json!({"job_name": "rbd-csi", "scrape_interval": "1s", "static_configs": [{"targets": [ADDRESS]}]});
    fs::write(lab.path("prometheus.yaml"), json!({"scrape_configs": [scrape]}).to_string()).unwrap();
    let mut server = Command::new("prometheus");
    server.args(["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=error"]);
    let mut server = server.args(["--web.listen-address", SERVER]).current_dir(lab.path("")).spawn().unwrap();

    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    driver.delete(&driver.new_volume(lab.request("gone", MIB, &[]))).unwrap();
    assert_refused(driver.create(lab.request("v", GIB, &[])), Code::AlreadyExists, "");
    driver.bring_up(&id, &spot, &filesystem("ext4"));
    let dashboard: Value =
        serde_json::from_str(include_str!("../../../deploy/helm/rbd-csi/monitoring/dashboard.json")).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let query = target["expr"].as_str().unwrap().replace("$instance", ".*").replace("$__rate_interval", "1m");
        eventually(&query, || {
            // The latency queries have no answer unless the volume has some I/O.
            write_file(spot.target.join("file"), 1);
            read_device(spot.target.join("file"), 0, 4096);
            let mut ask = Command::new("promtool");
            let answer = ask.args(["query", "instant", &format!("http://{SERVER}"), &query]).output().unwrap();
            answer.status.success() && String::from_utf8_lossy(&answer.stdout).contains("=>")
        });
    }
    driver.take_down(&id, &spot);
    server.kill().and(server.wait()).unwrap();
}
