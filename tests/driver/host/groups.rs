//! Tests of group snapshots, and of restores that copy the data.

use crate::support::csi::*;
use crate::support::*;

#[test]
fn a_group_snapshot_outlives_its_volumes_and_is_deleted_as_a_whole() {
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
fn a_group_snapshot_is_refused_if_the_writes_to_a_volume_cannot_be_paused() {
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
        lab.driver().kill_at("group_snapshot.take", |driver| drop(driver.group_snapshot(&name, &ids)));
        if index == 0 {
            driver.delete_group_snapshot(&retry(|| driver.group_snapshot(&name, &ids))).unwrap();
        }
        ids.iter().for_each(|id| retry(|| driver.delete(id)));
    });
    let _driver = lab.driver();
    lab.assert_pool_empties();
}

#[test]
fn a_killed_restore_by_copying_resumes_where_it_stopped() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    // Without the layering feature, a restore copies the data on every version of Ceph.
    let id = driver.new_volume(lab.request("v", 800 * MIB, &[("imageFeatures", "deep-flatten")]));
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    (0..80).for_each(|index| write_device(&spot.target, index * 10 * MIB, &pattern(index as u8)).unwrap());
    driver.take_down(&id, &spot);
    let mut request = lab.copy_request("copy", 0, &driver.snapshot("s", &id).unwrap());
    request.parameters.insert("imageFeatures".into(), "layering".into());

    lab.driver().kill_at("restore.copy_at_256", |driver| assert!(driver.create(request.clone()).is_err()));
    let copy = retry(|| driver.create(request.clone())).volume_id;
    assert!(driver.times_at("restore.copy_at_0") == 0 && driver.times_at("restore.copy_at_768") > 0);
    assert_eq!(lab.checksum(&lab.spec(&copy)), lab.checksum(&lab.spec(&id)));
}

#[test]
fn deleting_the_last_member_removes_the_group_snapshot_after_a_kill_at_any_point() {
    let trial = Trial::new();
    trial.run(&[|Trial { lab, steady, .. }| {
        let mut members = Vec::new();
        for point in 1.. {
            let volumes = ["a", "b"].map(|name| steady.new_volume(lab.request(&format!("{name}{point}"), MIB, &[])));
            lab.mark(&volumes[1], 7);
            let group = steady.group_snapshot(&point.to_string(), &volumes).unwrap();
            let [first, last] = volumes.each_ref().map(|volume| member_of(&group, volume).to_owned());
            volumes.iter().for_each(|volume| steady.delete(volume).unwrap());
            assert_eq!(steady.get_snapshot(&first).unwrap().group_snapshot_id, "");
            steady.delete_snapshot(&first).unwrap();
            assert_refused(steady.get_snapshot(&first), Code::NotFound, "does not exist");
            if point == 1 {
                let restored = steady.new_volume(lab.copy_request("restored", 0, &last));
                assert_eq!(lab.first_byte(&restored), 7);
                steady.delete(&restored).unwrap();
            }
            let victim = lab.driver_with(|command| _ = command.env("RBD_CSI_KILL_AT", point.to_string()));
            let outcome = victim.delete_snapshot(&last);
            members.push(last);
            match outcome {
                Ok(()) => break,
                Err(status) => assert!(victim.has_killed_itself(), "{status}"),
            }
        }
        in_parallel(members.len(), |index| retry(|| steady.delete_snapshot(&members[index])));
        assert_eq!(lab.sh("rbd group ls"), "");
    }]);
}
