//! What the last release has made is served by this one, and the two can run side by side.

use rustix::process::Signal;
use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

#[test]
fn all_that_the_last_release_has_stored_opens_whole() {
    let lab = Lab::alone(&[]);
    let old = Release::V0_1.driver(&lab, &[]);
    lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}}));
    lab.sh("rbd mirror pool enable rbd image");
    let request = |name: &str, class: &[(&str, &str)]| {
        lab.request(
            name,
            MIB,
            &[class, &[("csi.storage.k8s.io/pvc/name", name), ("csi.storage.k8s.io/pvc/namespace", "team")]].concat(),
        )
    };
    let filled = |name: &str, class: &[(&str, &str)], byte| {
        let id = old.new_volume(request(name, class));
        lab.mark(&id, byte);
        id
    };
    let [plain, entombed, retained, secret] = [
        filled("plain", &[("maxIops", "500")], 1),
        filled("entombed", &[], 2),
        filled("retained", &[("retention", "1h")], 3),
        filled("secret", &encrypted("m"), 4),
    ];
    let pair = [filled("left", &[], 5), filled("right", &[], 6)];
    let snapshots = [(&plain, 1), (&entombed, 2)].map(|(id, byte)| (old.snapshot(id, id).unwrap(), byte));
    let clone = old.new_volume(lab.copy_request("clone", 0, &plain));
    let group_snapshot = old.group_snapshot("both", &pair).unwrap();
    let group = old.create_group_with(&lab, "group", &[&pair[0], &pair[1]], &[]).unwrap();
    old.enable(&Subject::new(&group, "dr", &[])).unwrap();
    old.delete(&entombed).and(old.delete(&retained)).unwrap();
    let listings = |driver: &Driver| {
        (driver.call(ListVolumesRequest::default()).unwrap(), driver.call(ListSnapshotsRequest::default()).unwrap())
    };
    let mut before = listings(&old);
    // A listing no longer names a member's group.
    before.1.entries.iter_mut().flat_map(|entry| &mut entry.snapshot).for_each(|found| found.group_snapshot_id.clear());
    assert_eq!((before.0.entries.len(), before.1.entries.len()), (5, 4));
    assert!(old.stop(Signal::TERM).success());

    let new = lab.driver();
    assert_eq!(listings(&new), before);
    assert_eq!(new.new_volume(request("plain", &[("maxIops", "500")])), plain);
    assert_eq!(new.group_snapshot("both", &pair).unwrap(), group_snapshot);
    assert_eq!(new.set_members(&group, &[&pair[0], &pair[1]]).unwrap(), pair);
    let member = (member_of(&group_snapshot, &pair[1]).to_owned(), 6);
    let mut volumes = vec![(plain, 1), (clone, 1), (retained.clone(), 3), (pair[0].clone(), 5), (pair[1].clone(), 6)];
    for (snapshot, byte) in snapshots.iter().chain([&member]) {
        volumes.push((new.new_volume(lab.copy_request(snapshot, 0, snapshot)), *byte));
    }
    // A copy needs its source's key unwrapped.
    let parameters = lab.request("", 0, &encrypted("m")).parameters;
    volumes.push((new.new_volume(CreateVolumeRequest { parameters, ..lab.copy_request("copy", 0, &secret) }), 4));
    volumes.push((secret, 4));
    lab.ask(&["undelete", &retained]);
    lab.end_retention(&retained);

    new.disable(&Subject::new(&group, "dr", &[]))
        .and(new.set_members(&group, &[]))
        .and(new.delete_group(&group))
        .unwrap();
    new.delete_group_snapshot(&group_snapshot).unwrap();
    for (id, byte) in volumes {
        assert_eq!(lab.first_byte(&id), byte);
        retry(|| new.delete(&id));
    }
    snapshots.iter().for_each(|(id, _)| retry(|| new.delete_snapshot(id)));
    lab.assert_pool_empties();
}

#[test]
fn the_two_releases_take_turns_and_serve_each_others_volumes() {
    let lab = Lab::alone(&[]);
    let old = Release::LAST.driver(&lab, &["--nodeid=old"]);
    let (drivers, spots) =
        ([old, lab.driver_with(|command| _ = command.arg("--nodeid=new"))], ["old", "new"].map(|name| lab.spot(name)));
    let raw = block(Mode::SingleNodeWriter);
    fn on_both<T: Send + PartialEq + std::fmt::Debug>(
        drivers: &[Driver; 2],
        call: impl Fn(&Driver) -> Answer<T> + Sync,
    ) -> T {
        let mut answers = in_parallel(2, |index| retry(|| call(&drivers[index])));
        assert_eq!(answers[0], answers[1]);
        answers.remove(0)
    }
    for round in 0..rounds(4, 20) {
        let (first, second) = (round % 2, 1 - round % 2);
        let id = on_both(&drivers, |driver| driver.create(lab.request("v", MIB, &[]))).volume_id;
        drivers[first].stage(&id, &spots[first], &raw).unwrap();
        write_device(spots[first].staging.join(&id), 0, &pattern(7)).unwrap();
        assert_refused(drivers[second].stage(&id, &spots[second], &raw), Code::FailedPrecondition, "in use");
        assert_refused(drivers[second].delete(&id), Code::FailedPrecondition, "in use");
        let snapshot = on_both(&drivers, |driver| driver.snapshot("s", &id));
        drivers[first].take_down(&id, &spots[first]);
        on_both(&drivers, |driver| driver.delete(&id));

        let restored = on_both(&drivers, |driver| driver.create(lab.copy_request("restored", 0, &snapshot))).volume_id;
        on_both(&drivers, |driver| driver.delete_snapshot(&snapshot));
        assert_eq!(lab.first_byte(&restored), 7);
        on_both(&drivers, |driver| driver.delete(&restored));
    }
    lab.assert_pool_empties();
    assert_eq!(lab.sh("ceph osd blocklist ls"), "");
}

#[test]
fn the_last_release_never_takes_a_paused_processs_lock() {
    let lab = Lab::alone(&[]);
    let old = Release::V0_1.driver(&lab, &[]);
    let id = old.new_volume(lab.request("v", MIB, &[]));
    let sleeper = lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", "delete.trash"));
    std::thread::scope(|scope| {
        let deleting = scope.spawn(|| sleeper.delete(&id));
        eventually("it is about to move the image", || sleeper.is_paused());
        // It waits for longer than a lease.
        let refusal = old.create(lab.request("v", MIB, &[]));
        sleeper.signal(Signal::CONT);
        assert_refused(refusal, Code::Aborted, "another process");
        deleting.join().unwrap().unwrap();
    });
    lab.assert_pool_empties();
}

#[test]
fn a_note_that_the_last_release_has_left_behind_fences_nobody() {
    let lab = Lab::alone(&[]);
    let old = Release::V0_1.driver(&lab, &["--nodeid=old"]);
    let (id, spot, raw) = (old.new_volume(lab.request("v", MIB, &[])), lab.spot("a"), block(Mode::SingleNodeWriter));
    old.stage(&id, &spot, &raw).and(old.unstage(&id, &spot)).unwrap();
    assert!(lab.sh(&format!("rbd image-meta get {} .rbd-csi/nodes", lab.spec(&id))).contains(r#""fenceable":false"#));
    lab.driver().delete(&id).unwrap();
    assert_eq!(lab.sh("ceph osd blocklist ls"), "");
}
