//! A delete that is repeated, as after a lost reply, answers OK and leaves the volume's backups alone.

use super::copies::{both_kinds, export, remove, state_of};
use crate::support::*;

pub(super) fn has_image(lab: &Lab, pool: &str, image: &str) -> bool {
    lab.sh(&format!("rbd ls {pool}")).lines().any(|name| name == image)
}

#[test]
fn backups_in_the_earlier_pools_of_a_moved_volume_survive_repeated_deletes() {
    let lab = Lab::new();
    let driver = lab.driver();
    let [ssd, nvme] = ["ssd", "nvme"].map(|name| lab.new_pool(name));
    for (id, image) in both_kinds(&lab, &driver) {
        let [in_first, in_ssd] = [&lab.pool, &ssd].map(|pool| format!("{pool}/{image}"));
        let restore_first = export(&lab, &in_first, &format!("{image}-first"));
        lab.ask(&["move", &id, "--pool", &ssd]);
        let restore_ssd = export(&lab, &in_ssd, &format!("{image}-ssd"));
        lab.ask(&["move", &id, "--pool", &nvme]);
        restore_first(&in_first);
        restore_ssd(&in_ssd);

        for _ in 0..3 {
            retry(|| driver.delete(&id));
        }
        assert_eq!([&lab.pool, &ssd, &nvme].map(|pool| has_image(&lab, pool, &image)), [true, true, false]);
        remove(&lab, &in_ssd);
        retry(|| driver.delete(&id));
        assert!(has_image(&lab, &lab.pool, &image));
    }
}

#[test]
fn a_backup_keeps_its_snapshots_after_the_tombstone_is_gone() {
    let lab = Lab::new();
    let driver = lab.driver();
    for (id, image) in both_kinds(&lab, &driver) {
        let (spec, snapshot) = (lab.spec(&image), driver.snapshot(&image, &id).unwrap());
        let restore = export(&lab, &spec, &image);
        driver.delete(&id).unwrap();
        restore(&spec);
        for _ in 0..2 {
            retry(|| driver.delete_snapshot(&snapshot));
            retry(|| driver.delete(&id));
        }
        assert_eq!(lab.sh(&format!("rbd ls {} | grep {image} || true", lab.pool)), image);
        assert_eq!(state_of(&lab, &spec), "live");
        assert_eq!(lab.sh(&format!("rbd snap ls --format json {spec} | jq length")), "1");
    }
}

#[test]
fn a_backup_that_is_restored_after_the_delete_survives_until_it_is_staged() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    for (id, image) in both_kinds(&lab, &driver) {
        let restore = export(&lab, &lab.spec(&image), &image);
        driver.delete(&id).unwrap();
        restore(&lab.spec(&image));
        retry(|| driver.delete(&id));
        assert!(has_image(&lab, &lab.pool, &image));

        driver.stage(&id, &spot, &block(Mode::SingleNodeWriter)).unwrap();
        driver.take_down(&id, &spot);
        retry(|| driver.delete(&id));
    }
    lab.assert_pool_empties();
}

#[test]
fn a_backup_of_a_snapshot_that_ceph_csi_took_survives_a_repeated_delete() {
    let lab = Lab::new();
    let (driver, old) = (lab.driver(), CephCsi::imitation(&lab));
    let snapshot = old.snapshot("s", &old.volume("v", MIB, &[], None));
    let restore = export(&lab, &lab.spec(&snapshot.image), "backup");
    driver.delete_snapshot(&snapshot.id).unwrap();
    restore(&lab.spec(&snapshot.image));
    retry(|| driver.delete_snapshot(&snapshot.id));
    assert!(has_image(&lab, &lab.pool, &snapshot.image));
}

#[test]
fn a_backup_that_has_been_imported_is_deleted_even_after_a_migration() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let (spec, restore) = (lab.spec(&id), export(&lab, &lab.spec(&id), "backup"));
    driver.delete(&id).unwrap();
    restore(&spec);
    lab.ask(&["import", &spec, "--id", &id]);
    migrate(&lab, &spec, &spec);
    retry(|| driver.delete(&id));
    lab.assert_pool_empties();
}

#[test]
fn a_volume_that_was_undeleted_and_migrated_within_its_pool_is_deleted() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[("retention", "1h")]));
    driver.delete(&id).unwrap();
    lab.ask(&["undelete", &id]);
    migrate(&lab, &lab.spec(&id), &lab.spec(&id));
    retry(|| driver.delete(&id));
    assert!(!has_image(&lab, &lab.pool, image_of(&id)));
}

#[test]
fn background_jobs_do_not_trim_a_restored_backup_of_a_tombstone_that_is_gone() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[("retention", "1h")]));
    let snapshot = driver.snapshot("s", &id).unwrap();
    lab.mark(&id, 7);
    driver.delete(&id).unwrap();
    drop(driver);

    // The backup is made before the tombstone is trimmed, and with a record whose retention has ended.
    let tombstone = format!("rbd/{}", lab.sh("rbd ls rbd"));
    lab.sh(&format!(
        "record=$(rbd image-meta get {tombstone} rbd-csi/volume | jq -c 'del(.retainedUntil)')
         rbd image-meta set {tombstone} rbd-csi/volume \"$record\""
    ));
    let (checksum, restore) = (lab.checksum(&tombstone), export(&lab, &tombstone, "backup"));
    let driver = lab.driver();
    retry(|| driver.delete_snapshot(&snapshot));
    drop(driver);

    restore(&tombstone);
    let driver = lab.driver();
    eventually("the backup has been looked at", || {
        driver.times_at("tend.keeps_copy") > 0 || lab.checksum(&tombstone) != checksum
    });
    assert_eq!(lab.checksum(&tombstone), checksum);
}

#[test]
fn only_old_deletion_markers_are_removed() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    driver.delete(&driver.new_volume(lab.request("v", MIB, &[]))).unwrap();
    drop(driver);
    let markers = || lab.sh("rados -p rbd listomapkeys rbd_trash | grep rbd-csi.deleted. || true");
    let recent = markers();
    assert_eq!(recent.lines().count(), 1);
    lab.sh("rados -p rbd setomapval rbd_trash rbd-csi.deleted.old \"10a2b3c4 $(date -d '31 days ago' +%s)\"");
    let _driver = lab.driver();
    eventually("only the recent marker is left", || markers() == recent);
}

pub(super) fn migrate(lab: &Lab, source: &str, target: &str) {
    lab.sh(&format!(
        "rbd migration prepare {source} {target}
         rbd migration execute --no-progress {target}; rbd migration commit --no-progress {target}"
    ));
}
