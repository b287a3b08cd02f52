//! Who counts as a user, and what fencing leaves in Ceph's blocklist.

use std::process::{Command, Stdio};

use crate::node::one_writer::a_node_that_is_cut_off_is_fenced;
use crate::support::*;

fn blocklist(lab: &Lab) -> usize {
    lab.sh("ceph osd blocklist ls").lines().count()
}

#[test]
fn only_the_client_that_did_not_leave_is_blocklisted() {
    let lab = Lab::alone(&[]);
    a_node_that_is_cut_off_is_fenced(&lab, &lab.node("a"), "layering", |is_up| {
        // Of the daemons that there are, the first is the volume's.
        let daemon = format!("$(pgrep -of '^rbd-fuse.*{}/a staging')", lab.instance);
        shell(&format!("kill -{} {daemon}", if is_up { "CONT" } else { "STOP" }));
    });
    assert_eq!(blocklist(&lab), 1);
}

#[test]
fn a_client_that_ceph_has_lost_sight_of_is_fenced_before_another_writes() {
    let lab = Lab::alone(&[]);
    let ([a, b], [at_a, at_b]) = (["a", "b"].map(|name| lab.node(name)), ["a", "b"].map(|name| lab.spot(name)));
    let (raw, pool) = (block(Mode::SingleNodeWriter), &lab.pool);
    lab.sh("rbd create -s 16M --image-feature layering disk");
    let volume = Made {
        id: "disk".to_owned(),
        image: String::new(),
        context: strings(&[("staticVolume", "true"), ("clusterID", "east"), ("pool", pool)]),
    };
    a.call(volume.stage_request(&at_a, &raw)).unwrap();
    let signal = |name| shell(&format!("kill -{name} $(pgrep -f '^rbd-fuse.*{}/a staging')", lab.instance));
    signal("STOP");
    assert_refused(b.call(volume.stage_request(&at_b, &raw)), Code::FailedPrecondition, "(node a)");
    eventually("its watch has run out", || lab.sh("rbd status disk").contains("none"));
    b.call(volume.stage_request(&at_b, &raw)).unwrap();
    signal("CONT");
    drop(write_device(at_a.staging.join("disk"), 0, &pattern(1)));
    assert_eq!((lab.first_byte("disk"), blocklist(&lab)), (0, 1));
    a.take_down("disk", &at_a);
    b.take_down("disk", &at_b);
}

#[test]
fn readers_share_and_an_owner_that_was_forgotten_can_be_released() {
    let lab = Lab::new();
    let (driver, readers) = (lab.node("a"), block(Mode::MultiNodeReaderOnly));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    driver.attach(&id, "a", &readers).and(driver.attach(&id, "b", &readers)).unwrap();
    driver.detach(&id, "a").unwrap();
    assert_refused(driver.attach(&id, "c", &filesystem("")), Code::FailedPrecondition, "published to node b");
    assert_eq!(lab.operate(&["release", &id, "--node=a"]).0, 4);
    lab.ask(&["release", &id, "--node=b"]);
    driver.attach(&id, "c", &filesystem("")).unwrap();
    driver.delete(&id).and(driver.detach(&id, "c")).unwrap();
    assert_refused(driver.attach(&id, "c", &filesystem("")), Code::NotFound, "");
}

#[test]
fn a_watcher_blocks_a_writer_only_if_it_may_be_one() {
    let lab = Lab::new();
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    let [locking, plain] = ["layering,exclusive-lock", "layering"]
        .map(|features| driver.new_volume(lab.request(features, MIB, &[("imageFeatures", features)])));
    let _watchers = [&locking, &plain].map(|id| lab.cluster.hold(&lab.spec(id)));
    driver.stage(&locking, &spot, &raw).unwrap();
    driver.take_down(&locking, &spot);
    assert_refused(driver.stage(&plain, &spot, &raw), Code::FailedPrecondition, "in use by client.");

    let mut writer = Command::new("rbd");
    writer.env("CEPH_CONF", lab.cluster.dir.join("ceph.conf")).stdout(Stdio::null());
    let mut writer = writer
        .args([
            "bench",
            "--io-type=write",
            "--io-total=1T",
            "--io-threads=1",
            "--rbd-qos-iops-limit=20",
            &lab.spec(&locking),
        ])
        .spawn()
        .unwrap();
    eventually("the writer has the lock", || lab.sh(&format!("rbd lock ls {}", lab.spec(&locking))).contains("auto"));
    assert_refused(driver.stage(&locking, &spot, &raw), Code::FailedPrecondition, "in use by client.");
    writer.kill().and(writer.wait()).unwrap();
}

#[test]
fn a_missing_right_to_blocklist_is_named_beforehand_and_when_it_matters() {
    let lab = Lab::alone(&[]);
    let id = lab.driver().new_volume(lab.request("v", MIB, &[]));
    lab.sh(&format!(
        "rbd lock add {} 'auto 1'; ceph auth caps client.csi mon 'allow r' osd 'profile rbd'",
        lab.spec(&id)
    ));
    let (code, report, _) = lab.operate(&["doctor"]);
    assert!(code == 3 && report.contains("may not blocklist"), "{report}");
    let answer = lab.driver().stage(&id, &lab.spot("a"), &block(Mode::SingleNodeWriter));
    assert_refused(answer, Code::PermissionDenied, "mon 'profile rbd'");
    assert_eq!(blocklist(&lab), 0);
}

#[test]
fn a_copy_of_a_staged_image_fences_nobody_and_a_sharer_is_kept_from_a_sole_writer() {
    let lab = Lab::alone(&[]);
    let ([a, b], [at_a, at_b], raw) =
        (["a", "b"].map(|name| lab.node(name)), ["a", "b"].map(|name| lab.spot(name)), block(Mode::SingleNodeWriter));
    let id = a.new_volume(lab.request("v", MIB, &[]));
    a.attach(&id, "a", &raw).and(a.stage(&id, &at_a, &raw)).unwrap();
    assert_refused(b.stage(&id, &at_b, &block(Mode::MultiNodeMultiWriter)), Code::FailedPrecondition, "only writer");

    lab.sh(&format!(
        "rbd export --export-format 2 {} {1:?}; rbd import --export-format 2 {1:?} copy",
        lab.spec(&id),
        lab.path("export")
    ));
    let copy = lab.ask(&["import", "rbd/copy"])["id"].as_str().unwrap().to_owned();
    b.attach(&copy, "b", &raw).and(b.stage(&copy, &at_b, &raw)).unwrap();
    b.take_down(&copy, &at_b);
    b.delete(&copy).unwrap();
    assert_eq!(blocklist(&lab), 0);
    a.take_down(&id, &at_a);
}

#[test]
fn a_delete_and_a_staging_that_race_never_both_succeed() {
    let lab = Lab::new();
    let (controller, node, spot, raw) = (lab.driver(), lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    for round in 0..rounds(8, 40) {
        let id = controller.new_volume(lab.request(&round.to_string(), MIB, &[]));
        let done = in_parallel(2, |index| {
            if index == 0 {
                return node.stage(&id, &spot, &raw).is_ok();
            }
            std::thread::sleep(std::time::Duration::from_millis(round as u64 % 8 * 25));
            controller.delete(&id).is_ok()
        });
        assert_ne!(done, [true, true]);
        if done[0] {
            write_device(spot.staging.join(&id), 0, &pattern(9)).unwrap();
            assert_eq!(lab.first_byte(&id), 9);
        }
        node.take_down(&id, &spot);
        retry(|| controller.delete(&id));
    }
}
