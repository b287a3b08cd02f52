//! Tests of which clients count as users of a volume, and of what fencing adds to Ceph's blocklist.

use crate::node::one_writer::{a_lost_node_is_fenced_without_the_fencing_flag, a_node_that_is_cut_off_is_fenced};
use crate::support::csi::NodeStageVolumeRequest;
use crate::support::*;

fn blocklist(lab: &Lab) -> usize {
    lab.sh("ceph osd blocklist ls").lines().count()
}

#[test]
fn only_the_client_that_is_cut_off_is_blocklisted() {
    let lab = Lab::alone(&[]);
    a_node_that_is_cut_off_is_fenced(&lab, &lab.node("a"), "layering", |is_up| {
        // The oldest rbd-fuse daemon of the node serves the volume that fails over.
        let daemon = format!("$(pgrep -of '^rbd-fuse.*{}/a staging')", lab.instance);
        shell(&format!("kill -{} {daemon}", if is_up { "CONT" } else { "STOP" }));
    });
    assert_eq!(blocklist(&lab), 1);
}

#[test]
fn a_staging_and_a_delete_fence_a_lost_writer_without_the_fencing_flag() {
    let lab = Lab::alone(&[]);
    a_lost_node_is_fenced_without_the_fencing_flag(&lab, &lab.driver(), "layering", |is_up| {
        lab.signal_daemons("a ", if is_up { "CONT" } else { "STOP" });
    });
    assert_eq!(blocklist(&lab), 2);
}

#[test]
fn an_unpublish_that_cannot_fence_fails_and_a_late_unpublish_spares_a_node_that_answers() {
    let lab = Lab::alone(&[]);
    let (driver, spot, raw) = (lab.node("a"), lab.spot("a"), block(Mode::SingleNodeWriter));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let bring_up = || {
        let publish_context = driver.attach(&id, "a", &raw).unwrap();
        driver.call(NodeStageVolumeRequest { publish_context, ..stage_request(&id, &spot, &raw) }).unwrap();
    };
    bring_up();
    // Mark the client as not fenceable, like a client that serves other volumes too.
    let spec = lab.spec(&id);
    lab.sh(&format!(
        r#"rbd image-meta set {spec} .rbd-csi/nodes "$(rbd image-meta get {spec} .rbd-csi/nodes | jq -c '.clients[].fenceable = false')""#
    ));
    assert_refused(driver.detach(&id, "a"), Code::FailedPrecondition, "cannot be fenced");
    driver.take_down(&id, &spot);
    driver.detach(&id, "a").unwrap();

    bring_up();
    driver.detach(&id, "a").unwrap();
    write_device(spot.staging.join(&id), 0, &pattern(9)).unwrap();
    assert_eq!((lab.first_byte(&id), blocklist(&lab)), (9, 0));
    driver.attach(&id, "b", &raw).unwrap();
    assert_eq!(blocklist(&lab), 1);
    driver.take_down(&id, &spot);
}

#[test]
fn the_rbd_cache_setting_of_a_pool_does_not_enable_the_cache_of_a_daemon() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.sh(&format!("rbd config pool set {} rbd_cache true", lab.pool));
    driver.stage(&id, &spot, &block(Mode::SingleNodeWriter)).unwrap();
    let setting = r#".[] | select(.name == "rbd_cache") | .value"#;
    assert_eq!(lab.sh(&format!("rbd config image ls --format json {} | jq -r '{setting}'", lab.spec(&id))), "false");
    driver.take_down(&id, &spot);
}

#[test]
fn a_client_whose_watch_has_expired_is_fenced_before_another_client_writes() {
    let lab = Lab::alone(&[]);
    let node = |name| lab.driver_with(|command| _ = command.args(["--nodeid", name]));
    let ([a, b], [at_a, at_b]) = (["a", "b"].map(node), ["a", "b"].map(|name| lab.spot(name)));
    let (raw, pool) = (block(Mode::SingleNodeWriter), &lab.pool);
    lab.sh("rbd create -s 16M --image-feature layering disk");
    let volume = Made {
        id: "disk".to_owned(),
        image: String::new(),
        context: strings(&[("staticVolume", "true"), ("clusterID", "east"), ("pool", pool)]),
    };
    a.call(volume.stage_request(&at_a, &raw)).unwrap();
    let signal = |name| lab.signal_daemons("a staging", name);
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
fn readers_share_a_volume_and_a_stale_attachment_can_be_released() {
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
fn a_foreign_client_that_only_watches_the_image_blocks_a_staging_for_writing() {
    let lab = Lab::new();
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    for features in ["layering,exclusive-lock", "layering"] {
        let id = driver.new_volume(lab.request(features, MIB, &[("imageFeatures", features)]));
        let watcher = lab.cluster.hold(&lab.spec(&id));
        assert_refused(driver.stage(&id, &spot, &raw), Code::FailedPrecondition, "in use by client.");
        drop(watcher);
        driver.stage(&id, &spot, &raw).unwrap();
        driver.take_down(&id, &spot);
    }
}

#[test]
fn a_missing_permission_to_blocklist_is_reported_by_doctor_and_by_a_staging() {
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
fn a_copy_of_a_staged_image_fences_nobody_and_a_shared_staging_is_refused_beside_a_single_writer() {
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
    let copy = lab.ask(&["import", "rbd/copy", "--force"])["id"].as_str().unwrap().to_owned();
    b.attach(&copy, "b", &raw).and(b.stage(&copy, &at_b, &raw)).unwrap();
    b.take_down(&copy, &at_b);
    b.delete(&copy).unwrap();
    assert_eq!(blocklist(&lab), 0);
    a.take_down(&id, &at_a);
}

#[test]
fn no_image_is_purged_under_a_node_that_is_about_to_map_it() {
    let lab = Lab::alone(&[]);
    let (controller, spot) = (lab.driver(), lab.spot("a"));
    let node = lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", "stage.map"));
    let id = controller.new_volume(lab.request("v", MIB, &[]));
    std::thread::scope(|scope| {
        let staging = scope.spawn(|| node.stage(&id, &spot, &block(Mode::SingleNodeWriter)));
        eventually("the node pauses", || node.is_paused());
        controller.delete(&id).unwrap();
        eventually("the purge has had its turn", || {
            ["purge.waits_for_mapping", "purge.emptied"].iter().any(|point| controller.times_at(point) > 0)
        });
        let has_waited = controller.times_at("purge.waits_for_mapping") > 0;
        node.signal(rustix::process::Signal::CONT);
        assert!(staging.join().unwrap().is_err() && has_waited);
    });
    spot.assert_clear();
    lab.assert_pool_empties();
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
