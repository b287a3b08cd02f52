//! A hand-back that is killed and not repeated leaves nothing that outlives the volume and its snapshots.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use super::hand_back::{COMMAND, delete_all, handles, lab_with_mgr};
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
            retry(|| match driver.delete_snapshot(snapshot).and_then(|()| driver.delete(volume)) {
                Err(status) if status.code() == Code::FailedPrecondition => Ok(()),
                answer => answer,
            });
            // Whatever has got its handle from the killed run is in the output of the next run.
            let mut out = String::new();
            eventually("a second run finishes", || {
                let (code, messages);
                (code, out, messages) = lab.operate(&[instance, COMMAND[0], COMMAND[1]]);
                print!("{messages}");
                code == 0
            });
            delete_all(&lab, &driver, handles(&serde_json::from_str(&out).unwrap()).into_values());
        }
    });
    let _purger = lab.driver();
    assert_eq!(vault.names(), Vec::<String>::new());
    assert_eq!(lab.sh(JOURNAL_KEYS), "");
    lab.assert_pool_empties();
}

#[test]
fn a_hand_back_after_a_move_removes_what_a_killed_hand_back_has_left_in_the_old_pool() {
    let lab = Lab::alone(&[]);
    let Some(vault) = Vault::for_lab(&lab) else { return };
    lab.write_kms(&json!({"v": vault.entry("vault")}));
    let (driver, new_pool) = (lab.driver(), lab.new_pool("new"));
    let id = driver.new_volume(lab.request("v", MIB, &encrypted("v")));
    driver.snapshot("s", &id).unwrap();
    let passphrase = vault.passphrase(&id);
    let mut killed = lab.start(&COMMAND, &[("RBD_CSI_STOP_BEFORE", "record.write")]);
    assert!(killed.is_interrupted());
    drop(killed);
    assert_eq!(vault.names().len(), 2);

    lab.ask_until_done(&["move", &id, "--pool", &new_pool]);
    let back = handles(&lab.ask_until_done(&COMMAND));
    let mut expected = [back["s"].id.clone(), back["v"].id.clone()];
    expected.sort();
    assert_eq!(vault.names(), expected);
    assert_eq!(vault.passphrase(&back["s"].id), passphrase);
    assert_eq!(lab.sh("rbd ls"), "");
    assert_eq!(lab.sh(JOURNAL_KEYS), "");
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
