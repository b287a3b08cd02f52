//! Tests of KMIP and the cloud KMS providers: their failures, their vendors' own clients, and the keys that ceph-csi
//! has stored in them.

use std::process::Command;
use std::{env, fs, thread};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::support::clouds::Behaviour;
use crate::support::csi::*;
use crate::support::*;

fn with_servers() -> Option<(Lab, KeyServers)> {
    let mut lab = Lab::new();
    KeyServers::for_lab(&mut lab).map(|servers| (lab, servers))
}

fn copy(lab: &Lab, name: &str, source: &str, kms: &str) -> CreateVolumeRequest {
    CreateVolumeRequest {
        parameters: lab.request(name, 0, &encrypted(kms)).parameters,
        ..lab.copy_request(name, 0, source)
    }
}

#[test]
fn each_kms_provider_stores_a_key_and_returns_it() {
    let Some((lab, servers)) = with_servers() else { return };
    let driver = lab.driver();
    for kms in PROVIDERS {
        let id = driver.new_volume(lab.request(kms, MIB, &encrypted(kms)));
        let clone = driver.new_volume(copy(&lab, &format!("clone of {kms}"), &id, kms));
        let keys = [&id, &clone].map(|id| lab.record(id)["encryption"]["keys"][0].take());
        let nonce = keys[0]["wrapped"]["nonce"].as_str().map(|text| STANDARD.decode(text).unwrap().len());
        let expected =
            [("kmip", Some(16)), ("kmip-get", Some(12)), ("azure", None)].into_iter().find(|(name, _)| *name == kms);
        assert!(keys[0] != keys[1] && nonce == expected.map_or(Some(0), |(_, length)| length), "{kms}: {keys:?}");
        [clone, id].iter().for_each(|id| retry(|| driver.delete(id)));
    }
    let state = servers.clouds.state.lock().unwrap();
    assert!(state.secrets.is_empty());
    let passphrases = state.wrapped.values().map(|(passphrase, _)| passphrase.as_str());
    let log = driver.log();
    assert!(
        passphrases.chain(["aws-secret", "api-key", "a-short-lived", "an-identity-token"]).all(|it| !log.contains(it))
    );
    lab.assert_pool_empties();
}

#[test]
fn a_failing_kms_is_named_in_the_error_and_no_volume_is_created() {
    let Some((lab, mut servers)) = with_servers() else { return };
    let driver = lab.driver();
    let assert_fails = |kms: &str, code| {
        assert_refused(driver.create(lab.request("v", MIB, &encrypted(kms))), code, &format!("KMS {kms:?}"));
    };
    for (status, code) in [(429, Code::Unavailable), (503, Code::Unavailable), (403, Code::PermissionDenied)] {
        servers.clouds.set(Behaviour::Failing(status));
        PROVIDERS[2..].iter().for_each(|kms| assert_fails(kms, code));
    }
    fs::write(lab.path("credentials/east/UNIQUE_IDENTIFIER"), "no-such-key").unwrap();
    PROVIDERS[..2].iter().for_each(|kms| assert_fails(kms, Code::FailedPrecondition));
    servers.entries["kmip"]["KMIP_ENDPOINT"] = "127.0.0.1:1".into();
    lab.write_kms(&servers.entries);
    assert_fails("kmip", Code::Unavailable);
    lab.assert_pool_empties();
}

#[test]
fn a_hanging_kms_delays_no_volume_that_does_not_use_it() {
    let Some((lab, servers)) = with_servers() else { return };
    let driver = lab.driver();
    servers.clouds.set(Behaviour::Hanging);
    let requests = || servers.clouds.state.lock().unwrap().requests;
    thread::scope(|scope| {
        let create = |index: usize| driver.create(lab.request(&index.to_string(), MIB, &encrypted("ibm")));
        let hanging = scope.spawn(move || in_parallel(48, create));
        eventually("the calls hang", || requests() >= 8);
        for (name, parameters) in [("plain", &[][..]), ("other", &encrypted("kmip"))] {
            driver.new_volume(lab.request(name, MIB, parameters));
        }
        hanging.join().unwrap().into_iter().for_each(|answer| assert_refused(answer, Code::Unavailable, "KMS \"ibm\""));
    });
    assert!(requests() < 32, "{} calls were let through", requests());
    servers.clouds.set(Behaviour::Healthy);
    driver.new_volume(lab.request("0", MIB, &encrypted("ibm")));
}

#[test]
fn the_vendors_clients_accept_the_stubs_and_read_the_drivers_keys() {
    let Some((lab, servers)) = with_servers() else { return };
    let driver = lab.driver();
    let vendor = |arguments: &[&str]| {
        let mut command = Command::new(format!("{}/python", env::var("KEY_PROGRAMS").unwrap()));
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver/support/vendor_clients.py"));
        output_of(command.args(arguments).envs(lab.environment.clone()))
    };
    let [_, id] = ["azure", "ibm"].map(|kms| driver.new_volume(lab.request(kms, MIB, &encrypted(kms))));
    let (secret, wrapped) = {
        let state = servers.clouds.state.lock().unwrap();
        (state.secrets.clone().pop_first().unwrap(), state.wrapped.clone().pop_first().unwrap())
    };
    assert_eq!(vendor(&["azure", &text(&lab.path("credentials/east/CLIENT_CERT")), &secret.0]), secret.1);
    assert_eq!(vendor(&["ibm", &id, &wrapped.0]), wrapped.1.0);
}

/// Each driver clones the other driver's volumes, because cloning a volume unwraps its key.
#[test]
fn ceph_csi_and_the_driver_read_each_others_keys() {
    let Some((lab, mut servers)) = with_servers() else { return };
    servers.entries["ibm"]["IBM_KP_BASE_URL"] = servers.clouds.proxy.clone().into();
    lab.write_kms(&servers.entries);
    let Some(server) = ApiServer::start(&lab, 6483) else { return };
    server.apply(&servers.objects());
    fs::remove_file(lab.path("credentials/east/CLIENT_CERT")).unwrap();
    let driver = Driver::start(&lab.path(""), server.in_pod("admin", &lab.command()));
    PROVIDERS.iter().for_each(|kms| _ = driver.new_volume(lab.request(kms, MIB, &encrypted(kms))));

    let Some(old) = CephCsi::real_within(&lab, |command| server.in_pod("admin", &command)) else { return };
    let program = old.program.as_ref().unwrap();
    for kms in PROVIDERS {
        // ceph-csi sends IBM its passphrases in URL-safe base64. IBM accepts fewer than half of them, so the create is
        // repeated.
        let attempt =
            |number| program.create(old.request(&format!("old-{kms}-{number}"), 32 * MIB, &encrypted(kms), None));
        let tries = if kms == "ibm" { 20 } else { 1 };
        let made = (0..tries).map(attempt).inspect(|it| println!("{kms}: {it:?}")).find_map(Result::ok).unwrap();
        driver.new_volume(copy(&lab, &format!("from {kms}"), &made.volume_id, kms));
    }
    let operate = |arguments: &[&str]| {
        let mut command = lab.command();
        let output =
            server.in_pod("admin", command.arg("--v=0").args(arguments).arg("--output=json")).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout)
            .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
    };
    let findings = operate(&["takeover-check"])["findings"].take();
    assert!(
        findings.as_array().unwrap().iter().all(|it| !it["subject"].as_str().unwrap().contains(&lab.pool)),
        "{findings}"
    );

    let back = operate(&["hand-back", "--secret=ceph/user", "--pool", &lab.pool]);
    let volumes =
        back["items"].as_array().unwrap().iter().map(|item| &item["spec"]["csi"]).filter(|csi| csi.is_object());
    let cloned = volumes.map(|csi| {
        let (id, context) = (csi["volumeHandle"].as_str().unwrap().to_owned(), csi["volumeAttributes"].clone());
        let source = Made { id, image: String::new(), context: serde_json::from_value(context).unwrap() };
        old.volume(&source.id, 64 * MIB, &encrypted(&source.context["encryptionKMSID"]), Some(&source));
    });
    assert!(cloned.count() >= 2 * PROVIDERS.len());
}
