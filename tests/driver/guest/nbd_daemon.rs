//! What only rbd-nbd does.

use crate::support::*;

#[test]
fn nbd_stands_in_for_a_feature_that_krbd_lacks() {
    let lab = Lab::on(Cluster::ipv6(), "rbd");
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let parameters = [
        ("imageFeatures", "layering,exclusive-lock,journaling"),
        ("tryOtherMounters", "true"),
        ("mapOptions", "nbd:io-timeout=77"),
    ];
    let id = driver.new_volume(lab.request("v", 16 * MIB, &parameters));
    let krbd_only = csi::NodeStageVolumeRequest {
        volume_context: strings(&[("tryOtherMounters", "false")]),
        ..stage_request(&id, &spot, &filesystem(""))
    };
    assert_refused(driver.call(krbd_only), Code::FailedPrecondition, "lacks the image features journaling");

    driver.bring_up(&id, &spot, &filesystem(""));
    write_file(spot.file(), 1);
    let device = mount_column(&spot.target, "SOURCE").replace("/dev/", "");
    let daemon = shell(&format!("cat /proc/$(cat /sys/block/{device}/pid)/{{cmdline,environ}} | tr '\\0' ' '"));
    assert!(
        daemon.starts_with("rbd-nbd")
            && daemon.contains("--io-timeout=77")
            && !daemon.contains(&lab.cluster.file("userKey"))
    );
    driver.take_down(&id, &spot);
    driver.delete(&id).unwrap();
}

#[test]
fn a_dead_daemon_is_reported_and_its_volume_can_be_staged_again() {
    let lab = Lab::on(Cluster::main(), "rbd-nbd");
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[("mapOptions", "nbd:reattach-timeout=1")]));
    driver.bring_up(&id, &spot, &filesystem(""));
    write_file(spot.file(), 1);
    let device = mount_column(&spot.target, "SOURCE").replace("/dev/", "");
    // It dies with a write unanswered: the commit of the journal, which is due within 5 s.
    shell(&format!(
        "daemon=$(cat /sys/block/{device}/pid); kill -STOP $daemon
         touch {:?}/other
         sleep 8; kill -KILL $daemon",
        spot.target
    ));
    eventually("the condition is abnormal", || {
        driver.trouble(&id, &spot).is_some_and(|message| message.contains("daemon"))
    });
    assert_refused(driver.stage(&id, &spot, &filesystem("")), Code::FailedPrecondition, "has died");

    driver.take_down(&id, &spot);
    retry(|| driver.stage(&id, &spot, &filesystem("")));
    driver.publish(&id, &spot, &filesystem(""), false).unwrap();
    assert_file(spot.file(), 1);
    driver.take_down(&id, &spot);
}
