//! Tests of the SELinux mount option `context`.

use std::fs;

use crate::support::*;

#[test]
fn a_quoted_selinux_context_labels_the_files() {
    const LABEL: &str = "any_u:object_r:volume_t:s0:c1,c3";
    let lab = Lab::on(Cluster::main(), "rbd");
    assert!(lab.path("").starts_with("/run"), "this loads a policy, so it must run in the guest");
    fs::write(lab.path("policy.cil"), include_str!("policy.cil")).unwrap();
    shell(&format!(
        "cd {:?}; secilc --output policy policy.cil; mount -t selinuxfs none /sys/fs/selinux
         dd if=policy of=/sys/fs/selinux/load bs=1M status=none",
        lab.path("")
    ));

    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let labelled = mounted(Mode::SingleNodeSingleWriter, "ext4", &[&format!("noatime,context=\"{LABEL}\"")]);
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    driver.bring_up(&id, &spot, &labelled);
    write_file(spot.file(), 1);
    assert_eq!(shell(&format!("stat --format %C {:?}", spot.file())), LABEL);
    driver.take_down(&id, &spot);

    driver.stage(&id, &spot, &filesystem("ext4")).unwrap();
    assert_refused(
        driver.publish(&id, &spot, &labelled, false),
        Code::FailedPrecondition,
        "without an SELinux context",
    );
    driver.take_down(&id, &spot);
}
