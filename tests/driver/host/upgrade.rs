//! This version opens everything that the earlier releases have stored.

mod locks;
mod rolling;

use rustix::process::Signal;
use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

#[test]
fn volumes_snapshots_and_groups_of_0_1_open_whole() {
    volumes_snapshots_and_groups_open_whole(Release::V0_1);
}

#[test]
fn volumes_snapshots_and_groups_of_0_2_open_whole() {
    volumes_snapshots_and_groups_open_whole(Release::V0_2);
}

fn volumes_snapshots_and_groups_open_whole(release: Release) {
    let lab = Lab::alone(&[]);
    let old = release.driver(&lab, &[]);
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
    let group_class = if release == Release::V0_1 { &[][..] } else { &[("groupConsistency", "perVolume")] };
    let group = old.create_group_with(&lab, "group", &[&pair[0], &pair[1]], group_class).unwrap();
    old.enable(&ReplicationTarget::new(&group, "dr", &[])).unwrap();
    old.delete(&entombed).and(old.delete(&retained)).unwrap();
    let listings = |driver: &Driver| {
        (driver.call(ListVolumesRequest::default()).unwrap(), driver.call(ListSnapshotsRequest::default()).unwrap())
    };
    let mut before = listings(&old);
    // Only release 0.1 lists the group of a member snapshot, so the comparison leaves that field out.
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
    // Cloning shows that this version can unwrap the source's key.
    let parameters = lab.request("", 0, &encrypted("m")).parameters;
    volumes.push((new.new_volume(CreateVolumeRequest { parameters, ..lab.copy_request("copy", 0, &secret) }), 4));
    volumes.push((secret, 4));
    lab.ask(&["undelete", &retained]);
    lab.end_retention(&retained);

    new.disable(&ReplicationTarget::new(&group, "dr", &[]))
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
fn an_attachment_record_that_0_1_has_left_behind_fences_nobody() {
    let lab = Lab::alone(&[]);
    let old = Release::V0_1.driver(&lab, &["--nodeid=old"]);
    let (id, spot, raw) = (old.new_volume(lab.request("v", MIB, &[])), lab.spot("a"), block(Mode::SingleNodeWriter));
    old.stage(&id, &spot, &raw).and(old.unstage(&id, &spot)).unwrap();
    assert!(lab.sh(&format!("rbd image-meta get {} .rbd-csi/nodes", lab.spec(&id))).contains(r#""fenceable":false"#));
    drop(old);
    lab.driver().delete(&id).unwrap();
    assert_eq!(lab.sh("ceph osd blocklist ls"), "");
}

#[test]
fn keys_that_earlier_releases_rotated_in_vault_still_open_their_volumes_and_are_deleted_with_them() {
    for release in [Release::V0_1, Release::V0_2] {
        let lab = Lab::new();
        let Some(vault) = Vault::for_lab(&lab) else { return };
        lab.write_kms(&json!({"v": vault.entry("vault")}));
        let (old, request) = (release.driver(&lab, &[]), lab.request("v", MIB, &encrypted("v")));
        let id = old.new_volume(request.clone());
        let spot = luks::stage_header_only(&lab, &old, &vault, &id, luks::LUKS2);
        let snapshot = old.snapshot("before the rotation", &id).unwrap();
        old.rotate(&id).unwrap();
        old.take_down(&id, &spot);
        drop(old);

        let new = lab.driver();
        let copies = [&id, &snapshot].map(|source| {
            let parameters = request.parameters.clone();
            new.new_volume(CreateVolumeRequest { parameters, ..lab.copy_request(source, 0, source) })
        });
        for id in copies.iter().chain([&id]) {
            assert!(luks::unlocks(&lab, &vault, id), "{release:?}: {id}");
            retry(|| new.delete(id));
        }
        retry(|| new.delete_snapshot(&snapshot));
        eventually("Vault has no key left", || vault.names().is_empty());
    }
}

/// Creates a volume whose first byte is 2, with a snapshot whose first byte is 1. Returns both IDs.
fn volume_with_snapshot(lab: &Lab, driver: &Driver, name: &str, class: &[(&str, &str)]) -> (String, String) {
    let id = driver.new_volume(lab.request(name, MIB, class));
    lab.mark(&id, 1);
    let snapshot = driver.snapshot(name, &id).unwrap();
    lab.mark(&id, 2);
    (id, snapshot)
}

/// Stages the volume and returns the first byte that a workload reads. This works in whichever pool the volume is.
#[track_caller]
fn staged_byte(lab: &Lab, driver: &Driver, id: &str) -> u8 {
    let spot = lab.spot(image_of(id));
    retry(|| driver.stage(id, &spot, &block(Mode::SingleNodeWriter)));
    let byte = read_device(spot.staging.join(id), 0, 512)[0];
    driver.take_down(id, &spot);
    byte
}

#[track_caller]
fn restored_byte(lab: &Lab, driver: &Driver, snapshot: &str) -> u8 {
    let id = retry(|| driver.create(lab.copy_request(snapshot, 0, snapshot))).volume_id;
    let byte = lab.first_byte(&id);
    retry(|| driver.delete(&id));
    byte
}

#[test]
fn volumes_that_0_2_has_moved_or_reverted_open_whole() {
    let (lab, release) = (Lab::alone(&[]), Release::V0_2);
    let (old, target) = (release.driver(&lab, &[]), lab.new_pool("target"));
    let [moved, with_data_pool, deleted, reverted] =
        ["moved", "with a data pool", "deleted", "reverted"].map(|name| volume_with_snapshot(&lab, &old, name, &[]));
    let retained = old.new_volume(lab.request("retained", MIB, &[("retention", "1h")]));
    lab.mark(&retained, 3);
    for id in [&moved.0, &deleted.0, &retained] {
        release.ask(&lab, &["move", id, "--pool", &target]);
    }
    release.ask(&lab, &["move", &with_data_pool.0, "--data-pool", &target]);
    let undo = release.ask(&lab, &["revert", &reverted.0, "--to", &reverted.1])["undo"].take();
    retry(|| old.delete(&deleted.0).and(old.delete(&retained)));
    assert!(old.stop(Signal::TERM).success());

    let new = lab.driver();
    assert_eq!(new.new_volume(lab.request("moved", MIB, &[])), moved.0);
    assert!(new.spec_of(&moved.0).starts_with(&target));
    assert_eq!(staged_byte(&lab, &new, &reverted.0), 1);
    lab.ask(&["revert", &reverted.0, "--to", undo.as_str().unwrap()]);
    for (id, _) in [&moved, &with_data_pool, &reverted] {
        assert_eq!(staged_byte(&lab, &new, id), 2, "{id}");
    }
    for (id, snapshot) in [&moved, &with_data_pool, &reverted, &deleted] {
        assert_eq!(restored_byte(&lab, &new, snapshot), 1, "{snapshot}");
        retry(|| new.delete(id).and(new.delete_snapshot(snapshot)));
    }
    lab.ask(&["undelete", &retained]);
    assert_eq!(staged_byte(&lab, &new, &retained), 3);
    assert_eq!(lab.sh(&format!("rbd ls rbd; rbd ls {target}")), image_of(&retained));
}

#[test]
fn images_that_0_2_has_imported_open_whole() {
    let (lab, release) = (Lab::alone(&[]), Release::V0_2);
    let (old, file) = (release.driver(&lab, &[]), lab.path("backup"));
    let import = |arguments: &[&str]| release.ask(&lab, arguments)["id"].as_str().unwrap().to_owned();
    lab.sh("rbd create --size 1M foreign");
    lab.mark("foreign", 3);
    let foreign = import(&["import", "rbd/foreign"]);

    // The backup is restored twice. One copy becomes a new volume, and the other copy takes over the ID of the lost
    // volume.
    let (lost, snapshot) = volume_with_snapshot(&lab, &old, "lost", &[]);
    let spec = lab.spec(&lost);
    lab.sh(&format!(
        "rbd export --export-format 2 {spec} {file:?}; rbd snap purge {spec}; rbd rm {spec}
         for name in copy restored; do rbd import --export-format 2 {file:?} rbd/$name; done"
    ));
    let copy = import(&["import", "rbd/copy"]);
    assert_eq!(import(&["import", "rbd/restored", "--id", &lost]), lost);
    let copied_snapshot = release.ask(&lab, &["inspect", &copy])["volume"]["snapshots"][0]["id"].take();
    assert!(old.stop(Signal::TERM).success());

    let new = lab.driver();
    assert_eq!(new.call(ListVolumesRequest::default()).unwrap().entries.len(), 3);
    for (id, byte) in [(&foreign, 3), (&copy, 2), (&lost, 2)] {
        assert_eq!(staged_byte(&lab, &new, id), byte, "{id}");
        retry(|| new.delete(id));
    }
    for snapshot in [&snapshot, copied_snapshot.as_str().unwrap()] {
        assert_eq!(restored_byte(&lab, &new, snapshot), 1, "{snapshot}");
        retry(|| new.delete_snapshot(snapshot));
    }
    lab.assert_pool_empties();
}

#[test]
fn a_volume_that_0_1_has_imported_under_the_id_of_an_adopted_volume_can_be_deleted() {
    let lab = Lab::alone(&[]);
    let adopted = CephCsi::imitation(&lab).volume("adopted", MIB, &[], None);
    lab.driver().modify(&adopted.id, &[("maxReadIops", "100")]).unwrap();
    let id = lab.record(&adopted.image)["id"].as_str().unwrap().to_owned();
    // The image is restored without its metadata, and ceph-csi's journal is lost.
    let image = &adopted.image;
    lab.sh(&format!(
        "rbd rm --no-progress {image}; rados -p rbd ls | grep '^csi' | xargs rados -p rbd rm; rbd create --size 1M {image}"
    ));
    lab.mark(image, 7);
    Release::V0_1.ask(&lab, &["import", &format!("rbd/{image}"), "--id", &id]);

    let new = lab.driver();
    let snapshot = retry(|| new.snapshot("s", &id));
    retry(|| new.delete(&id));
    assert_eq!(restored_byte(&lab, &new, &snapshot), 7);
    retry(|| new.delete_snapshot(&snapshot));
    lab.assert_pool_empties();
}

#[test]
fn moves_and_reverts_that_0_2_has_left_unfinished_are_finished() {
    let (lab, release) = (Lab::alone(&[]), Release::V0_2);
    let (old, target) = (release.driver(&lab, &[]), lab.new_pool("target"));
    let points = ["move.copy", "move.decide", "move.decided", "move.landed"];
    let moving = points.map(|point| volume_with_snapshot(&lab, &old, point, &[]));
    let (reverting, revert_to) = volume_with_snapshot(&lab, &old, "reverting", &[]);
    assert!(old.stop(Signal::TERM).success());
    for (point, (id, _)) in points.iter().zip(&moving) {
        release.kill_command_at(&lab, point, &["move", id, "--pool", &target]);
    }
    let revert = ["revert", &reverting, "--to", &revert_to];
    release.kill_command_at(&lab, "revert.write", &revert);

    let new = lab.driver();
    in_parallel(points.len(), |index| {
        let (id, snapshot) = &moving[index];
        assert_eq!(staged_byte(&lab, &new, id), 2, "{}", points[index]);
        lab.ask_until_done(&["move", id, "--pool", &target]);
        assert!(new.spec_of(id).starts_with(&target));
        assert_eq!((staged_byte(&lab, &new, id), restored_byte(&lab, &new, snapshot)), (2, 1), "{}", points[index]);
        retry(|| new.delete(id).and(new.delete_snapshot(snapshot)));
    });
    let staged = new.stage(&reverting, &lab.spot("reverting"), &block(Mode::SingleNodeWriter));
    assert_refused(staged, Code::Aborted, "is being reverted");
    let undo = lab.ask_until_done(&revert)["undo"].take();
    assert_eq!(staged_byte(&lab, &new, &reverting), 1);
    lab.ask_until_done(&["revert", &reverting, "--to", undo.as_str().unwrap()]);
    assert_eq!(staged_byte(&lab, &new, &reverting), 2);
    retry(|| new.delete(&reverting).and(new.delete_snapshot(&revert_to)));
    lab.assert_pool_empties();
    eventually("the target pool is empty", || lab.cluster.objects(&target).is_empty());
}
