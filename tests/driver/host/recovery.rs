//! Tests of what killed and racing controllers leave behind, and of how the next call recovers from it.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_create_replaces_an_unfinished_image() {
    let lab = Lab::new();
    let (pool, driver) = (&lab.pool, lab.driver());
    // Each entry lists the objects that a create has not yet written after one of its steps.
    let missing =
        ["", "rbd_object_map.ID", "rbd_object_map.ID rbd_header.ID", "rbd_object_map.ID rbd_header.ID rbd_id.NAME"];
    for objects in missing {
        let first = driver.new_volume(lab.request("v", MIB, &[]));
        let image_id = lab.image_info(&first)["id"].as_str().unwrap().to_owned();
        lab.sh(&format!("rbd image-meta remove {} rbd-csi/volume", lab.spec(&first)));
        for object in objects.replace("ID", &image_id).replace("NAME", image_of(&first)).split_whitespace() {
            lab.sh(&format!("rados -p {pool} rm {object}"));
        }
        assert_refused(driver.expand(&first, GIB), Code::NotFound, "does not exist");

        let second = driver.new_volume(lab.request("v", 2 * MIB, &[]));
        let info = lab.image_info(&second);
        assert!(info["id"] != image_id && info["size"] == 2 * MIB, "without {objects}: {info}");
        driver.delete(&second).unwrap();
        lab.assert_pool_empties();
    }
}

#[test]
fn an_image_with_data_or_snapshots_and_no_record_is_left_alone() {
    let lab = Lab::new();
    let driver = lab.driver();
    for (name, change) in [("data", "bench --io-type write --io-total 4K"), ("snapshot", "snap create --snap s")] {
        let spec = lab.spec(&driver.new_volume(lab.request(name, MIB, &[])));
        lab.sh(&format!("rbd image-meta remove {spec} rbd-csi/volume; rbd {change} {spec}"));
        let state = || (lab.checksum(&spec), lab.sh(&format!("rbd snap ls {spec}; rbd image-meta list {spec}")));
        let before = state();
        assert_refused(driver.create(lab.request(name, MIB, &[])), Code::AlreadyExists, "no record");
        assert_eq!(state(), before);
    }
}

#[test]
fn a_create_replaces_a_half_deleted_volume_of_the_same_name() {
    let lab = Lab::new();
    let driver = lab.driver();
    let old = driver.new_volume(lab.request("v", MIB, &[]));
    lab.edit_record(&old, "state", "deleted");
    let new = driver.new_volume(lab.request("v", 2 * MIB, &[]));
    assert_ne!(old, new);
    driver.delete(&new).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn racing_controllers_agree_on_one_volume() {
    let lab = Lab::new();
    let drivers = [lab.driver(), lab.driver(), lab.driver()];
    for _ in 0..10 {
        let ids = in_parallel(6, |index| retry(|| drivers[index % 3].create(lab.request("v", MIB, &[]))).volume_id);
        assert_eq!(BTreeSet::from_iter(&ids).len(), 1, "{ids:?}");
        in_parallel(6, |index| retry(|| drivers[index % 3].delete(&ids[0])));
    }
    lab.assert_pool_empties();
}

#[test]
fn concurrent_calls_that_are_killed_give_the_same_result_when_retried() {
    const COUNT: usize = 40;
    let lab = Lab::new();
    // The driver is killed as soon as the first call has finished. The other calls are then at many different steps.
    let burst = |call: &(dyn Fn(&Driver, usize) -> Answer<String> + Sync)| {
        let driver = lab.driver();
        let first_try =
            in_parallel(COUNT, |index| call(&driver, index).inspect(|_| _ = driver.stop(Signal::KILL)).ok());
        assert!(first_try.contains(&None));
        let driver = lab.driver();
        let results = in_parallel(COUNT, |index| retry(|| call(&driver, index)));
        assert!(first_try.iter().zip(&results).all(|(first, last)| first.as_ref().is_none_or(|first| first == last)));
        (results, driver)
    };

    let (ids, _) = burst(&|driver, index| {
        driver.create(lab.request(&format!("v{index}"), MIB, &[])).map(|volume| volume.volume_id)
    });
    let listed = lab.sh(&format!("rbd ls {}", lab.pool));
    assert_eq!(BTreeSet::from_iter(listed.lines()), ids.iter().map(|id| image_of(id)).collect());
    let (_, _driver) = burst(&|driver, index| driver.delete(&ids[index]).map(|()| String::new()));
    lab.assert_pool_empties();
}
