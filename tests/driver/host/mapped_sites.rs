//! Tests with two real clusters and rbd-mirror, where the sites have different clusterIDs, as they do under Rook and
//! Ramen.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

#[test]
fn volumes_of_both_drivers_fail_over_and_back_with_their_snapshots() {
    let sites = Sites::new([Lab::alone(&[]), Lab::alone(&[])]);
    let [a, b] = &sites.labs;
    let mut west = entry("west", &b.cluster);
    west["replicationDestination"] = json!({"remoteClusterID": "east"});
    b.write_config(&json!([west]));
    fs::rename(b.path("credentials/east"), b.path("credentials/west")).unwrap();
    let [on_a, on_b] = sites.labs.each_ref().map(Lab::driver);

    let own = on_a.new_volume(a.request("own", 4 * MIB, &[]));
    let own = Made { image: image_of(&own).to_owned(), id: own, context: Default::default() };
    let volumes = [own, CephCsi::best(a).volume("old", 4 * MIB, &[], None)];
    let subjects = volumes.each_ref().map(|volume| ReplicationTarget::new(&volume.id, "dr", &[]));
    let snapshot_with = |lab: &Lab, driver: &Driver, byte: u8| {
        volumes.each_ref().map(|volume| {
            lab.mark(&volume.image, byte);
            driver.snapshot(&format!("{byte} {}", volume.image), &volume.id).unwrap()
        })
    };
    let hand_over = |from: &Driver, to: &Driver| {
        subjects.iter().for_each(|subject| retry(|| from.demote(subject, false)));
        subjects.iter().for_each(|subject| retry_also_on(&[Code::FailedPrecondition], || to.promote(subject, false)));
    };
    let check = |lab: &Lab, driver: &Driver, cluster: &str, snapshots: &[[String; 2]]| {
        for (byte, snapshot) in (1..).zip(snapshots).flat_map(|(byte, pair)| pair.iter().map(move |id| (byte, id))) {
            let mut request = lab.copy_request("restored", 0, snapshot);
            request.parameters.insert("clusterID".to_owned(), cluster.to_owned());
            let restored = driver.new_volume(request);
            assert_eq!(lab.first_byte(&restored), byte);
            driver.delete(&restored).unwrap();
        }
        for volume in &volumes {
            let spot = lab.spot("a");
            retry(|| driver.stage(&volume.id, &spot, &block(Mode::SingleNodeWriter)));
            assert_eq!(usize::from(read_device(spot.staging.join(&volume.id), 0, 4096)[0]), snapshots.len());
            driver.take_down(&volume.id, &spot);
        }
        assert_eq!(driver.call(ListVolumesRequest::default()).unwrap().entries.len(), 2);
    };

    let mut snapshots = vec![snapshot_with(a, &on_a, 1)];
    subjects.iter().for_each(|subject| retry(|| on_a.enable(subject)));
    volumes.iter().for_each(|volume| sites.sync(0, &volume.image));
    // An ID of this driver resolves with the config alone. A ceph-csi handle contains a pool number, so it also needs
    // the cluster mapping.
    on_b.get_snapshot(&snapshots[0][0]).unwrap();
    assert_refused(on_b.delete(&volumes[1].id), Code::Unavailable, "\"east\" is not in");
    let [here, there] = [a, b].map(|lab| lab.pool_number(&lab.pool).to_string());
    let mapping = json!([{"clusterIDMapping": {"east": "west"}, "RBDPoolIDMapping": [{here: there}]}]);
    sites.labs.iter().for_each(|lab| fs::write(lab.path("cluster-mapping.json"), mapping.to_string()).unwrap());
    b.write_config(&json!([entry("west", &b.cluster)]));

    hand_over(&on_a, &on_b);
    check(b, &on_b, "west", &snapshots);
    assert_eq!(b.ask(&["volumes"])["volumes"].as_array().unwrap().len(), 2);
    snapshots.push(snapshot_with(b, &on_b, 2));
    hand_over(&on_b, &on_a);
    check(a, &on_a, "east", &snapshots);

    snapshots.iter().flatten().for_each(|id| retry(|| on_a.delete_snapshot(id)));
    subjects.iter().for_each(|subject| retry(|| on_a.disable(subject).and(on_a.delete(&subject.id))));
    eventually("the other site's copies are gone", || b.sh(&format!("rbd ls {}", b.pool)).is_empty());
    volumes.iter().for_each(|volume| on_b.delete(&volume.id).unwrap());
}

#[test]
fn after_the_loss_of_a_site_its_volumes_can_be_deleted() {
    let mut sites = Sites::new([Lab::alone(&[]), Lab::alone(&[])]);
    let [a, b] = &sites.labs;
    b.write_config(&json!([entry("west", &b.cluster)]));
    fs::rename(b.path("credentials/east"), b.path("credentials/west")).unwrap();
    let [here, there] = [a, b].map(|lab| lab.pool_number(&lab.pool).to_string());
    let mapping = json!({"clusterIDMapping": {"east": "west"}, "RBDPoolIDMapping": [{here: there}]});
    fs::write(b.path("cluster-mapping.json"), json!([mapping]).to_string()).unwrap();
    let [on_a, on_b] = sites.labs.each_ref().map(Lab::driver);

    let [own, unmirrored] = ["own", "unmirrored"].map(|name| on_a.new_volume(a.request(name, 4 * MIB, &[])));
    let theirs = CephCsi::imitation(a).volume("theirs", 4 * MIB, &[], None);
    let snapshot = on_a.snapshot("s", &own).unwrap();
    let subjects = [&own, &theirs.id].map(|id| ReplicationTarget::new(id, "dr", &[]));
    for (subject, image) in subjects.iter().zip([image_of(&own), &theirs.image]) {
        retry(|| on_a.enable(subject));
        sites.sync(0, image);
    }
    // A forced promotion would wait for an rbd-mirror that hangs on the lost site.
    sites.signal(0, Signal::KILL);
    sites.restart_daemon(1);

    for subject in &subjects {
        retry(|| on_b.promote(subject, true));
        retry(|| on_b.disable(subject));
    }
    for _ in 0..2 {
        subjects.iter().for_each(|subject| retry(|| on_b.delete(&subject.id)));
        retry(|| on_b.delete_snapshot(&snapshot));
    }
    let b = &sites.labs[1];
    assert_eq!(b.sh(&format!("rbd ls {}", b.pool)), "");

    assert_refused(on_b.delete(&unmirrored), Code::Unavailable, "lostClusterIDs");
    fs::write(b.path("cluster-mapping.json"), json!([mapping, {"lostClusterIDs": ["east"]}]).to_string()).unwrap();
    on_b.delete(&unmirrored).unwrap();
}
