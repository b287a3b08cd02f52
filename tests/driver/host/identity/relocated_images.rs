//! A delete does not answer OK for a volume whose image has been migrated or renamed by hand.

use super::copies::both_kinds;
use super::repeated_deletes::{has_image, migrate};
use crate::support::*;

/// Creates a volume of this driver, an adopted volume of ceph-csi, and a volume of ceph-csi that has no record. Returns
/// the ID and the image name of each.
fn three_kinds(lab: &Lab, driver: &Driver) -> [(String, String); 3] {
    let [own, unadopted] = both_kinds(lab, driver);
    let adopted = CephCsi::imitation(lab).volume("adopted", MIB, &[], None);
    driver.expand(&adopted.id, 2 * MIB).unwrap();
    [own, (adopted.id, adopted.image), unadopted]
}

#[test]
fn a_delete_is_refused_after_a_migration_to_another_pool() {
    let lab = Lab::new();
    let (driver, new) = (lab.driver(), lab.new_pool("new"));
    for (id, image) in three_kinds(&lab, &driver) {
        let (source, target) = (lab.spec(&image), format!("{new}/{image}"));
        migrate(&lab, &source, &target);
        assert_refused(driver.delete(&id), Code::FailedPrecondition, &target);
        migrate(&lab, &target, &source);
        retry(|| driver.delete(&id));
    }
    lab.assert_pool_empties();
}

#[test]
fn a_delete_is_refused_after_a_rename() {
    let lab = Lab::new();
    let (driver, aside) = (lab.driver(), format!("{}/aside", lab.pool));
    for (id, image) in three_kinds(&lab, &driver) {
        let spec = lab.spec(&image);
        lab.sh(&format!("rbd rename {spec} {aside}"));
        assert_refused(driver.delete(&id), Code::FailedPrecondition, &aside);
        lab.sh(&format!("rbd rename {aside} {spec}"));
        retry(|| driver.delete(&id));
    }
    lab.assert_pool_empties();
}

#[test]
fn a_backup_in_another_pool_does_not_block_a_repeated_delete() {
    let lab = Lab::new();
    let (driver, backups) = (lab.driver(), lab.new_pool("backups"));
    for (id, image) in three_kinds(&lab, &driver) {
        lab.sh(&format!("rbd deep cp --no-progress {} {backups}/{image}", lab.spec(&image)));
        for _ in 0..2 {
            retry(|| driver.delete(&id));
        }
        assert!(has_image(&lab, &backups, &image));
    }
    lab.assert_pool_empties();
}

#[test]
fn a_backup_of_a_volume_that_was_removed_by_hand_blocks_the_delete_until_it_is_renamed() {
    let lab = Lab::new();
    let (driver, backups) = (lab.driver(), lab.new_pool("backups"));
    for (id, image) in three_kinds(&lab, &driver) {
        let (spec, backup) = (lab.spec(&image), format!("{backups}/{image}"));
        lab.sh(&format!("rbd deep cp --no-progress {spec} {backup}; rbd rm --no-progress {spec}"));
        assert_refused(driver.delete(&id), Code::FailedPrecondition, &backup);
        lab.sh(&format!("rbd rename {backup} {backup}-monday"));
        retry(|| driver.delete(&id));
    }
    assert_eq!(lab.sh(&format!("rbd ls {backups}")).lines().count(), 3);
}

#[test]
fn a_delete_is_refused_if_a_migrated_image_has_a_record_that_cannot_be_read() {
    let lab = Lab::new();
    let (driver, new) = (lab.driver(), lab.new_pool("new"));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let unrelated = driver.new_volume(lab.request("unrelated", MIB, &[]));
    let target = format!("{new}/{}", image_of(&id));
    migrate(&lab, &lab.spec(&id), &target);
    for spec in [&target, &lab.spec(&unrelated)] {
        lab.sh(&format!(r#"rbd image-meta set {spec} rbd-csi/volume '{{"version":99}}'"#));
    }
    assert_refused(driver.delete(&id), Code::FailedPrecondition, &target);
    lab.sh(&format!("rbd rm --no-progress {target}"));
    driver.delete(&id).unwrap();
}

#[test]
fn the_delete_of_a_snapshot_is_refused_after_a_rename_of_its_deleted_volume() {
    let lab = Lab::new();
    let (driver, aside) = (lab.driver(), format!("{}/aside", lab.pool));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let snapshot = driver.snapshot("s", &id).unwrap();
    driver.delete(&id).unwrap();
    let tombstone = lab.spec(&lab.sh(&format!("rbd ls {}", lab.pool)));
    lab.sh(&format!("rbd rename {tombstone} {aside}"));
    assert_refused(driver.delete_snapshot(&snapshot), Code::FailedPrecondition, &aside);

    println!("after a failover, the record names the image of the other site");
    let record = lab.record("aside");
    lab.edit_record("aside", "imageId", "1234");
    assert_refused(driver.delete_snapshot(&snapshot), Code::FailedPrecondition, &aside);
    lab.edit_record("aside", "imageId", record["imageId"].as_str().unwrap());

    println!("the deletion marker expires");
    let markers = format!("rados -p {} listomapkeys rbd_trash | grep rbd-csi.deleted", lab.pool);
    lab.sh(&format!("rados -p {} rmomapkey rbd_trash $({markers})", lab.pool));
    assert_refused(driver.delete_snapshot(&snapshot), Code::FailedPrecondition, &aside);

    lab.sh(&format!("rbd rename {aside} {tombstone}"));
    retry(|| driver.delete_snapshot(&snapshot));
    lab.assert_pool_empties();
}
