//! Tests of long chains of clones, of the limits on snapshots, and of flattening in the background.

use crate::support::*;

fn snapshot_count(lab: &Lab, id: &str) -> usize {
    lab.sh(&format!("rbd snap ls --all --format json {} | jq length", lab.spec(id))).parse().unwrap()
}

#[test]
fn a_long_clone_chain_is_kept_shallow_and_keeps_its_data() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let mut id = driver.new_volume(lab.request("0", 4 * MIB, &[]));
    lab.fill(&id, MIB);
    let checksum = lab.checksum(&lab.spec(&id));
    for link in 1..=24 {
        let snapshot = (link % 2 == 0).then(|| driver.snapshot(&link.to_string(), &id).unwrap());
        let next =
            retry(|| driver.create(lab.copy_request(&link.to_string(), 0, snapshot.as_ref().unwrap_or(&id)))).volume_id;
        snapshot.inspect(|snapshot| retry(|| driver.delete_snapshot(snapshot)));
        retry(|| driver.delete(&id));
        id = next;
        assert!(link > 4 || driver.times_at("flatten.begin") == 0, "a shallow clone was copied");
    }
    eventually("the flattens are done", || {
        !lab.sh(&format!("rados -p {} listxattr rbd_directory", lab.pool)).contains("flatten")
    });
    assert!(lab.depth(&id) <= 8);
    assert_eq!(lab.checksum(&lab.spec(&id)), checksum);
    driver.delete(&id).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn a_volume_stays_under_its_snapshot_limit_however_often_it_is_restored() {
    let (lab, count) = (Lab::alone(&[]), rounds(50, 600));
    // With 600 restores, these limits are the defaults.
    let (soft, hard) = (count * 5 / 12, count * 3 / 4);
    let limits = [format!("--minsnapshotsonimage={soft}"), format!("--maxsnapshotsonimage={hard}")];
    let driver = lab.driver_with(|command| _ = command.arg("--v=0").args(&limits));
    let id = driver.new_volume(lab.request("golden", MIB, &[("imageFeatures", "layering")]));
    lab.fill(&id, 65536);
    let restore = |round: usize| {
        let snapshot = retry(|| driver.snapshot(&round.to_string(), &id));
        let restored = retry(|| driver.create(lab.copy_request(&round.to_string(), 0, &snapshot))).volume_id;
        retry(|| driver.delete_snapshot(&snapshot));
        assert!(round % 50 != 49 || snapshot_count(&lab, &id) <= hard + 1);
        restored
    };
    let restores: Vec<String> = (0..count).map(restore).collect();
    for restored in [&restores[0], &restores[count - 1]] {
        assert_eq!(lab.checksum(&lab.spec(restored)), lab.checksum(&lab.spec(&id)));
    }
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_volume_can_have_five_hundred_snapshots_and_no_more() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver_with(|command| _ = command.arg("--v=0"));
    let id = driver.new_volume(lab.request("v", MIB, &[("imageFeatures", "layering")]));
    let snapshots: Vec<String> = (0..500).map(|index| driver.snapshot(&index.to_string(), &id).unwrap()).collect();
    assert_refused(driver.snapshot("one more", &id), Code::ResourceExhausted, "500 snapshots");
    driver.new_volume(lab.copy_request("clone", 0, &id));
    driver.delete_snapshot(&snapshots[0]).unwrap();
    retry(|| driver.snapshot("one more", &id));
}

#[test]
fn a_killed_flatten_is_finished_by_a_new_process() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver_with(|command| _ = command.args(["--rbdsoftmaxclonedepth=1", "--rbdhardmaxclonedepth=1"]));
    let golden = driver.new_volume(lab.request("golden", 64 * MIB, &[("imageFeatures", "layering")]));
    lab.fill(&golden, 64 * MIB);
    let id = driver.new_volume(lab.copy_request("clone", 0, &golden));
    driver.kill_at("flatten.begin", |driver| {
        assert!(driver.create(lab.copy_request("deep", 0, &id)).is_err());
        driver.await_point("flatten.begin");
    });
    assert_eq!(lab.depth(&id), 1);

    let _driver = lab.driver();
    eventually("the clone has no parent", || lab.image_info(&id)["parent"].is_null());
    assert_eq!(lab.checksum(&lab.spec(&id)), lab.checksum(&lab.spec(&golden)));
}

#[test]
fn a_flatten_that_was_killed_after_detaching_from_its_parent_is_finished() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let golden = driver.new_volume(lab.request("golden", 4 * MIB, &[]));
    lab.fill(&golden, MIB);
    let id = driver.new_volume(lab.copy_request("clone", 0, &golden));
    let (image, link) = (lab.image_info(&id)["id"].as_str().unwrap().to_owned(), lab.path("link"));
    drop(driver);
    lab.sh(&format!(
        "rados -p rbd getomapval rbd_header.{image} parent {link:?}; rbd flatten --no-progress {}
         rados -p rbd setomapval rbd_header.{image} parent <{link:?}; rados -p rbd setxattr rbd_directory rbd-csi.flatten.{image} queued",
        lab.spec(&id)
    ));
    let _driver = lab.driver();
    eventually("the queue is empty", || lab.sh("rados -p rbd listxattr rbd_directory").is_empty());
    assert_eq!(lab.checksum(&lab.spec(&id)), lab.checksum(&lab.spec(&golden)));
}
