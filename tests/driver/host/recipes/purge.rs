//! Tests of the `purge` command, which frees a deleted volume before its retention has ended.

use rustix::process::Signal;
use serde_json::json;

use super::claim_request;
use crate::support::*;

const RETAINED: [(&str, &str); 1] = [("retention", "7d")];

fn retained_volume(lab: &Lab, driver: &Driver, claim: &str) -> String {
    let id = driver.new_volume(claim_request(lab, claim, 8 * MIB, &RETAINED));
    lab.mark(&id, 7);
    id
}

fn data_objects(lab: &Lab) -> usize {
    lab.cluster.objects(&lab.pool).iter().filter(|name| name.starts_with("rbd_data.")).count()
}

#[test]
fn purge_frees_a_retained_volume_and_never_its_live_successor() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let old = retained_volume(&lab, &driver, "db");
    for name in ["shop/db", &old] {
        lab.assert_fails(&["purge", name], 1, "has not been deleted");
    }
    driver.delete(&old).unwrap();
    // The successor has the same claim and the same image name.
    let successor = retained_volume(&lab, &driver, "db");
    lab.assert_fails(&["purge", "shop/db", "--instanceid=other"], 1, "another --instanceid");
    assert_eq!(lab.ask(&["purge", "shop/db", "--dry-run"])["volume"]["id"], old);
    assert_eq!(lab.ask(&["volumes", "--deleted"])["volumes"][0]["id"], old);

    assert_eq!(lab.ask_until_done(&["purge", "shop/db"])["volume"]["id"], old);
    assert_eq!((lab.sh("rbd trash ls --all"), data_objects(&lab)), (String::new(), 1));
    lab.assert_fails(&["purge", "shop/db"], 1, "has not been deleted");
    lab.assert_fails(&["purge", &old], 4, "does not exist");

    // An interrupted delete may still be undone, and an admin's `rbd trash mv` is not a delete. `purge` must refuse
    // both.
    lab.edit_record(&successor, "state", "deleted");
    lab.assert_fails(&["purge", &successor], 1, "has not finished");
    lab.edit_record(&successor, "state", "live");
    lab.sh(&format!("rbd trash mv {}", lab.spec(&successor)));
    assert_ne!(lab.operate(&["purge", &successor]).0, 0);
    lab.sh("rbd trash restore $(rbd trash ls | cut -d' ' -f1)");
    assert_eq!(lab.first_byte(&successor), 7);
}

#[test]
fn purge_spares_snapshots_and_clones() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = retained_volume(&lab, &driver, "db");
    let snapshot = driver.snapshot("s", &id).unwrap();
    lab.mark_at(&id, 4 * MIB, 1);
    driver.delete(&id).unwrap();
    assert_eq!(data_objects(&lab), 2);
    assert_eq!(lab.ask_until_done(&["purge", &id])["snapshots"].as_array().unwrap().len(), 1);
    assert_eq!(data_objects(&lab), 1);
    lab.assert_fails(&["undelete", &id], 1, "cannot be brought back");

    let mut request = lab.copy_request("restored", 0, &snapshot);
    request.parameters.extend(strings(&RETAINED));
    let parent = driver.new_volume(request);
    let clone = driver.new_volume(lab.copy_request("clone", 0, &parent));
    driver.delete(&parent).unwrap();
    assert_eq!(lab.ask_until_done(&["purge", &parent])["clones"], json!([lab.spec(&clone)]));
    assert_eq!(lab.first_byte(&clone), 7);
    retry(|| driver.delete(&clone).and(driver.delete_snapshot(&snapshot)));
    lab.assert_pool_empties();
}

#[test]
fn purge_frees_the_old_image_of_a_moved_volume_only_once_the_volume_is_deleted() {
    let lab = Lab::alone(&[]);
    let (driver, new) = (lab.driver(), lab.new_pool("new"));
    let id = retained_volume(&lab, &driver, "db");
    lab.ask(&["move", &id, "--pool", &new]);
    lab.assert_fails(&["purge", &id], 1, "has not been deleted");
    assert_eq!(data_objects(&lab), 1);
    driver.delete(&id).unwrap();
    lab.ask_until_done(&["purge", "shop/db"]);
    assert_eq!((data_objects(&lab), lab.sh(&format!("rbd trash ls; rbd trash ls {new}"))), (0, String::new()));
}

#[test]
fn purge_leaves_a_volume_alone_that_was_undeleted_after_its_lookup() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = retained_volume(&lab, &driver, "db");
    driver.delete(&id).unwrap();
    let mut purge = lab.start(&["purge", &id], &[("RBD_CSI_STOP_BEFORE", "purge.end_retention")]);
    assert!(purge.is_interrupted());
    lab.ask(&["undelete", &id]);
    let (code, _, messages) = purge.finish();
    assert!(code == Some(1) && messages.contains("has not been deleted"), "{messages}");
    assert_eq!((lab.first_byte(&id), lab.record(&id)["state"].take()), (7, json!("live")));
}

#[test]
fn purge_removes_the_keys_from_vault_even_after_it_was_killed() {
    let lab = Lab::alone(&[]);
    let Some(vault) = Vault::for_lab(&lab) else { return };
    lab.write_kms(&json!({"v": vault.entry("vault")}));
    let driver = lab.driver();
    let points = ["purge.end_retention", "purge.end_deferment", "purge.retention_ended", "purge.emptied"];
    let parameters = [&encrypted("v")[..], &RETAINED].concat();
    let ids = points.map(|point| driver.new_volume(lab.request(point, MIB, &parameters)));
    for id in &ids {
        driver.delete(id).unwrap();
    }
    // The command must not depend on a controller.
    driver.stop(Signal::TERM);
    assert_eq!(vault.names().len(), ids.len());

    for (id, point) in ids.iter().zip(points) {
        let mut purge = lab.start(&["purge", id], &[("RBD_CSI_STOP_BEFORE", point)]);
        assert!(purge.is_interrupted(), "{point}");
        drop(purge);
        // At the last point the image is gone already.
        if point != "purge.emptied" {
            lab.ask_until_done(&["purge", id]);
        }
        assert!(!vault.names().contains(id), "{point}");
    }
    assert_eq!(lab.sh("rbd trash ls --all"), "");
}

fn kill_purge_before_the_deferment_ends(lab: &Lab, name: &str) {
    let mut purge = lab.start(&["purge", name], &[("RBD_CSI_STOP_BEFORE", "purge.end_deferment")]);
    assert!(purge.is_interrupted());
}

#[test]
fn a_killed_purge_can_be_repeated_by_a_claim_that_has_a_live_successor() {
    for has_snapshot in [false, true] {
        let lab = Lab::alone(&[]);
        let driver = lab.driver();
        let old = retained_volume(&lab, &driver, "db");
        if has_snapshot {
            driver.snapshot("s", &old).unwrap();
        }
        lab.mark_at(&old, 4 * MIB, 1);
        driver.delete(&old).unwrap();
        let successor = retained_volume(&lab, &driver, "db");
        driver.stop(Signal::TERM);

        kill_purge_before_the_deferment_ends(&lab, "shop/db");
        assert_eq!(lab.ask_until_done(&["purge", "shop/db"])["volume"]["id"], old);
        assert_eq!((lab.sh("rbd trash ls --all"), data_objects(&lab)), (String::new(), 1 + usize::from(has_snapshot)));
        assert_eq!(lab.first_byte(&successor), 7);
        lab.assert_fails(&["purge", "shop/db"], 1, "has not been deleted");
    }
}

#[test]
fn a_repeated_purge_refuses_to_choose_between_deleted_volumes_of_one_claim() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let first = retained_volume(&lab, &driver, "db");
    driver.delete(&first).unwrap();
    kill_purge_before_the_deferment_ends(&lab, "shop/db");
    let second = retained_volume(&lab, &driver, "db");
    driver.delete(&second).unwrap();
    driver.stop(Signal::TERM);

    let assert_refusal_names_both = || {
        let (code, _, messages) = lab.operate(&["purge", "shop/db"]);
        assert!(code != 0 && messages.contains(&first) && messages.contains(&second), "{code}: {messages}");
        assert_eq!(data_objects(&lab), 2);
    };
    // The second volume is still retained at first, and then its purge is unfinished too.
    assert_refusal_names_both();
    kill_purge_before_the_deferment_ends(&lab, &second);
    assert_refusal_names_both();
    lab.ask_until_done(&["purge", &first]);
    assert_eq!(lab.ask_until_done(&["purge", "shop/db"])["volume"]["id"], second);
    assert_eq!(data_objects(&lab), 0);
}

/// Copies the only image in the trash of the lab's pool into the trash of `pool`, and leaves the original where it was.
fn copy_trashed_image(lab: &Lab, pool: &str) {
    lab.sh(&format!(
        "read -r id name < <(rbd trash ls)
         rbd trash restore $id; rbd cp --no-progress $name {pool}/$name
         rbd trash mv --expires-at=2100-01-01 $name; rbd trash mv {pool}/$name"
    ));
}

/// Returns the deleted volume's ID and the backup's pool. No controller is left running.
fn retained_volume_with_trashed_backup(lab: &Lab) -> (String, String) {
    let (driver, backups) = (lab.driver(), lab.new_pool("backups"));
    let id = retained_volume(lab, &driver, "db");
    driver.delete(&id).unwrap();
    driver.stop(Signal::TERM);
    copy_trashed_image(lab, &backups);
    (id, backups)
}

#[test]
fn purge_never_takes_a_backup_in_the_trash_for_the_volume() {
    let lab = Lab::alone(&[]);
    let (id, backups) = retained_volume_with_trashed_backup(&lab);
    let backup = lab.sh(&format!("rbd trash ls {backups}"));

    kill_purge_before_the_deferment_ends(&lab, "shop/db");
    assert_eq!(lab.ask_until_done(&["purge", "shop/db"])["volume"]["pool"], lab.pool);
    assert_eq!(data_objects(&lab), 0);
    lab.assert_fails(&["purge", "shop/db"], 4, "no volume has");
    lab.assert_fails(&["purge", &id], 4, "does not exist");
    assert_eq!(lab.sh(&format!("rbd trash ls {backups}")), backup);
}

#[test]
fn purge_refuses_to_choose_between_a_volume_and_its_copy_in_the_same_trash() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = retained_volume(&lab, &driver, "db");
    driver.delete(&id).unwrap();
    driver.stop(Signal::TERM);
    lab.sh("read -r id name < <(rbd trash ls)
            rbd trash restore $id; rbd cp --no-progress $name copy; rbd trash mv --expires-at=2100-01-01 $name
            rbd rename copy $name; rbd trash mv $name");
    for name in ["shop/db", &id] {
        lab.assert_fails(&["purge", name], 1, "several images have the record");
    }
    assert_eq!(data_objects(&lab), 2);
}

#[test]
fn purge_spares_a_backup_of_the_old_image_of_a_moved_volume() {
    let lab = Lab::alone(&[]);
    let (driver, new, backups) = (lab.driver(), lab.new_pool("new"), lab.new_pool("backups"));
    let id = retained_volume(&lab, &driver, "db");
    lab.ask(&["move", &id, "--pool", &new]);
    driver.delete(&id).unwrap();
    driver.stop(Signal::TERM);
    copy_trashed_image(&lab, &backups);
    lab.ask_until_done(&["purge", "shop/db"]);
    assert_eq!(data_objects(&lab), 0);
    assert_ne!(lab.sh(&format!("rbd trash ls {backups}")), "");
}

#[test]
fn the_controller_spares_a_backup_in_the_trash_after_its_original_has_been_purged() {
    let lab = Lab::alone(&[]);
    let (id, backups) = retained_volume_with_trashed_backup(&lab);
    lab.ask_until_done(&["purge", &id]);
    assert_eq!(data_objects(&lab), 0);

    let driver = lab.driver();
    let is_in_trash = || !lab.sh(&format!("rbd trash ls {backups}")).is_empty();
    eventually("the controller has looked at the backup", || driver.times_at("purge.keeps_copy") > 0 || !is_in_trash());
    assert!(is_in_trash());
}
