//! Snapshots keep their source and their time when they are moved or handed back.

use crate::support::csi::ListSnapshotsRequest;
use crate::support::*;

fn snapshots_of(driver: &Driver, volume: &str) -> Vec<String> {
    let request = ListSnapshotsRequest { source_volume_id: volume.to_owned(), ..Default::default() };
    let entries = retry(|| driver.call(request.clone())).entries;
    let mut ids: Vec<_> = entries.into_iter().map(|entry| entry.snapshot.unwrap().snapshot_id).collect();
    ids.sort();
    ids
}

#[test]
fn the_snapshots_that_ceph_csi_took_are_listed_by_their_source_after_a_move() {
    let lab = Lab::alone(&[]);
    let ceph_csi = CephCsi::imitation(&lab);
    let (driver, new_pool) = (lab.driver(), lab.new_pool("new"));
    let [volume, other] = ["v", "other"].map(|name| ceph_csi.volume(name, MIB, &[], None));
    let theirs = ceph_csi.snapshot("theirs", &volume).id;
    ceph_csi.snapshot("unrelated", &other);
    let ours = driver.snapshot("ours", &volume.id).unwrap();
    let expected = [theirs.clone(), ours.clone()];
    assert_eq!(snapshots_of(&driver, &volume.id), expected);

    for moved in [&volume, &other] {
        lab.ask_until_done(&["move", &moved.id, "--pool", &new_pool]);
    }
    assert_eq!(snapshots_of(&driver, &volume.id), expected);
    lab.delete_pool("rbd");
    assert_eq!(snapshots_of(&driver, &volume.id), expected);
    retry(|| driver.delete_snapshot(&ours).and(driver.delete(&volume.id)));
    assert_eq!(snapshots_of(&driver, &volume.id), [theirs]);
}

#[test]
fn the_snapshots_that_ceph_csi_took_are_listed_by_their_source_when_the_volume_has_no_journal_entry() {
    let lab = Lab::new();
    let ceph_csi = CephCsi::imitation(&lab);
    let driver = lab.driver_with(|command| _ = command.arg("--retention=1h"));
    let volume = ceph_csi.volume("v", MIB, &[], None);
    let theirs = ceph_csi.snapshot("theirs", &volume).id;
    let expected = [theirs, driver.snapshot("ours", &volume.id).unwrap()];

    // The delete removes the journal entry, and keeps the image for the snapshot that this driver took.
    retry(|| driver.delete(&volume.id));
    assert_eq!(snapshots_of(&driver, &volume.id), expected);
    lab.ask_until_done(&["undelete", &volume.id]);
    assert_eq!(snapshots_of(&driver, &volume.id), expected);
}

#[test]
fn a_snapshot_keeps_its_time_when_it_is_handed_back() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let taken = driver.get_snapshot(&driver.snapshot("s", &id).unwrap()).unwrap();

    lab.ask_until_done(&["hand-back", "--secret=ceph/user"]);
    let listed = driver.call(ListSnapshotsRequest::default()).unwrap().entries.remove(0).snapshot.unwrap();
    assert_ne!(listed.snapshot_id, taken.snapshot_id);
    assert_eq!(listed.creation_time, taken.creation_time);
}

#[test]
fn the_snapshots_of_a_volume_that_was_deleted_during_a_revert_can_be_moved_and_handed_back() {
    let mut lab = Lab::alone(&[]);
    let (driver, new_pool) = (lab.driver(), lab.new_pool("new"));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.mark(&id, 7);
    let snapshot = driver.snapshot("s", &id).unwrap();
    lab.mark(&id, 8);
    let mut revert = lab.start(&["revert", &id, "--to", &snapshot], &[("RBD_CSI_STOP_BEFORE", "revert.write")]);
    assert!(revert.is_interrupted());
    drop(revert);
    retry(|| driver.delete(&id));

    lab.ask_until_done(&["move", &id, "--pool", &new_pool]);
    lab.pool = new_pool;
    let restored = driver.new_volume(lab.copy_request("restored", 0, &snapshot));
    assert_eq!(lab.first_byte(&restored), 7);
    retry(|| driver.delete(&restored));
    let objects = lab.ask_until_done(&["hand-back", "--secret=ceph/user"]);
    assert!(objects["items"].as_array().unwrap().iter().any(|item| item["kind"] == "VolumeSnapshotContent"));
}
