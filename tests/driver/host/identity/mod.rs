//! A call acts only on an image that provably belongs to the caller, and answers OK only for work that it has done.

mod absence;
mod copies;
mod relocated_images;
mod repeated_deletes;

use serde_json::json;

use crate::support::*;

#[test]
fn a_pool_that_takes_over_a_name_is_used_at_once_for_new_volumes_only() {
    let lab = Lab::new();
    let (driver, pool, new) = (lab.driver(), &lab.pool, lab.new_pool("new"));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.sh(&format!("ceph osd pool rename {pool} {pool}-old; ceph osd pool rename {new} {pool}"));
    assert_eq!(driver.spec_of(&id), format!("{pool}-old/{}", image_of(&id)));
    let newer = driver.new_volume(lab.request("newer", MIB, &[]));
    assert_eq!(lab.sh(&format!("rbd ls {pool}")), image_of(&newer));
}

#[test]
fn a_create_with_the_same_name_never_gets_the_volume_of_another_owner() {
    let lab = Lab::new();
    let of = |team| {
        lab.request(
            "postgres",
            MIB,
            &[("csi.storage.k8s.io/pvc/name", "db"), ("csi.storage.k8s.io/pvc/namespace", team)],
        )
    };
    // With `--setmetadata=false`, the image's metadata has no owner names, so only the record shows who owns the
    // volume.
    let in_cluster =
        |name: &str| lab.driver_with(|command| _ = command.args(["--setmetadata=false", "--clustername", name]));
    let (driver, spot, raw) = (in_cluster("one"), lab.spot("a"), block(Mode::SingleNodeWriter));
    let id = driver.new_volume(of("team-a"));
    driver.stage(&id, &spot, &raw).and(driver.unstage(&id, &spot)).unwrap();
    assert_refused(driver.create(of("team-b")), Code::AlreadyExists, "another claim");
    assert_refused(in_cluster("two").create(of("team-a")), Code::AlreadyExists, "--clustername");
    assert_eq!(driver.new_volume(of("team-a")), id);

    for request in [lab.request("unclaimed", MIB, &[]), lab.copy_request("unclaimed copy", MIB, &id)] {
        let id = driver.new_volume(request.clone());
        assert_eq!(driver.new_volume(request.clone()), id);
        driver.stage(&id, &spot, &raw).and(driver.unstage(&id, &spot)).unwrap();
        assert_refused(driver.create(request), Code::AlreadyExists, "no retry");
    }
    assert_ne!(driver.new_volume(lab.request("unclaimed", MIB, &[("volumeNamePrefix", "team-b-")])), id);
}

#[test]
fn nothing_is_reported_as_deleted_by_a_cluster_that_never_had_it() {
    let (lab, other) = (Lab::new(), Cluster::ipv6());
    let driver = lab.node("a");
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let snapshot = driver.snapshot("s", &id).unwrap();
    let group = driver.group_snapshot("g", std::slice::from_ref(&id)).unwrap();
    other.sh(&format!("ceph osd pool create {0} 1; rbd pool init {0}", lab.pool));
    lab.write_config(&json!([entry("east", &other)]));
    lab.write_credentials("east", &other);
    let answers = || {
        [
            driver.delete(&id),
            driver.delete_snapshot(&snapshot),
            driver.delete_group_snapshot(&group),
            driver.detach(&id, "a"),
        ]
    };
    answers().into_iter().for_each(|answer| assert_refused(answer, Code::FailedPrecondition, "check the config entry"));

    let mut vouched = entry("east", &other);
    vouched["fsid"] = other.sh("ceph fsid").into();
    lab.write_config(&json!([vouched]));
    answers().into_iter().for_each(Result::unwrap);
}

#[test]
fn a_snapshot_that_has_lost_its_record_is_not_called_deleted() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let (snapshot, spec) = (driver.snapshot("s", &id).unwrap(), lab.spec(&id));
    lab.sh(&format!("rbd image-meta rm {spec} rbd-csi/volume"));
    assert_refused(driver.delete_snapshot(&snapshot), Code::FailedPrecondition, "no record");
    lab.sh(&format!("rbd snap purge --no-progress {spec}"));
    driver.delete_snapshot(&snapshot).unwrap();
}
