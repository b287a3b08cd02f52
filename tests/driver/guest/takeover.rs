//! Tests of taking over volumes that ceph-csi has staged and that workloads are using.

use std::fs;

use crate::support::*;

fn assert_staged_filesystem_keeps_working(mounter: &'static str) {
    let lab = Lab::on(Cluster::main(), "rbd");
    let (old, spot) = (CephCsi::best(&lab), lab.spot("a"));
    let volume = old.volume("v", 32 * MIB, &[("mounter", mounter)], None);
    old.bring_up(&volume, &spot, &filesystem("ext4"));
    write_file(spot.file(), 1);
    let device = mount_column(&spot.target, "SOURCE").replace("/dev/", "");
    old.stop();
    if mounter == "rbd-nbd" {
        shell(&format!("kill -KILL $(cat /sys/block/{device}/pid)"));
    }
    // This file is not synced, so it reaches Ceph only if the device gets a working client again.
    fs::write(spot.target.join("late"), pattern(2)).unwrap();

    let (driver, second) = (lab.driver(), spot.sibling("second"));
    retry(|| driver.call(volume.stage_request(&spot, &filesystem("ext4"))));
    driver.publish(&volume.id, &second, &filesystem("ext4"), false).unwrap();
    assert_file(second.file(), 1);
    assert_eq!(driver.abnormal_condition(&volume.id, &spot), None);
    driver.expand(&volume.id, 64 * MIB).unwrap();
    driver.node_expand(&volume.id, &spot.target, 64 * MIB).unwrap();
    assert!(driver.total_bytes(&volume.id, &second) > 48 * MIB);

    assert_refused(driver.unstage(&volume.id, &spot), Code::FailedPrecondition, "still published");
    driver.unpublish(&volume.id, &second).unwrap();
    driver.take_down(&volume.id, &spot);
    let context = strings(&[("mounter", "rbd")]);
    retry(|| driver.call(Made { context: context.clone(), ..volume.clone() }.stage_request(&spot, &filesystem(""))));
    assert_file(spot.staging.join(&volume.id).join("late"), 2);
    driver.take_down(&volume.id, &spot);
    driver.delete(&volume.id).unwrap();
}

#[test]
fn a_krbd_filesystem_that_ceph_csi_has_staged_keeps_working() {
    assert_staged_filesystem_keeps_working("rbd");
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn an_nbd_filesystem_that_ceph_csi_has_staged_keeps_working() {
    assert_staged_filesystem_keeps_working("rbd-nbd");
}

#[test]
fn a_raw_block_volume_that_ceph_csi_has_staged_keeps_working_and_a_partial_unstage_is_finished() {
    let lab = Lab::on(Cluster::main(), "rbd");
    let (old, spot, raw) = (CephCsi::best(&lab), lab.spot("a"), block(Mode::SingleNodeMultiWriter));
    let volume = old.volume("v", 16 * MIB, &[], None);
    old.bring_up(&volume, &spot, &raw);
    write_device(&spot.target, 0, &pattern(1)).unwrap();
    old.stop();

    let (driver, reader) = (lab.driver(), spot.sibling("reader"));
    driver.publish(&volume.id, &reader, &raw, true).unwrap();
    assert!(read_device(&reader.target, 0, pattern(1).len()) == pattern(1));
    driver.expand(&volume.id, 32 * MIB).unwrap();
    assert_eq!(driver.node_expand(&volume.id, &reader.target, 32 * MIB).unwrap(), 32 * MIB);
    [&spot, &reader].into_iter().for_each(|spot| driver.unpublish(&volume.id, spot).unwrap());

    shell(&format!("umount {:?}", spot.staging.join(&volume.id)));
    driver.take_down(&volume.id, &spot);
    driver.delete(&volume.id).unwrap();
}
