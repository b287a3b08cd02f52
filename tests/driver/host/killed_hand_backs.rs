//! A hand-back that is killed and not repeated leaves nothing that outlives the volume and its snapshots.

use std::fs;

use serde_json::json;

use crate::support::*;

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
