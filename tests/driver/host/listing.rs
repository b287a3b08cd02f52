use std::collections::BTreeSet;

use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

#[test]
fn paging_through_a_thousand_volumes_survives_deletes_and_restarts() {
    let lab = Lab::alone(&[]);
    let (driver, other) = (lab.driver_with(|command| _ = command.arg("--v=0")), lab.new_pool("other"));
    lab.write_config(&json!([entry("east", &lab.cluster), entry("alias", &lab.cluster)]));
    lab.write_credentials("alias", &lab.cluster);
    let create = |index: usize| {
        let parameters = [
            ("imageFeatures", "layering"),
            ("pool", ["rbd", &other][index % 2]),
            ("clusterID", ["east", "east", "alias"][index % 3]),
        ];
        driver.new_volume(lab.request(&index.to_string(), MIB, &parameters))
    };
    let mut alive: BTreeSet<String> =
        in_parallel(10, |part| (part * 100..(part + 1) * 100).map(create).collect::<Vec<_>>())
            .concat()
            .into_iter()
            .collect();
    let stranger =
        lab.driver_with(|command| _ = command.arg("--instanceid=other")).new_volume(lab.request("v", MIB, &[]));
    lab.sh(&format!("rbd create --size 1 rbd/foreign; rbd cp --no-progress {} rbd/copy", lab.spec(&stranger)));

    let (mut seen, mut starting_token) = (BTreeSet::new(), String::new());
    loop {
        let page = lab.driver().call(ListVolumesRequest { max_entries: 150, starting_token }).unwrap();
        let ids: Vec<String> = page.entries.into_iter().map(|entry| entry.volume.unwrap().volume_id).collect();
        assert!(ids.len() <= 150 && ids.iter().all(|id| alive.contains(id) && seen.insert(id.clone())));
        if page.next_token.is_empty() {
            break;
        }
        for doomed in [ids.last().cloned(), alive.difference(&seen).next().cloned()].into_iter().flatten() {
            driver.delete(&doomed).unwrap();
            alive.remove(&doomed);
        }
        starting_token = page.next_token;
    }
    assert!(alive.is_subset(&seen));
}

#[test]
fn paging_through_snapshots_survives_the_deletion_of_their_volumes() {
    let lab = Lab::new();
    let driver = lab.driver();
    let volumes = ["a", "b"].map(|name| driver.new_volume(lab.request(name, MIB, &[])));
    let all: BTreeSet<String> =
        (0..6).map(|index| driver.snapshot(&index.to_string(), &volumes[index % 2]).unwrap()).collect();
    let list = |request| driver.call::<ListSnapshotsRequest>(request).unwrap();
    assert_eq!(
        list(ListSnapshotsRequest { source_volume_id: volumes[0].clone(), ..Default::default() }).entries.len(),
        3
    );

    let (mut seen, mut starting_token) = (Vec::new(), String::new());
    for _ in 0..3 {
        let page = list(ListSnapshotsRequest { max_entries: 2, starting_token, ..Default::default() });
        seen.extend(page.entries.into_iter().map(|entry| entry.snapshot.unwrap().snapshot_id));
        volumes.iter().for_each(|id| driver.delete(id).unwrap());
        starting_token = page.next_token;
    }
    seen.sort();
    assert!(starting_token.is_empty() && seen == Vec::from_iter(all));
    assert!(driver.call(ListVolumesRequest::default()).unwrap().entries.is_empty());
}

#[test]
fn capacity_and_condition_follow_replication_quota_and_data_pool() {
    let lab = Lab::alone(&["mgr", "three-osds"]);
    let (driver, [triple, small]) = (lab.driver(), ["triple", "small"].map(|name| lab.new_pool(name)));
    lab.sh(&format!("ceph osd pool set {triple} size 3; ceph osd pool set-quota {small} max_bytes {}", 8 * MIB));
    let room = |parameters: &[(&str, &str)]| {
        let request =
            || GetCapacityRequest { parameters: lab.request("", 0, parameters).parameters, ..Default::default() };
        retry(|| driver.call(request())).available_capacity
    };
    eventually("three copies leave a third of the room", || {
        room(&[]) > GIB && (room(&[]) - 3 * room(&[("pool", &triple)])).abs() < 100 * MIB
    });
    assert_eq!(room(&[("dataPool", &small)]), 8 * MIB);

    let id = driver.new_volume(lab.request("v", 16 * MIB, &[("dataPool", &small)]));
    let condition = || driver.status(&id).volume_condition.unwrap();
    assert!(!condition().abnormal);
    lab.fill(&id, 6 * MIB);
    eventually("the data counts", || room(&[("dataPool", &small)]) <= 2 * MIB);
    lab.sh(&format!("ceph osd pool set-quota {small} max_bytes {MIB}"));
    eventually("the volume is in trouble", || condition().message.contains("quota"));
    assert_eq!(room(&[("dataPool", &small)]), 0);
}
