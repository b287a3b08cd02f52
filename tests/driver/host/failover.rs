//! Tests of failover between two real clusters with rbd-mirror. Both sites use the same IDs.

use std::fs;

use rustix::process::Signal;

use crate::support::addons::get_volume_replication_info_response::Status;
use crate::support::*;

/// Stages the volume and asserts that it holds exactly the `expected` files. Then writes the file `new`, if there is
/// one, and unstages the volume.
#[track_caller]
fn check_files_and_add(lab: &Lab, driver: &Driver, id: &str, expected: &[u8], new: Option<u8>) {
    let spot = lab.spot(image_of(id));
    retry(|| driver.stage(id, &spot, &filesystem("")));
    let root = spot.staging.join(id);
    assert_eq!(fs::read_dir(&root).unwrap().count(), expected.len() + 1, "with lost+found");
    expected.iter().for_each(|seed| assert_file(root.join(seed.to_string()), *seed));
    new.into_iter().for_each(|seed| write_file(root.join(seed.to_string()), seed));
    driver.take_down(id, &spot);
}

/// Promotes without force, and retries until the other site's demotion has arrived, as csi-addons does.
fn promote_in_order(driver: &Driver, subject: &ReplicationTarget) {
    retry(|| driver.promote(subject, false));
}

#[test]
fn a_volume_is_relocated_failed_over_and_failed_back() {
    let mut sites = Sites::new([Lab::alone(&["mgr"]), Lab::alone(&[])]);
    let [on_a, on_b] = sites.labs.each_ref().map(Lab::driver);
    let [a, b] = &sites.labs;
    assert_ne!(a.pool_number(&a.pool), b.pool_number(&b.pool));
    a.sh("ceph auth caps client.csi mon 'profile rbd' osd 'profile rbd' mgr 'profile rbd'");
    let id = on_a.new_volume(a.request("v", 16 * MIB, &[]));
    let volume = ReplicationTarget::new(&id, "dr", &[]);
    check_files_and_add(a, &on_a, &id, &[], Some(1));
    let snapshot = on_a.snapshot("s", &id).unwrap();
    on_a.enable(&volume).unwrap();
    promote_in_order(
        &on_a,
        &ReplicationTarget::new(&id, "dr", &[("schedulingInterval", "1d"), ("schedulingStartTime", "03:00")]),
    );
    assert!(
        a.sh(&format!("rbd mirror snapshot schedule ls --pool {} --image {}", a.pool, image_of(&id)))
            .contains("every 1d starting at 03:00")
    );

    eventually("both sites report a healthy sync", || {
        on_a.sync_info(&volume).is_ok_and(|info| info.status() == Status::Healthy)
    });
    on_b.enable(&volume).unwrap();
    assert_refused(on_b.promote(&volume, false), Code::FailedPrecondition, "not been demoted");
    assert_refused(on_b.stage(&id, &b.spot("early"), &filesystem("")), Code::FailedPrecondition, "promote it first");
    on_b.delete_snapshot(&snapshot).and(on_b.disable(&volume)).and(on_b.delete(&id)).unwrap();
    assert!(!on_b.resync(&volume, true).unwrap());

    println!("a planned move loses nothing, not even what no snapshot had carried yet");
    check_files_and_add(a, &on_a, &id, &[1], Some(2));
    on_a.demote(&volume, false).unwrap();
    for driver in [&on_a, &on_b] {
        eventually("both sites are ready", || driver.resync(&volume, true).unwrap_or(false));
    }
    on_b.promote(&volume, false).unwrap();
    check_files_and_add(b, &on_b, &id, &[1, 2], Some(3));
    let restored = on_b.new_volume(b.copy_request("restored", 0, &snapshot));
    check_files_and_add(b, &on_b, &restored, &[1], None);
    on_b.delete(&restored).unwrap();
    assert_eq!(on_b.expand(&id, 24 * MIB).unwrap(), 24 * MIB);
    sites.sync(1, &id);

    println!("the second site goes down with a file that it has not sent");
    check_files_and_add(b, &on_b, &id, &[1, 2, 3], Some(4));
    sites.signal(1, Signal::STOP);
    assert_refused(on_a.promote(&volume, false), Code::FailedPrecondition, "use force");
    let mut hasty = a.driver();
    hasty.deadline = std::time::Duration::from_secs(10);
    if let Err(status) = hasty.promote(&volume, true) {
        announce(&format!("the forced promotion waited for rbd-mirror: {status}"));
        assert_refused(Err::<(), _>(status), Code::Unavailable, "restart rbd-mirror");
        sites.restart_daemon(0);
    }
    let [a, b] = &sites.labs;
    retry(|| on_a.promote(&volume, true));
    check_files_and_add(a, &on_a, &id, &[1, 2, 3], Some(5));

    println!("it comes back, and keeps its own data until force is given");
    sites.signal(1, Signal::CONT);
    // The placement groups of the site may stay laggy after the pause, so the OSD is made to peer again.
    b.sh("ceph osd down 0");
    retry(|| on_b.demote(&volume, false));
    let diverged = b.checksum(&b.spec(&id));
    eventually("the split brain is seen", || {
        on_b.resync(&volume, false).is_err_and(|status| status.message().contains("with force"))
    });
    assert_eq!(b.checksum(&b.spec(&id)), diverged);
    assert_refused(on_b.delete(&id), Code::FailedPrecondition, "secondary");
    eventually("the resync starts", || {
        on_b.resync(&volume, true).is_err_and(|status| status.message().contains("being replaced"))
    });
    sites.sync(0, &id);
    retry(|| on_a.demote(&volume, false));
    promote_in_order(&on_b, &volume);
    assert_eq!(b.checksum(&b.spec(&id)), a.checksum(&a.spec(&id)));
    check_files_and_add(b, &on_b, &id, &[1, 2, 3, 5], None);
    assert_eq!(on_b.get_snapshot(&snapshot).unwrap().source_volume_id, id);
    let of_snapshot = format!("{}@csi-snap-{}", a.spec(&id), snapshot.rsplit('@').next().unwrap());
    assert_eq!(b.checksum(&of_snapshot), a.checksum(&of_snapshot));

    on_b.disable(&volume).and(on_b.delete_snapshot(&snapshot)).and(on_b.delete(&id)).unwrap();
}

#[test]
fn volume_groups_fail_over_to_a_site_that_has_no_record_of_them() {
    let sites = Sites::new([Lab::alone(&[]), Lab::alone(&[])]);
    let ([a, b], [on_a, on_b]) = (&sites.labs, sites.labs.each_ref().map(Lab::driver));
    let [first, late] = ["first", "late"].map(|name| on_a.new_volume(a.request(name, 128 * MIB, &[])));
    let old = CephCsi::best(a).volume("old", MIB, &[], None);
    let [group, empty] = [("g", &[first.as_str()][..]), ("e", &[])]
        .map(|(name, members)| ReplicationTarget::new(&on_a.create_group(a, name, members).unwrap(), "", &[]));
    let alone = ReplicationTarget::new(&old.id, "", &[]);
    for subject in [&group, &empty, &alone] {
        on_a.enable(subject).and(on_a.promote(subject, false)).unwrap();
    }
    let mapping = serde_json::json!([{"clusterIDMapping": {"east": "east"}, "RBDPoolIDMapping": [{a.pool_number(&a.pool).to_string(): b.pool_number(&b.pool).to_string()}]}]);
    fs::write(b.path("cluster-mapping.json"), mapping.to_string()).unwrap();

    sites.sync(0, &first);
    assert_eq!(on_b.set_members(&group.id, &[&first]).unwrap(), [first.as_str()]);
    on_a.set_members(&group.id, &[&first, &late]).unwrap();
    sites.sync(0, &late);
    // Write so much data that the promotion could arrive while the data is still being copied.
    a.fill(&first, 128 * MIB);
    a.mark(&first, 1);
    a.mark(&late, 2);
    a.mark(&old.image, 3);
    for subject in [&group, &empty, &alone] {
        on_a.demote(subject, false).unwrap();
        retry(|| on_b.enable(subject));
        promote_in_order(&on_b, subject);
    }
    assert_eq!(b.checksum(&b.spec(&first)), a.checksum(&a.spec(&first)));
    assert_eq!(on_b.members(&group.id).unwrap(), [first.clone(), late.clone()]);
    assert_eq!([&first, &late, &old.image].map(|id| b.first_byte(id)), [1, 2, 3]);
    assert_eq!(on_b.expand(&old.id, 2 * MIB).unwrap(), 2 * MIB);
    on_b.sync_info(&empty).unwrap();

    // Taking the group apart on the secondary site leaves the primary as it is.
    for subject in [&group, &empty] {
        retry(|| on_a.disable(subject));
        on_a.set_members(&subject.id, &[]).and(on_a.delete_group(&subject.id)).unwrap();
        assert_refused(on_a.members(&subject.id), Code::NotFound, "deleted");
    }
    on_a.delete(&first).unwrap();
    retry_also_on(&[Code::NotFound], || on_b.sync_info(&group));
    b.mark(&first, 4);

    // Both groups fail back under their old IDs. One member has been removed from the first group meanwhile.
    on_a.set_members(&group.id, &[&first]).unwrap();
    for subject in [&group, &empty] {
        retry(|| on_b.demote(subject, false));
        on_a.enable(subject).unwrap();
        promote_in_order(&on_a, subject);
    }
    assert_eq!((a.first_byte(&first), on_a.members(&group.id).unwrap()), (4, vec![first.clone()]));
    promote_in_order(&on_a, &ReplicationTarget::new(&late, "", &[]));

    sites.sync(0, &late);
    // rbd-mirror has the image open, but must not count as a user of the volume.
    on_a.delete(&late).unwrap();
    eventually("its copy has gone too", || !b.sh(&format!("rbd ls {}", b.pool)).contains(image_of(&late)));
}
