use crate::support::csi::*;
use crate::support::*;

#[test]
fn a_group_snapshot_outlives_its_volumes_and_goes_as_a_whole() {
    let lab = Lab::alone(&[]);
    let (driver, other) = (lab.driver(), lab.new_pool("other"));
    let ids = [
        driver.new_volume(lab.request("a", 8 * MIB, &[])),
        driver.new_volume(lab.request("b", MIB, &[("pool", &other)])),
    ];
    lab.fill(&ids[0], 5 * MIB);
    let (checksum, group) = (lab.checksum(&lab.spec(&ids[0])), driver.group_snapshot("g", &ids).unwrap());
    assert_eq!(lab.driver().group_snapshot("g", &[ids[1].clone(), ids[0].clone()]).unwrap(), group);
    let (second, member) = (driver.group_snapshot("second", &ids[..1]).unwrap(), member_of(&group, &ids[0]));
    assert_refused(
        driver.group_snapshot("second", &[ids[0].clone(), driver.new_volume(lab.request("c", MIB, &[]))]),
        Code::AlreadyExists,
        "other volumes",
    );
    driver.delete(&driver.new_volume(lab.request("c", MIB, &[]))).unwrap();
    assert_refused(driver.delete_snapshot(member), Code::InvalidArgument, &group.group_snapshot_id);
    let partial = VolumeGroupSnapshot { snapshots: group.snapshots[..1].to_vec(), ..group.clone() };
    assert_refused(driver.delete_group_snapshot(&partial), Code::InvalidArgument, "members");

    ids.iter().for_each(|id| driver.delete(id).unwrap());
    let get = || {
        driver.call(GetVolumeGroupSnapshotRequest {
            group_snapshot_id: group.group_snapshot_id.clone(),
            ..Default::default()
        })
    };
    assert_eq!(get().unwrap().group_snapshot.unwrap(), group);
    let restored = driver.new_volume(lab.copy_request("restored", 0, member));
    announce(&format!("a group's member is restored by {}", if lab.depth(&restored) == 0 { "copy" } else { "clone" }));
    [&group, &second, &group].into_iter().for_each(|group| driver.delete_group_snapshot(group).unwrap());
    assert_refused(get(), Code::NotFound, "does not exist");
    assert_eq!(lab.checksum(&lab.spec(&restored)), checksum);
    driver.delete(&restored).unwrap();
    lab.assert_pool_empties();
    eventually("the other pool is empty", || lab.cluster.objects(&other).is_empty());
}

#[test]
fn volumes_whose_writes_cannot_be_held_back_are_refused() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let ids = ["a", "b"].map(|name| driver.new_volume(lab.request(name, MIB, &[("imageFeatures", "layering")])));
    let holder = lab.cluster.hold(&lab.spec(&ids[0]));
    assert_refused(driver.group_snapshot("g", &ids), Code::FailedPrecondition, "exclusive-lock");
    drop(holder);
    driver.delete_group_snapshot(&driver.group_snapshot("g", &ids).unwrap()).unwrap();
    ids.iter().for_each(|id| driver.delete(id).unwrap());
    lab.assert_pool_empties();
}

#[test]
fn a_killed_group_snapshot_is_redone_or_cleared_by_a_delete() {
    let lab = Lab::alone(&[]);
    in_parallel(2, |index| {
        let (driver, name) = (lab.driver(), format!("g{index}"));
        let ids = ["a", "b"].map(|volume| driver.new_volume(lab.request(&format!("{volume}{index}"), MIB, &[])));
        lab.driver().kill_at("snapshotting group", |driver| drop(driver.group_snapshot(&name, &ids)));
        if index == 0 {
            driver.delete_group_snapshot(&retry(|| driver.group_snapshot(&name, &ids))).unwrap();
        }
        ids.iter().for_each(|id| retry(|| driver.delete(id)));
    });
    let _driver = lab.driver();
    lab.assert_pool_empties();
}

#[test]
fn a_killed_copy_goes_on_where_it_was() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    // Without layering, a snapshot is copied on every version of Ceph.
    let id = driver.new_volume(lab.request("v", 800 * MIB, &[("imageFeatures", "deep-flatten")]));
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    (0..80).for_each(|index| write_device(&spot.target, index * 10 * MIB, &pattern(index as u8)).unwrap());
    driver.take_down(&id, &spot);
    let mut request = lab.copy_request("copy", 0, &driver.snapshot("s", &id).unwrap());
    request.parameters.insert("imageFeatures".into(), "layering".into());

    lab.driver().kill_at("at 256 of", |driver| assert!(driver.create(request.clone()).is_err()));
    let copy = retry(|| driver.create(request.clone())).volume_id;
    assert!(!driver.log().contains("at 0 of") && driver.log().contains("at 768 of"));
    assert_eq!(lab.checksum(&lab.spec(&copy)), lab.checksum(&lab.spec(&id)));
}
