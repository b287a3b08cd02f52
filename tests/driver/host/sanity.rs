//! The conformance suite of kubernetes-csi/csi-test.

use std::io::Write;
use std::process::Command;
use std::{env, fs, io};

use crate::support::*;

fn run_sanity(access_type: &str) {
    // Written past the test harness, which would hide it.
    let say =
        |text: &str| io::stderr().write_all(format!("csi-sanity, {access_type} mode: {text}\n").as_bytes()).unwrap();
    let Some(program) = env::var_os("CSI_SANITY").filter(|path| !path.is_empty()) else {
        return say("SKIPPED, since CSI_SANITY does not name the program");
    };
    let lab = Lab::new();
    let driver = lab.driver();
    fs::write(lab.path("parameters.yaml"), format!("clusterID: east\npool: {}\n", lab.pool)).unwrap();
    let mut command = Command::new(program);
    command.args(["--ginkgo.no-color", "--csi.testvolumeaccesstype", access_type]);
    for (flag, path) in [
        ("endpoint", driver.socket.clone()),
        ("mountdir", lab.path("mount")),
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
fn csi_sanity_passes_in_mount_mode() {
    run_sanity("mount");
}

#[test]
fn csi_sanity_passes_in_block_mode() {
    run_sanity("block");
}
