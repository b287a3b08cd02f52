//! `repair` either repairs a filesystem whose first superblock is gone, or says why it cannot.

use crate::support::csi::CreateVolumeRequest;
use crate::support::*;

fn assert_repair_restores_the_superblock(fs_type: &str) {
    let lab = Lab::new();
    let (driver, spot, capability) = (lab.driver(), lab.spot("a"), filesystem(fs_type));
    let id = driver.new_volume(lab.request("v", 320 * MIB, &[]));
    driver.bring_up(&id, &spot, &capability);
    write_file(spot.file(), 1);
    driver.take_down(&id, &spot);
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    let superblock = if fs_type == "xfs" { 0..512 } else { 1024..2048 };
    write_device(&spot.target, superblock.start, &vec![0; superblock.count()]).unwrap();
    driver.take_down(&id, &spot);
    assert_refused(driver.stage(&id, &spot, &capability), Code::FailedPrecondition, "has held data");

    let damaged = lab.checksum(&lab.spec(&id));
    let repair = lab.ask(&["repair", &id]);
    driver.bring_up(&id, &spot, &capability);
    assert_file(spot.file(), 1);
    driver.take_down(&id, &spot);
    assert_eq!(lab.checksum(&format!("{}@{}", lab.spec(&id), repair["snapshot"].as_str().unwrap())), damaged);
    assert_eq!(lab.ask(&["inspect", &id])["volume"]["repairDue"], false);
}

#[test]
fn a_repair_restores_the_superblock_of_ext4_from_a_backup() {
    assert_repair_restores_the_superblock("ext4");
}

#[test]
fn a_repair_restores_the_superblock_of_xfs_from_a_backup() {
    assert_repair_restores_the_superblock("xfs");
}

#[test]
fn a_repair_that_finds_no_backup_superblock_says_so_and_changes_nothing() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 32 * MIB, &[]));
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    write_device(&spot.target, 0, &pattern(1)).unwrap();
    driver.take_down(&id, &spot);
    let before = lab.checksum(&lab.spec(&id));

    lab.ask(&["repair", &id]);
    assert_refused(driver.stage(&id, &spot, &filesystem("")), Code::FailedPrecondition, "no backup superblock");
    assert_eq!(lab.checksum(&lab.spec(&id)), before);
}

#[test]
fn a_repair_does_not_restore_the_backup_superblock_of_a_filesystem_that_has_been_overwritten() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 320 * MIB, &[]));
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    // The backup superblocks of xfs survive under the ext4. Without checksums, blkid still recognizes a damaged ext4.
    let device = &spot.target;
    lab.sh(&format!("mkfs.xfs -qK {device:?}; mkfs.ext4 -qF -b 4096 -O ^metadata_csum -E nodiscard {device:?}"));
    let block_size_field = 1024 + 0x18;
    let mut start = read_device(device, 0, 4096);
    start[block_size_field] = 9;
    write_device(device, 0, &start).unwrap();
    driver.take_down(&id, &spot);
    let before = lab.checksum(&lab.spec(&id));

    lab.ask(&["repair", &id]);
    assert_refused(driver.stage(&id, &spot, &filesystem("xfs")), Code::FailedPrecondition, "correct the fsType");
    assert_eq!(lab.checksum(&lab.spec(&id)), before);
}

#[test]
fn a_repair_of_a_raw_block_volume_is_refused() {
    let lab = Lab::new();
    let volume_capabilities = vec![block(Mode::SingleNodeWriter)];
    let id = lab.driver().new_volume(CreateVolumeRequest { volume_capabilities, ..lab.request("v", MIB, &[]) });
    lab.assert_fails(&["repair", &id], 1, "raw block volume");
    assert_eq!(lab.ask(&["inspect", &id])["volume"]["repairDue"], false);
}
