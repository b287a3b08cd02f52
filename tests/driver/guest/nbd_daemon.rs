//! What only rbd-nbd does.

use std::sync::atomic::{AtomicU8, Ordering};

use rustix::process::Signal;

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

/// As when the driver's container ends.
fn kill_with_daemon(driver: &Driver, id: &str) {
    driver.stop(Signal::KILL);
    shell(&format!("kill -KILL $(pgrep -f '^rbd-nbd .*{}')", image_of(id)));
}

#[test]
fn writes_go_on_through_deaths_of_driver_and_daemon() {
    let lab = Lab::on(Cluster::main(), "rbd-nbd");
    let (mut driver, spot) = (lab.driver(), lab.spot("a"));
    let logs = text(&lab.path("logs"));
    // With a timeout, the kernel repeats an unanswered request that soon, and otherwise after 30 s.
    let parameters = [
        ("imageFeatures", "layering"),
        ("mapOptions", "nbd:io-timeout=8"),
        ("cephLogDir", &logs),
        ("cephLogStrategy", "compress"),
    ];
    let id = driver.new_volume(lab.request("v", 64 * MIB, &parameters));
    driver.bring_up(&id, &spot, &filesystem(""));

    let written = AtomicU8::new(0);
    let name = |seed: u8| spot.target.join(seed.to_string());
    for _ in 0..rounds(2, 10) {
        driver = std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                (0..3).for_each(|_| {
                    let seed = written.load(Ordering::Relaxed);
                    write_file(name(seed), seed);
                    written.store(seed + 1, Ordering::Relaxed);
                })
            });
            eventually("the writes have begun", || writer.is_finished() || written.load(Ordering::Relaxed) % 3 == 1);
            kill_with_daemon(&driver, &id);
            lab.driver()
        });
        eventually("the device has a daemon again", || driver.log().contains("reattached"));
    }
    assert_eq!(driver.trouble(&id, &spot), None);

    // An unstage that finds it dead saves what is not yet written.
    driver.unpublish(&id, &spot).unwrap();
    std::fs::write(spot.staging.join(&id).join("30"), pattern(30)).unwrap();
    kill_with_daemon(&driver, &id);
    let driver = lab.driver_with(|command| _ = command.arg("--instanceid=stranger"));
    retry(|| driver.unstage(&id, &spot));
    assert_eq!(shell(&format!("gzip -t {logs}/*; ls {logs}")), format!("rbd-nbd-{id}.gz"));

    let on_krbd = strings(&[("mounter", "rbd")]);
    retry(|| {
        driver.call(csi::NodeStageVolumeRequest {
            volume_context: on_krbd.clone(),
            ..stage_request(&id, &spot, &filesystem(""))
        })
    });
    driver.publish(&id, &spot, &filesystem(""), false).unwrap();
    (0..written.into_inner()).chain([30]).for_each(|seed| assert_file(name(seed), seed));
    driver.take_down(&id, &spot);
}

#[test]
fn a_dead_daemon_is_not_replaced_once_another_node_has_had_the_volume() {
    let lab = Lab::on(Cluster::main(), "rbd-nbd");
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[("imageFeatures", "layering")]));
    let mut no_credentials = Driver::command();
    no_credentials.arg("--config").arg(lab.path("config.json")).arg("--default-mounter=rbd-nbd");
    let secrets = CephCsi::imitation(&lab).secrets();
    let request = csi::NodeStageVolumeRequest { secrets, ..stage_request(&id, &spot, &filesystem("")) };
    assert_refused(
        Driver::start(&lab.path(""), no_credentials).call(request),
        Code::FailedPrecondition,
        "needs --credentials",
    );

    driver.bring_up(&id, &spot, &filesystem(""));
    write_file(spot.file(), 1);
    kill_with_daemon(&driver, &id);
    let other =
        lab.driver_with(|command| _ = command.args(["--nodeid=other", "--instanceid=other", "--default-mounter=rbd"]));
    let elsewhere = lab.spot("b");
    retry(|| other.stage(&id, &elsewhere, &filesystem("")));
    write_file(elsewhere.staging.join(&id).join("file"), 2);
    other.take_down(&id, &elsewhere);

    let driver = lab.driver();
    assert!(driver.trouble(&id, &spot).is_some_and(|message| message.contains("daemon")));
    eventually("it is refused", || driver.log().contains("another node has had"));
    assert_refused(driver.stage(&id, &spot, &filesystem("")), Code::FailedPrecondition, "another node has had");
    driver.take_down(&id, &spot);
    driver.bring_up(&id, &spot, &filesystem(""));
    assert_file(spot.file(), 2);
    driver.take_down(&id, &spot);
}
