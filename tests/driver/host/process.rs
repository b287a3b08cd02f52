//! Tests of the driver's process: its roles, its socket, its shutdown and its logs.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::csi::*;
use crate::support::*;

#[test]
fn a_process_serves_the_roles_that_it_is_given() {
    let lab = Lab::on(Cluster::main(), "rbd");
    let node = lab.driver_with(|command| {
        _ = command.args(["--type=rbd", "-nodeserver=true", "--nodeid=n1", "--drivername=rbd.csi.ceph.com"])
    });
    assert_eq!(node.call(GetPluginInfoRequest {}).unwrap().name, "rbd.csi.ceph.com");
    assert_eq!(node.call(NodeGetInfoRequest {}).unwrap().node_id, "n1");
    assert_refused(node.call(ControllerGetCapabilitiesRequest {}), Code::Unimplemented, "");

    let controller = lab.driver_with(|command| _ = command.arg("--controllerserver=true"));
    assert_eq!(controller.call(GetPluginInfoRequest {}).unwrap().name, "stateless.rbd.csi");
    assert_refused(controller.call(NodeGetInfoRequest {}), Code::Unimplemented, "");
}

#[test]
fn an_endpoint_path_that_is_in_use_is_not_taken_over() {
    let lab = Lab::on(Cluster::main(), "rbd");
    let driver = lab.driver();
    for (path, words) in [(&driver.socket, "another process"), (&lab.path("config.json"), "not a socket")] {
        let output = lab.command().arg("--endpoint").arg(path).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains(words));
    }

    driver.stop(Signal::KILL);
    let mut successor = lab.command().arg("--endpoint").arg(&driver.socket).arg("--v=0").spawn().unwrap();
    retry(|| driver.call(ProbeRequest {}));
    successor.kill().unwrap();
    successor.wait().unwrap();
}

#[test]
fn sigterm_lets_a_running_call_finish() {
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", GIB, &[]));
    std::thread::scope(|scope| {
        let staging = scope.spawn(|| driver.stage(&id, &spot, &filesystem("xfs")));
        driver.await_point("stage.map");
        assert_eq!(driver.stop(Signal::TERM).code(), Some(0));
        staging.join().unwrap().unwrap();
    });
    assert!(!driver.socket.exists() && !driver.log().contains("unfinished"));
    fs::write(spot.staging.join(&id).join("file"), "the mount outlives the driver").unwrap();
    lab.driver().take_down(&id, &spot);
}

#[test]
fn logs_are_json_with_a_span_for_each_call_and_no_key() {
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let (driver, spot, key) =
        (lab.driver_with(|command| _ = command.arg("--log-format=json")), lab.spot("a"), lab.cluster.file("userKey"));
    let with_secrets = |user, key| CreateVolumeRequest {
        secrets: strings(&[("userID", user), ("userKey", key)]),
        ..lab.request("v", 16 * MIB, &[])
    };
    let refusals = [with_secrets(&key, "csi"), with_secrets("nobody", &key)]
        .map(|request| driver.create(request).unwrap_err().to_string());
    let id = driver.new_volume(with_secrets("csi", &key));
    driver.bring_up(&id, &spot, &filesystem(""));
    let processes = shell("cat /proc/[0-9]*/{cmdline,environ} 2>/dev/null | tr '\\0' ' ' || true");
    driver.take_down(&id, &spot);

    let log = driver.log();
    assert!(processes.contains(image_of(&id)));
    for text in [&log, &processes, &refusals[0], &refusals[1]] {
        assert!(!text.contains(&key[..30]));
    }
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let outcomes = lines.iter().filter(|line| line["span"]["method"] == "CreateVolume" && line["ms"].is_u64());
    assert_eq!(
        outcomes.map(|line| line["code"].as_str().unwrap_or("ok")).collect::<Vec<_>>(),
        ["InvalidArgument", "Unauthenticated", "ok"]
    );
    assert!(lines.iter().any(|line| line["span"]["method"] == "NodeStageVolume" && line["span"]["volume"] == id));
}

#[test]
fn the_controller_needs_no_external_program_and_the_node_names_a_missing_program() {
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let (bin, spot) = (lab.path("bin"), lab.spot("a"));
    fs::create_dir(&bin).unwrap();
    let driver = lab.driver_with(|command| _ = command.env("PATH", &bin));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    for program in ["blkid", "mkfs.ext4"] {
        assert_refused(
            driver.stage(&id, &spot, &filesystem("")),
            Code::FailedPrecondition,
            &format!("{program} is not installed"),
        );
        symlink(shell(&format!("command -v {program}")), bin.join(program)).unwrap();
    }
    driver.bring_up(&id, &spot, &filesystem(""));
    driver.take_down(&id, &spot);
    driver.expand(&id, GIB).unwrap();
    driver.delete(&id).unwrap();
}

#[test]
fn the_version_names_the_commit_and_the_libraries() {
    let text = output_of(Driver::command().arg("--version"));
    let lines: Vec<&str> = text.lines().collect();
    assert_eq!(lines[..2], [concat!("rbd-csi ", env!("CARGO_PKG_VERSION")), concat!("commit ", env!("BUILD_COMMIT"))]);
    let release = shell("rbd --version | cut -d ' ' -f 3");
    assert!(lines[2].starts_with("librbd 1.") && lines[2].ends_with(&format!(" of Ceph {release}")), "{text}");
    assert_eq!(lines[3], "CSI 1.13.0");
}
