//! Tests of the purge in which the driver removes an image's data objects itself, without librbd.

use std::process::Stdio;

use crate::support::*;

const PLAIN: [(&str, &str); 2] = [("imageFeatures", "layering"), ("objectSize", "65536")];
const EMPTIED: &str = "purge.emptied";

/// Creates a volume of 208 objects. Seven of them exist, including the first and the last. Returns the volume's ID and
/// its RBD image ID.
fn sparse_volume(lab: &Lab, driver: &Driver, name: &str, parameters: &[(&str, &str)]) -> (String, String) {
    let id = driver.new_volume(lab.request(name, 13 * MIB, &[&PLAIN, parameters].concat()));
    let file = lab.path(name);
    lab.sh(&format!(
        "for object in 0 10 63 64 127 128 207; do
           printf data | dd of={file:?} bs=64K seek=$object conv=sync,notrunc status=none
         done
         rbd import --no-progress {file:?} {pool}/filler
         rbd export-diff --no-progress {pool}/filler - | rbd import-diff --no-progress - {spec}
         rbd rm --no-progress {pool}/filler",
        pool = lab.pool,
        spec = lab.spec(&id)
    ));
    let image_id = lab.image_info(&id)["id"].as_str().unwrap().to_owned();
    assert!(data_objects(lab, &image_id) >= 7);
    (id, image_id)
}

fn data_objects(lab: &Lab, image_id: &str) -> usize {
    lab.cluster.objects(&lab.pool).iter().filter(|name| name.starts_with("rbd_data") && name.contains(image_id)).count()
}

fn put_in_the_trash(lab: &Lab, id: &str) {
    lab.edit_record(id, "state", "deleted");
    lab.sh(&format!("rbd trash mv {}", lab.spec(id)));
}

#[test]
fn a_purge_removes_all_objects_of_a_plain_image_and_no_other_objects() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let (neighbour, _) = sparse_volume(&lab, &driver, "neighbour", &[]);
    let checksum = lab.checksum(&lab.spec(&neighbour));
    let (id, image_id) = sparse_volume(&lab, &driver, "v", &[]);
    // A write under a snapshot leaves an older version of the object behind, which the OSD trims.
    let snapshot = driver.snapshot("s", &id).unwrap();
    lab.mark(&id, 7);
    driver.delete_snapshot(&snapshot).unwrap();
    driver.delete(&id).unwrap();
    eventually("its data is gone", || data_objects(&lab, &image_id) == 0 && driver.times_at(EMPTIED) > 0);
    assert_eq!(lab.checksum(&lab.spec(&neighbour)), checksum);
    driver.delete(&neighbour).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn a_purge_removes_all_objects_of_images_with_striping_an_object_map_or_a_data_pool() {
    let lab = Lab::new();
    let (driver, data_pool) = (lab.driver(), lab.new_pool("data"));
    let striped = [("stripeUnit", "4096"), ("stripeCount", "5")];
    let mapped = ("imageFeatures", "layering,exclusive-lock,object-map,fast-diff");
    for (name, parameters) in
        [("striped", &striped[..]), ("mapped", &[mapped]), ("both", &[striped[0], striped[1], mapped])]
    {
        driver.delete(&sparse_volume(&lab, &driver, name, parameters).0).unwrap();
    }
    let apart = driver.new_volume(lab.request("apart", 16 * MIB, &[("dataPool", &data_pool)]));
    lab.fill(&apart, MIB);
    driver.delete(&apart).unwrap();
    lab.assert_pool_empties();
    assert_eq!(lab.cluster.objects(&data_pool), [""; 0]);
}

#[test]
fn journaled_and_retained_images_are_purged_through_librbd() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let journaling = [("imageFeatures", "layering,exclusive-lock,journaling")];
    let (journaled, _) = sparse_volume(&lab, &driver, "journaled", &journaling);
    let (retained, _) = sparse_volume(&lab, &driver, "retained", &[("retention", "1s")]);
    driver.delete(&journaled).and(driver.delete(&retained)).unwrap();
    lab.assert_pool_empties();
    assert!(driver.times_at(EMPTIED) == 0);
}

#[test]
fn an_image_that_is_open_or_retained_keeps_its_data() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let volumes = [("open", &[][..]), ("retained", &[("retention", "1h")])]
        .map(|(name, parameters)| sparse_volume(&lab, &driver, name, parameters));
    let [(open, _), (retained, _)] = &volumes;
    let checksum = lab.checksum(&lab.spec(open));
    driver.delete(retained).unwrap();
    drop(driver);
    let _holder = lab.cluster.hold(&lab.spec(open));
    put_in_the_trash(&lab, open);

    let driver = lab.driver();
    driver.await_point("purge.refused");
    drop(driver);
    for (id, image_id) in &volumes {
        lab.sh(&format!("rbd trash restore {image_id}"));
        assert_eq!(lab.checksum(&lab.spec(id)), checksum);
    }
}

/// Kills a purge at its fail point number `point`. Returns the RBD image ID and the number of objects that the image
/// had, or `None` if the purge has finished.
fn purge_killed_at(lab: &Lab, point: usize) -> Option<(String, usize)> {
    let (id, image_id) = sparse_volume(lab, &lab.driver(), &point.to_string(), &[]);
    let whole = data_objects(lab, &image_id);
    put_in_the_trash(lab, &id);
    let mut victim = lab.command();
    victim.arg(format!("--endpoint=unix://{}", lab.path("victim.sock").display()));
    let mut victim = victim.env("RBD_CSI_KILL_BACKGROUND_AT", point.to_string()).stderr(Stdio::null()).spawn().unwrap();
    let is_purged = || lab.sh("rbd trash ls").is_empty();
    eventually("the purger is killed or done", || victim.try_wait().unwrap().is_some() || is_purged());
    victim.kill().and(victim.wait()).unwrap();
    (!is_purged()).then_some((image_id, whole))
}

#[test]
fn a_half_emptied_image_is_not_restored_and_librbd_or_the_next_driver_finishes_its_purge() {
    let lab = Lab::alone(&[]);
    let (mut halfway, mut points) = (None, 0);
    while let Some((image_id, whole)) = purge_killed_at(&lab, points + 1) {
        points += 1;
        let left = data_objects(&lab, &image_id);
        if left < whole {
            lab.sh(&format!("if rbd trash restore {image_id}; then exit 1; fi"));
            halfway = halfway.or((left > 0).then_some(points));
        }
        let has_header = lab.cluster.objects(&lab.pool).contains(&format!("rbd_header.{image_id}"));
        assert!(has_header || left == 0);
        lab.sh(&format!("rbd trash rm --no-progress {image_id}"));
        assert_eq!(data_objects(&lab, &image_id), 0);
    }
    announce(&format!("kill points: {points} in a purge"));

    let (image_id, _) = purge_killed_at(&lab, halfway.unwrap()).unwrap();
    let driver = lab.driver();
    eventually("the trash is empty", || lab.sh("rbd trash ls").is_empty());
    assert!(data_objects(&lab, &image_id) == 0 && driver.times_at(EMPTIED) > 0);
}
