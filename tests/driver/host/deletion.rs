//! Tests of DeleteVolume, and of the trash.

use crate::node::filesystems::filled_volume;
use crate::support::*;

#[test]
fn an_image_with_a_watcher_a_foreign_snapshot_or_a_group_is_not_deleted() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let (pool, spec) = (&lab.pool, lab.spec(&id));
    let assert_kept = |words| {
        assert_refused(driver.delete(&id), Code::FailedPrecondition, words);
        assert_eq!(lab.record(&id)["state"], "live");
    };

    let holder = lab.cluster.hold(&spec);
    assert_kept("at 192.0.2.1");
    // A delete leaves this state if it is killed after marking the record and before it can undo the mark.
    lab.edit_record(&id, "state", "deleted");
    assert_refused(driver.expand(&id, GIB), Code::Aborted, "being deleted");
    assert_kept("in use by client.");
    drop(holder);

    lab.sh(&format!("rbd snap create {spec}@by-hand"));
    assert_kept("by-hand");
    lab.sh(&format!("rbd snap rm {spec}@by-hand; rbd group create {pool}/g; rbd group image add {pool}/g {spec}"));
    assert_kept("group \"g\"");
    lab.sh(&format!("rbd group rm {pool}/g"));

    driver.delete(&id).unwrap();
    driver.delete(&id).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn a_late_delete_spares_a_new_volume_of_the_same_name() {
    let lab = Lab::new();
    let driver = lab.driver();
    let old = driver.new_volume(lab.request("v", MIB, &[]));
    driver.delete(&old).unwrap();
    let new = driver.new_volume(lab.request("v", MIB, &[]));
    assert!(old != new && image_of(&old) == image_of(&new));

    driver.delete(&old).unwrap();
    assert_refused(driver.expand(&old, GIB), Code::NotFound, "does not exist");
    assert_refused(driver.stage(&old, &lab.spot("a"), &filesystem("")), Code::NotFound, "does not exist");
    assert_eq!(lab.record(&new)["state"], "live");
}

#[test]
fn a_new_process_purges_its_own_trash_and_nobody_elses() {
    let lab = Lab::alone(&[]);
    let (pool, driver) = (&lab.pool, lab.driver());
    let [kept, deleted, half_purged, half_moved] =
        ["kept", "deleted", "half-purged", "half-moved"].map(|name| driver.new_volume(lab.request(name, MIB, &[])));
    drop(driver);
    let image_id = |id| lab.image_info(id)["id"].as_str().unwrap().to_owned();
    let (kept_id, half_purged_id, half_moved_id) = (image_id(&kept), image_id(&half_purged), image_id(&half_moved));
    for id in [&deleted, &half_purged, &half_moved] {
        lab.edit_record(id, "state", "deleted");
    }
    lab.sh(&format!(
        "rbd create --size 1 {pool}/foreign; for image in $(rbd ls {pool}); do rbd trash mv {pool}/$image; done"
    ));
    lab.sh(&format!("rados -p {pool} rm rbd_header.{half_purged_id}"));
    mark_as_moving(&lab, &half_moved_id);

    let driver = lab.driver();
    let trash = || lab.sh(&format!("rbd trash ls {pool}"));
    eventually("three images are purged", || trash().lines().count() == 2);
    driver.delete(&kept).unwrap();
    lab.sh(&format!("rbd trash restore {pool}/{kept_id}"));
    assert!(trash().ends_with("foreign"));
    assert_eq!(driver.expand(&kept, 2 * MIB).unwrap(), 2 * MIB);
}

#[test]
fn a_trash_move_that_was_cut_short_is_finished() {
    let lab = Lab::alone(&[]);
    let (pool, id) = (&lab.pool, lab.driver().new_volume(lab.request("v", MIB, &[])));
    let (name, image_id, saved) =
        (image_of(&id), lab.image_info(&id)["id"].as_str().unwrap().to_owned(), lab.path("directory"));
    lab.edit_record(&id, "state", "deleted");
    // Put the image in the trash and remove its ID object, but leave its entries in `rbd_directory`.
    lab.sh(&format!(
        "keys='name_{name} id_{image_id}'
         for key in $keys; do rados -p {pool} getomapval rbd_directory $key {saved:?}.$key; done
         rbd trash mv {pool}/{name}
         for key in $keys; do rados -p {pool} setomapval rbd_directory $key <{saved:?}.$key; done"
    ));
    mark_as_moving(&lab, &image_id);
    let driver = lab.driver();
    driver.delete(&id).unwrap();
    lab.assert_pool_empties();
}

/// Sets the state of the image's trash entry to "moving". The state is the last byte of the entry.
fn mark_as_moving(lab: &Lab, image_id: &str) {
    let (pool, entry) = (&lab.pool, lab.path("entry"));
    lab.sh(&format!(
        r"rados -p {pool} getomapval rbd_trash id_{image_id} {entry:?}
          {{ head -c -1 {entry:?}; printf '\1'; }} | rados -p {pool} setomapval rbd_trash id_{image_id}"
    ));
}

#[test]
fn a_clone_made_by_hand_outlives_its_parent() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = filled_volume(&lab, &driver, "v", "ext4");
    let (spec, clone) = (lab.spec(&id), format!("{}/clone", lab.pool));
    lab.sh(&format!("rbd snap create {spec}@s; rbd clone {spec}@s {clone}; rbd snap rm {spec}@s"));
    let checksum = lab.checksum(&spec);

    driver.delete(&id).unwrap();
    driver.await_point("purge.waits_for_clones");
    assert_eq!(lab.checksum(&clone), checksum);
    lab.sh(&format!("rbd rm --no-progress {clone}"));
    let _restarted = lab.driver();
    lab.assert_pool_empties();
}

#[test]
fn a_full_pool_refuses_creates_and_lets_deletes_through() {
    let lab = Lab::alone(&["mgr"]);
    lab.sh("rados -p rbd rm rbd_trash || true");
    let driver = lab.driver();
    let id = filled_volume(&lab, &driver, "v", "ext4");
    let plain = driver.new_volume(lab.request("no object map", 256 * MIB, &[("imageFeatures", "layering")]));
    lab.mark(&plain, 1);
    lab.sh("ceph osd pool set-quota rbd max_objects 1");
    eventually("the pool is full", || lab.sh("ceph osd pool ls detail").contains("full_quota"));
    assert_refused(driver.create(lab.request("w", MIB, &[])), Code::ResourceExhausted, "quota");
    driver.delete(&id).and(driver.delete(&plain)).unwrap();
    lab.assert_pool_empties();
}

/// Cloning opens the source image for a moment, and so does purging a clone.
#[test]
fn an_image_that_another_controller_has_open_gives_a_retryable_error() {
    let lab = Lab::new();
    let (driver, ext4) = (lab.driver(), filesystem("ext4"));
    let source = driver.new_volume(lab.request("source", 16 * MIB, &[]));
    let (spec, spot) = (lab.spec(&source), lab.spot("source"));
    let other = lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", "snapshot.remove_opened"));
    std::thread::scope(|scope| {
        let cloning = scope.spawn(|| other.create(lab.copy_request("clone", 16 * MIB, &source)));
        eventually("the clone pauses", || other.is_paused());
        assert!(lab.sh(&format!("rbd status {spec}")).contains("watcher="));
        let answer = driver.stage(&source, &spot, &ext4);
        other.signal(rustix::process::Signal::CONT);
        cloning.join().unwrap().unwrap();
        assert_refused(answer, Code::Aborted, "another process of the driver");
    });
    retry(|| driver.delete(&source));
}

#[test]
fn the_watch_of_a_dead_client_delays_a_delete_with_a_retryable_error() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.cluster.hold(&lab.spec(&id)).kill();
    // On a slow machine the watch may be gone already.
    retry(|| driver.delete(&id));
}
