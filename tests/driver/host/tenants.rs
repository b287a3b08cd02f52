//! No tenant's key opens another tenant's volume, and a tenant's own Vault server gets no token that works elsewhere.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::{fs, thread};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::support::csi::*;
use crate::support::*;

fn with_vault(lab: Lab) -> Option<(Lab, Vault)> {
    let vault = Vault::for_lab(&lab)?;
    lab.write_kms(
        &json!({"v": vault.entry("vault"), "other": vault.entry("vault"), "account": vault.entry("vaulttenantsa")}),
    );
    Some((lab, vault))
}

fn copy_for(lab: &Lab, name: &str, source: &str, (kms, tenant): (&str, &str)) -> CreateVolumeRequest {
    let parameters = [&encrypted(kms)[..], &[("csi.storage.k8s.io/pvc/namespace", tenant)]].concat();
    CreateVolumeRequest {
        parameters: lab.request(name, 0, &parameters).parameters,
        ..lab.copy_request(name, 0, source)
    }
}

fn used_volume(lab: &Lab, driver: &Driver, vault: &Vault) -> String {
    let id = driver.new_volume(lab.request("source", MIB, &encrypted("v")));
    luks::imitate_use(lab, &id, &vault.passphrase(&id));
    lab.edit_record(&id, "contents", "used");
    id
}

#[track_caller]
fn assert_same_data_and_separate_keys(lab: &Lab, vault: &Vault, source: &str, copy: &str) {
    let (theirs, own) = (vault.passphrase(source), vault.passphrase(copy));
    let (original, copied) = (luks::decrypt(lab, source, &theirs).unwrap(), luks::decrypt(lab, copy, &own).unwrap());
    assert!(original.0 != copied.0 && original.1 == copied.1);
    assert!(luks::decrypt(lab, copy, &theirs).is_none() && luks::decrypt(lab, source, &own).is_none());
}

#[test]
fn hanging_copies_for_another_tenant_delay_no_clone_and_keep_no_snapshot() {
    let Some((lab, vault)) = with_vault(Lab::alone(&[])) else { return };
    let driver = lab.driver();
    let source = used_volume(&lab, &driver, &vault);
    // The pool has fewer replicas than its `min_size`, so every request to it hangs.
    let slow = lab.new_pool("slow");
    lab.sh(&format!("ceph osd pool set {slow} size 2 && ceph osd pool set {slow} min_size 2"));
    let copy = |index: usize| {
        let mut request = copy_for(&lab, &format!("far {index}"), &source, ("v", "rival"));
        request.parameters.insert("pool".into(), slow.clone());
        driver.create(request)
    };
    thread::scope(|scope| {
        let copies = Vec::from_iter((0..12).map(|index| scope.spawn(move || copy(index))));
        eventually("the copies hang", || driver.threads_named(&["tokio"]) >= 10);
        let near = driver.new_volume(copy_for(&lab, "near", &source, ("v", "team")));
        assert!(copies.iter().all(|copy| !copy.is_finished()));
        assert_eq!((lab.depth(&near), lab.sh(&format!("rbd snap ls {}", lab.spec(&source)))), (1, String::new()));
        lab.sh(&format!("ceph osd pool rm {slow} {slow} --yes-i-really-really-mean-it"));
    });
}

#[test]
fn a_copy_for_another_tenant_or_kms_has_keys_of_its_own() {
    let Some((lab, vault)) = with_vault(Lab::new()) else { return };
    let driver = lab.driver();
    let source = used_volume(&lab, &driver, &vault);
    let snapshot = driver.snapshot("s", &source).unwrap();
    for (name, from, to) in
        [("a", &source, ("v", "rival")), ("b", &snapshot, ("v", "rival")), ("c", &source, ("other", "team"))]
    {
        assert_same_data_and_separate_keys(&lab, &vault, &source, &driver.new_volume(copy_for(&lab, name, from, to)));
    }
    let near = driver.new_volume(copy_for(&lab, "near", &source, ("v", "team")));
    assert_eq!((lab.depth(&near), vault.passphrase(&near)), (1, vault.passphrase(&source)));

    for (option, words) in [(("encryptionType", "file"), "fscrypt"), (("integrityMode", "hmac-sha256"), "dm-integrity")]
    {
        let mut request = copy_for(&lab, "d", &source, ("v", "team"));
        request.parameters.extend(strings(&[option]));
        assert_refused(driver.create(request), Code::InvalidArgument, words);
    }
    luks::imitate_use(&lab, &source, "unknown");
    assert_refused(
        driver.create(copy_for(&lab, "d", &source, ("v", "rival"))),
        Code::FailedPrecondition,
        "no key of the source",
    );
    assert_eq!(
        (vault.names().len(), lab.sh(&format!("rbd snap ls {} | grep -c cloning || true", lab.spec(&source)))),
        (5, "0".into())
    );
}

#[test]
fn a_reencrypted_copy_has_room_for_all_data_after_a_short_luks_header() {
    let Some((lab, vault)) = with_vault(Lab::new()) else { return };
    let driver = lab.driver();
    let source = driver.new_volume(lab.request("source", MIB, &encrypted("v")));
    driver.take_down(&source, &luks::stage_header_only(&lab, &driver, &vault, &source, "--type=luks1"));
    let copy = driver.create(copy_for(&lab, "copy", &source, ("v", "rival"))).unwrap();
    assert_eq!((copy.capacity_bytes, &lab.image_info(&copy.volume_id)["size"]), (MIB, &json!(31 * MIB)));
}

#[test]
fn a_reencrypted_copy_survives_a_kill_at_every_step() {
    let Some((lab, vault)) = with_vault(Lab::alone(&[])) else { return };
    let driver = lab.driver();
    let source = used_volume(&lab, &driver, &vault);
    let (snapshot, mut requests) = (driver.snapshot("s", &source).unwrap(), Vec::new());
    for point in 1.. {
        requests.push(copy_for(&lab, &point.to_string(), &snapshot, ("v", "rival")));
        let victim = lab.driver_with(|command| _ = command.env("RBD_CSI_KILL_AT", point.to_string()));
        if victim.create(requests[point - 1].clone()).is_ok() {
            break;
        }
        assert!(victim.has_killed_itself());
    }
    announce(&format!("kill points: {} in a reencryption", requests.len() - 1));
    let copies = in_parallel(requests.len(), |index| retry(|| driver.create(requests[index].clone())).volume_id);
    copies.iter().for_each(|copy| assert_same_data_and_separate_keys(&lab, &vault, &source, copy));
    assert_eq!(vault.names().len(), copies.len() + 1);
}

#[test]
fn a_tenants_own_vault_server_gets_a_token_that_is_valid_only_for_that_server() {
    let Some((lab, vault)) = with_vault(Lab::new()) else { return };
    let Some(server) = ApiServer::start(&lab, 6493) else { return };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let meta = |name| json!({"namespace": "team", "name": name});
    server.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team"}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": meta("ceph-csi-vault-sa")},
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta("ceph-csi-kms-config"), "data": {"vaultAddress": address, "vaultCAFromSecret": ""}},
    ]}));
    let login = thread::spawn(move || {
        let (mut request, mut line) = (BufReader::new(listener.accept().unwrap().0), String::new());
        while request.read_line(&mut line).unwrap() > 2 {}
        serde_json::Deserializer::from_reader(request.by_ref()).into_iter::<Value>().next().unwrap().unwrap()
    });
    let driver = Driver::start(&lab.path(""), server.in_pod("admin", &lab.command()));
    assert_refused(
        driver.create(lab.request("v", MIB, &encrypted("account"))),
        Code::FailedPrecondition,
        "an audience",
    );
    let mut entry = vault.entry("vaulttenantsa");
    entry["vaultRolesHaveAudience"] = true.into();
    lab.write_kms(&json!({"account": entry}));
    assert_refused(driver.create(lab.request("v", MIB, &encrypted("account"))), Code::Unavailable, "KMS \"account\"");

    let token = login.join().unwrap()["jwt"].as_str().unwrap().to_owned();
    let claims: Value =
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap()).unwrap();
    assert_eq!(claims["aud"], json!([address]));
    assert!(!server.kubectl(&["--token", &token, "get", "--raw", "/api"]).output().unwrap().status.success());
}

#[test]
fn a_vault_token_among_the_credentials_is_renewed() {
    let Some((lab, vault)) = with_vault(Lab::new()) else { return };
    let rules = json!({"path": {"*": {"capabilities": ["create", "read", "update", "delete"]}}});
    vault.send("POST", "sys/policies/acl/all", &json!({"policy": rules.to_string()}));
    let token =
        vault.send("POST", "auth/token/create", &json!({"period": "12s", "policies": ["all"]}))["auth"]["client_token"]
            .take();
    fs::write(lab.path("credentials/east/vaultToken"), token.as_str().unwrap()).unwrap();
    let driver = lab.driver();
    eventually("it has outlived its first life", || {
        let data = vault.send("POST", "auth/token/lookup", &json!({"token": token}))["data"].take();
        data["last_renewal_time"].as_u64() > Some(data["creation_time"].as_u64().unwrap() + 12)
    });
    driver.new_volume(lab.request("v", MIB, &encrypted("v")));
}
