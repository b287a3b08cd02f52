//! Scenarios in which the node plugin must refuse an unsafe request, or must recover from a lost mount or a killed
//! call.

use std::fs;

use super::filesystems::filled_volume;
use crate::support::*;

pub fn a_second_writer_is_refused(lab: &Lab) {
    let (nodes, spots, raw) =
        ([lab.driver(), lab.driver()], [lab.spot("a"), lab.spot("b")], block(Mode::SingleNodeWriter));
    let id = nodes[0].new_volume(lab.request("v", 16 * MIB, &[]));
    nodes[0].stage(&id, &spots[0], &raw).unwrap();
    assert_refused(nodes[1].stage(&id, &spots[1], &raw), Code::FailedPrecondition, "in use by client.");
    spots[1].assert_clear();
    nodes[0].take_down(&id, &spots[0]);
    nodes[1].stage(&id, &spots[1], &raw).unwrap();
    nodes[1].take_down(&id, &spots[1]);
    nodes[0].delete(&id).unwrap();
}

pub fn a_publish_is_refused_unless_the_same_volume_is_staged_at_the_staging_path(lab: &Lab) {
    let (driver, spot, other_spot, ext4) = (lab.driver(), lab.spot("a"), lab.spot("b"), filesystem("ext4"));
    let id = filled_volume(lab, &driver, "v", "ext4");
    let other = driver.new_volume(lab.request("other", 16 * MIB, &[]));
    assert_refused(driver.publish(&id, &spot, &ext4, false), Code::FailedPrecondition, "not staged");

    driver.stage(&id, &spot, &ext4).unwrap();
    let entry = spot.staging.join(&id);
    shell(&format!("umount {entry:?}"));
    assert_refused(driver.publish(&id, &spot, &ext4, false), Code::FailedPrecondition, "not staged");

    driver.bring_up(&other, &other_spot, &ext4);
    shell(&format!("mount --bind {:?} {entry:?}", other_spot.target));
    assert_refused(driver.publish(&id, &spot, &ext4, false), Code::FailedPrecondition, "not this volume");
    assert_refused(driver.stats(&id, &other_spot.target), Code::NotFound, "neither published nor staged");
    assert_refused(driver.unpublish(&id, &other_spot), Code::FailedPrecondition, "another volume");

    // The unstage must also unmap the device that has lost its mount. Otherwise the delete would be refused.
    driver.take_down(&id, &spot);
    driver.delete(&id).unwrap();
    write_file(other_spot.file(), 2);
    driver.take_down(&other, &other_spot);
}

pub fn a_lost_staging_mount_comes_back_under_a_running_workload(lab: &Lab) {
    let (driver, spot, ext4) = (lab.driver(), lab.spot("a"), filesystem("ext4"));
    let id = driver.new_volume(lab.request("v", 32 * MIB, &[]));
    driver.bring_up(&id, &spot, &ext4);
    shell(&format!("umount {:?}", spot.staging.join(&id)));
    driver.bring_up(&id, &spot.sibling("second"), &ext4);
    write_file(spot.file(), 1);
    assert_file(spot.sibling("second").file(), 1);
    driver.unpublish(&id, &spot.sibling("second")).unwrap();
    driver.take_down(&id, &spot);
}

pub fn a_killed_stage_or_unstage_is_finished_by_another_process(lab: &Lab) {
    let (spot, ext4) = (lab.spot("a"), filesystem("ext4"));
    for step in ["stage.map", "stage.probe", "stage.mkfs", "stage.mount"] {
        let id = lab.driver().new_volume(lab.request(step, 64 * MIB, &[]));
        lab.driver().kill_at(step, |driver| drop(driver.stage(&id, &spot, &ext4)));
        let driver = lab.driver();
        retry_also_on(&[Code::FailedPrecondition], || driver.stage(&id, &spot, &ext4));
        driver.publish(&id, &spot, &ext4, false).unwrap();
        write_file(spot.file(), 1);
        driver.unpublish(&id, &spot).unwrap();

        lab.driver().kill_at("unstage.unmap", |driver| drop(driver.unstage(&id, &spot)));
        driver.take_down(&id, &spot);
        retry_also_on(&[Code::FailedPrecondition], || driver.stage(&id, &spot, &ext4));
        assert!(fs::read(spot.staging.join(&id).join("file")).unwrap() == pattern(1));
        driver.take_down(&id, &spot);
        driver.delete(&id).unwrap();
    }
}
