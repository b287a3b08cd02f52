//! A delete removes what a killed hand-back has left, and never a key that a handed-back volume or snapshot needs.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::hand_back::{COMMAND, delete_all, handles, lab_with_mgr, repeat_until_done};
use crate::support::*;

const JOURNAL_KEYS: &str = "for name in $(rados -p rbd ls | grep ^csi); do rados -p rbd listomapkeys $name; done";

#[test]
fn deleting_a_volume_and_its_snapshot_after_a_killed_hand_back_leaves_no_key_and_no_image() {
    let lab = lab_with_mgr();
    let Some(vault) = Vault::for_lab(&lab) else { return };
    lab.write_kms(&json!({"v": vault.entry("vault")}));
    let mut trials = Vec::new();
    for point in 1.. {
        // Each run has its own instance ID, so that it sees only one volume.
        let instance = format!("--instanceid=killed-{point}");
        let driver = lab.driver_with(|command| _ = command.arg(&instance));
        let volume = driver.new_volume(lab.request("v", MIB, &encrypted("v")));
        let snapshot = driver.snapshot("s", &volume).unwrap();
        driver.stop(Signal::TERM);

        let mut command = lab.command();
        command.arg(&instance).args(COMMAND).env("RBD_CSI_KILL_AT", point.to_string());
        let exit_code = command.output().unwrap().status.code();
        trials.push((instance, volume, snapshot));
        if exit_code.is_some() {
            assert_eq!(exit_code, Some(0));
            announce(&format!("kill points: {} in an encrypted hand-back", point - 1));
            break;
        }
    }

    in_parallel(4, |lane| {
        for (instance, volume, snapshot) in trials.iter().skip(lane).step_by(4) {
            let driver = lab.driver_with(|command| _ = command.arg(instance));
            // A delete by the old ID is refused between the image's rename and its new record.
            let is_renamed = !lab.sh("rbd ls").contains(image_of(volume));
            retry(|| match driver.delete_snapshot(snapshot).and_then(|()| driver.delete(volume)) {
                Err(status) if is_renamed && status.code() == Code::FailedPrecondition => Ok(()),
                answer => answer,
            });
            // Whatever has got its handle from the killed run is in the output of the next run.
            let back = repeat_until_done(&lab, instance);
            assert_eq!(back.contains_key("v"), is_renamed, "{instance}");
            for made in back.values() {
                assert!(vault.names().contains(&made.id), "{instance}: {} has lost its key", made.id);
            }
            delete_all(&lab, &driver, back.into_values());
        }
    });
    let _purger = lab.driver();
    assert_eq!(vault.names(), Vec::<String>::new());
    assert_eq!(lab.sh(JOURNAL_KEYS), "");
    lab.assert_pool_empties();
}

/// An encrypted volume in a cluster of its own.
struct Subject {
    driver: Driver,
    vault: Vault,
    volume: String,
    lab: Lab,
}

impl Subject {
    fn new() -> Option<Self> {
        let lab = Lab::alone(&[]);
        let vault = Vault::for_lab(&lab)?;
        lab.write_kms(&json!({"v": vault.entry("vault")}));
        let driver = lab.driver();
        let volume = driver.new_volume(lab.request("v", MIB, &encrypted("v")));
        Some(Self { driver, vault, volume, lab })
    }

    fn kill_hand_back_at(&self, point: &str) {
        let mut killed = self.lab.start(&COMMAND, &[("RBD_CSI_STOP_BEFORE", point)]);
        assert!(killed.is_interrupted());
    }

    /// Runs a hand-back to its end, and returns the new handles in the order in which Vault lists keys.
    fn finish_hand_back(&self) -> Vec<String> {
        let back = handles(&self.lab.ask_until_done(&COMMAND));
        let mut ids = Vec::from_iter(back.into_values().map(|made| made.id));
        ids.sort();
        ids
    }
}

#[test]
fn a_hand_back_after_a_move_removes_what_a_killed_hand_back_has_left_in_the_old_pool() {
    let Some(subject) = Subject::new() else { return };
    let Subject { lab, driver, vault, volume } = &subject;
    let new_pool = lab.new_pool("new");
    driver.snapshot("s", volume).unwrap();
    subject.kill_hand_back_at("hand_back.snapshot_cloned");
    assert_eq!(vault.names().len(), 2);

    lab.ask_until_done(&["move", volume, "--pool", &new_pool]);
    assert_eq!(subject.finish_hand_back(), vault.names());
    assert_eq!(lab.sh("rbd ls"), "");
    assert_eq!(lab.sh(JOURNAL_KEYS), "");
}

#[test]
fn a_hand_back_after_a_move_removes_the_volume_key_that_a_killed_hand_back_has_stored() {
    let Some(subject) = Subject::new() else { return };
    let Subject { lab, vault, volume, .. } = &subject;
    subject.kill_hand_back_at("hand_back.key_stored");
    assert_eq!(vault.names().len(), 2);

    lab.ask_until_done(&["move", volume, "--pool", &lab.new_pool("new")]);
    assert_eq!(subject.finish_hand_back(), vault.names());
}

#[test]
fn deleting_a_backup_from_an_unfinished_hand_back_keeps_the_keys_of_what_was_handed_back() {
    for point in ["hand_back.snapshot_cloned", "hand_back.key_stored", "hand_back.key_replaced"] {
        let Some(subject) = Subject::new() else { return };
        let Subject { lab, driver, vault, volume } = &subject;
        // `rbd export` cannot read an image whose snapshot has been handed back.
        let mut snapshot = None;
        if point == "hand_back.snapshot_cloned" {
            snapshot = Some(driver.snapshot("s", volume).unwrap());
        }
        let (spec, backup) = (lab.spec(volume), lab.path("backup"));
        let mut first_run = lab.start(&COMMAND, &[("RBD_CSI_HOLD_AT", point)]);
        first_run.await_point(point);
        lab.sh(&format!("rbd export --export-format 2 {spec} {}", text(&backup)));
        first_run.release();
        assert_eq!(first_run.finish().0, Some(0));
        let new_handles = subject.finish_hand_back();
        assert_eq!(new_handles.len(), if snapshot.is_some() { 2 } else { 1 });

        // The pool now looks like the pool of another site, which has only the backup and uses the same Vault.
        lab.sh("for image in $(rbd ls); do rbd trash mv $image; done");
        lab.sh("for name in $(rados -p rbd ls | grep ^csi); do rados -p rbd rm $name; done");
        lab.sh(&format!("rbd import --export-format 2 {} {spec}", text(&backup)));
        if let Some(snapshot) = &snapshot {
            retry(|| driver.delete_snapshot(snapshot));
        }
        retry(|| driver.delete(volume));
        assert_eq!(lab.sh("rbd ls"), "", "{point}");
        assert_eq!(vault.names(), new_handles, "{point}");
    }
}

#[test]
fn a_snapshot_can_be_deleted_after_somebody_has_used_the_clone_of_a_killed_hand_back() {
    let changes = [
        "rbd rename $clone renamed",
        "rbd bench --io-type write --io-total 4096 $clone",
        "rbd snap create $clone@by-a-backup-job",
    ];
    in_parallel(changes.len(), |index| {
        let change = changes[index];
        let Some(subject) = Subject::new() else { return };
        let Subject { lab, driver, vault, volume } = &subject;
        let snapshot = driver.snapshot("s", volume).unwrap();
        subject.kill_hand_back_at("hand_back.snapshot_cloned");
        lab.sh(&format!("clone=$(rbd ls | grep ^csi-snap); {change}"));

        retry(|| driver.delete_snapshot(&snapshot));
        assert_eq!(lab.sh("rbd ls").lines().count(), 2, "{change}");
        assert_eq!(vault.names().len(), 2, "{change}");
    });
}

#[test]
fn a_snapshot_can_be_deleted_if_a_killed_hand_back_ran_in_a_cluster_that_the_config_lacks() {
    let lab = Lab::new();
    let driver = lab.driver();
    let volume = driver.new_volume(lab.request("v", MIB, &[]));
    let snapshot = driver.snapshot("s", &volume).unwrap();
    let spec = lab.spec(&volume);
    let key = lab.sh(&format!("rbd image-meta list {spec} | grep -o '^rbd-csi/snapshot/\\S*'"));
    let mut record: Value = serde_json::from_str(&lab.sh(&format!("rbd image-meta get {spec} {key}"))).unwrap();
    let handle = "0001-0004-lost-0000000000000001-08fd1f45-8638-3a46-5182-d5111eb5f734";
    record["handBack"] = json!({"image": lab.record(&volume)["imageId"], "handles": [handle]});
    lab.sh(&format!("rbd image-meta set {spec} {key} '{record}'"));

    driver.delete_snapshot(&snapshot).unwrap();
    driver.delete(&volume).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn the_key_of_a_killed_hand_back_stays_if_another_site_may_have_the_volume() {
    let Some(subject) = Subject::new() else { return };
    let Subject { lab, driver, vault, volume } = &subject;
    subject.kill_hand_back_at("hand_back.key_stored");
    let mut record = lab.record(volume);
    record["encryption"]["shared"] = true.into();
    lab.sh(&format!("rbd image-meta set {} rbd-csi/volume '{record}'", lab.spec(volume)));

    retry(|| driver.delete(volume));
    assert_eq!(vault.names().len(), 2);
}

#[test]
fn hand_back_refuses_to_store_a_key_whose_name_is_queued_for_removal() {
    let Some(Subject { lab, driver, vault, volume }) = Subject::new() else { return };
    drop(driver);
    let planned = handles(&lab.ask(&[&COMMAND[..], &["--dry-run"]].concat()));
    let encryption = json!({"kms": "v", "keys": [{"name": planned["v"].id}]});
    let removal = json!({"version": 1, "volume": volume, "encryption": encryption});
    lab.sh(&format!("rados -p rbd setomapval rbd_directory rbd-csi.keys-unused.0 '{removal}'"));

    lab.assert_fails(&COMMAND, 3, "is queued for removal");
    assert_eq!(vault.names(), [volume]);
}

/// Creates a volume with three keys in Vault: its own key, a key of a killed import and a key that a hand-back has
/// replaced.
fn volume_with_unused_keys(lab: &Lab, driver: &Driver, vault: &Vault) -> String {
    let id = driver.new_volume(lab.request("v", MIB, &encrypted("v")));
    let mut record = lab.record(&id);
    let store_key = |name: &str| {
        let secret = json!({"data": {"data": {"passphrase": "unused"}}});
        vault.send("POST", &format!("{}/data/{name}", vault.mount), &secret);
        json!({"kms": "v", "tenant": "team", "headerBytes": 16 * MIB, "keys": [{"name": name}]})
    };
    let attempts = json!({"image": record["imageId"], "tries": [store_key("of-import")]});
    record["handBack"] = json!({"formerKeys": store_key("of-hand-back")});
    lab.sh(&format!("rbd image-meta set {} rbd-csi/volume '{record}'", lab.spec(&id)));
    lab.sh(&format!("rbd image-meta set {} .rbd-csi/import '{attempts}'", lab.spec(&id)));
    assert_eq!(vault.names().len(), 3);
    id
}

#[test]
fn a_delete_removes_the_keys_that_a_killed_hand_back_or_import_has_left() {
    let lab = Lab::new();
    let Some(vault) = Vault::for_lab(&lab) else { return };
    lab.write_kms(&json!({"v": vault.entry("vault")}));
    let driver = lab.driver();
    let id = volume_with_unused_keys(&lab, &driver, &vault);

    driver.delete(&id).unwrap();
    assert_eq!(vault.names(), Vec::<String>::new());
    lab.assert_pool_empties();
}

#[test]
fn unused_keys_that_vault_refuses_to_remove_at_the_delete_are_removed_once_the_token_works() {
    let lab = Lab::alone(&[]);
    let Some(vault) = Vault::for_lab(&lab) else { return };
    lab.write_kms(&json!({"v": vault.entry("vault")}));
    let (driver, token) = (lab.driver(), lab.path("credentials/east/vaultToken"));
    let id = volume_with_unused_keys(&lab, &driver, &vault);
    fs::write(&token, "expired").unwrap();
    driver.delete(&id).unwrap();
    drop(driver);
    let report = lab.operate(&["doctor"]).1;
    assert!(report.contains("of-import") && report.contains("of-hand-back"), "{report}");

    fs::write(&token, "root").unwrap();
    let _next = lab.driver();
    eventually("all keys are gone", || vault.names().is_empty());
    eventually("no removal is queued", || !lab.sh("rados -p rbd listomapkeys rbd_directory").contains("rbd-csi.keys"));
    lab.assert_pool_empties();
}
