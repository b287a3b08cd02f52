//! Runs csi-sanity, the conformance suite of kubernetes-csi/csi-test.

use std::fs;
use std::process::Command;

use crate::support::*;

fn run_sanity(access_type: &str, flags: &[&str]) {
    let say = |text: &str| announce(&format!("csi-sanity, {access_type} mode, {flags:?}: {text}"));
    let Some(program) = path_or_skip("CSI_SANITY") else { return };
    let lab = Lab::alone(&["mgr"]);
    let driver = lab.driver_with(|command| _ = command.args(flags));
    retry(|| driver.call(csi::GetCapacityRequest::default()));
    fs::write(lab.path("parameters.yaml"), format!("clusterID: east\npool: {}\n", lab.pool)).unwrap();
    fs::write(lab.path("mutable.yaml"), "maxReadIops: \"5000\"\n").unwrap();
    let mut command = Command::new(program);
    // The controller keeps no list of nodes, so it cannot report that a node does not exist.
    command.args([
        "--ginkgo.skip=should fail when the node does not exist",
        "--ginkgo.no-color",
        "--csi.testvolumeaccesstype",
        access_type,
    ]);
    for (flag, path) in [
        ("endpoint", driver.socket.clone()),
        ("mountdir", lab.path("mount")),
        ("testvolumemutableparameters", lab.path("mutable.yaml")),
        ("stagingdir", lab.path("staging")),
        ("testvolumeparameters", lab.path("parameters.yaml")),
    ] {
        command.arg(format!("--csi.{flag}")).arg(path);
    }
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{report}{}", String::from_utf8_lossy(&output.stderr));
    say(report.lines().find(|line| line.starts_with("SUCCESS!")).unwrap());
    lab.assert_pool_empties();
}

#[test]
fn csi_sanity_passes_with_default_flags() {
    run_sanity("mount", &[]);
}

#[test]
fn csi_sanity_passes_in_block_mode_with_topology_and_fencing() {
    run_sanity("block", &["--node-labels=zone=a", "--enable-fencing"]);
}
