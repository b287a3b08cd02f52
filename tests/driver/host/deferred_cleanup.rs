//! Cleanup that a delete cannot do at once is done later. Rewriting a record keeps the fields that a later release has
//! stored.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_key_that_a_delete_could_not_remove_from_vault_is_removed_once_the_token_works() {
    let lab = Lab::alone(&[]);
    let Some(vault) = Vault::for_lab(&lab) else { return };
    lab.write_kms(&json!({"v": vault.entry("vault")}));
    let (driver, token) = (lab.driver(), lab.path("credentials/east/vaultToken"));
    let id = driver.new_volume(lab.request("v", MIB, &encrypted("v")));
    fs::write(&token, "expired").unwrap();
    driver.delete(&id).unwrap();
    drop(driver);
    assert_eq!(vault.names(), [id.as_str()]);
    let report = lab.operate(&["doctor"]).1;
    assert!(report.contains(&id), "{report}");

    fs::write(&token, "root").unwrap();
    let _next = lab.driver();
    eventually("the key is gone", || vault.names().is_empty());
    lab.assert_pool_empties();
}

#[test]
fn a_tombstone_is_removed_once_its_last_foreign_snapshot_is_gone() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let snapshot = driver.snapshot("s", &id).unwrap();
    driver.delete(&id).unwrap();
    let tombstone = lab.sh("rbd ls");
    lab.sh(&format!("rbd snap create {tombstone}@backup"));
    driver.delete_snapshot(&snapshot).unwrap();
    assert!(lab.operate(&["doctor"]).1.contains("backup"));
    lab.sh(&format!("rbd snap rm {tombstone}@backup"));
    lab.assert_pool_empties();
}

#[test]
fn a_tombstone_keeps_only_the_data_that_its_snapshots_need() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let source = driver.new_volume(lab.request("source", 16 * MIB, &[]));
    lab.mark(&source, 7);
    let id = driver.new_volume(lab.copy_request("v", 32 * MIB, &source));
    let snapshot = driver.snapshot("s", &id).unwrap();
    let prefix = lab.image_info(&id)["block_name_prefix"].as_str().unwrap().to_owned();
    lab.fill(&id, 32 * MIB);
    let stored = format!(
        "for name in $(rados -p rbd ls | grep -F {prefix}); do rados -p rbd stat $name || true; done | awk '{{sum += $NF}} END {{print sum + 0}}'"
    );
    assert_eq!(lab.sh(&stored), (32 * MIB).to_string());
    driver.delete(&id).unwrap();
    eventually("the later data is gone", || lab.sh(&stored) == "0");

    let restored = driver.new_volume(lab.copy_request("restored", 0, &snapshot));
    assert_eq!(lab.first_byte(&restored), 7);
    retry(|| driver.delete(&restored).and(driver.delete(&source)).and(driver.delete_snapshot(&snapshot)));
    lab.assert_pool_empties();
}

#[test]
fn rewriting_a_record_keeps_unknown_fields_at_every_depth() {
    let lab = Lab::new();
    lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}}));
    let (driver, readers) = (lab.node("a"), block(Mode::MultiNodeReaderOnly));
    let id = driver.new_volume(lab.request("v", MIB, &encrypted("m")));
    driver.attach(&id, "a", &readers).unwrap();
    let spec = lab.spec(&id);
    let read = |key: &str| serde_json::from_str::<Value>(&lab.sh(&format!("rbd image-meta get {spec} {key}"))).unwrap();
    let mut record = read("rbd-csi/volume");
    record["handBack"] = serde_json::json!({});
    lab.sh(&format!("rbd image-meta set {spec} rbd-csi/volume '{record}'"));
    let places = [
        (
            "rbd-csi/volume",
            &["", "/access", "/handBack", "/encryption", "/encryption/keys/0", "/encryption/keys/0/wrapped"][..],
        ),
        (".rbd-csi/nodes", &[""]),
    ];
    for (key, pointers) in places {
        let mut value = read(key);
        pointers.iter().for_each(|pointer| value.pointer_mut(pointer).unwrap()["later"] = 1.into());
        lab.sh(&format!("rbd image-meta set {spec} {key} '{value}'"));
    }
    driver.modify(&id, &[("maxIops", "100")]).and(driver.attach(&id, "b", &readers)).unwrap();
    for (key, pointers) in places {
        pointers
            .iter()
            .for_each(|pointer| assert_eq!(read(key).pointer(pointer).unwrap()["later"], 1, "{key} {pointer}"));
    }
}
