//! Takes a volume on dm-crypt through its whole lifecycle, with KMIP and with each cloud KMS.

use crate::support::csi::*;
use crate::support::*;

fn run_lifecycle(kms: &str) {
    let mut lab = Lab::on(Cluster::main(), "rbd");
    let Some(servers) = KeyServers::for_lab(&mut lab) else { return };
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    let assert_holds = |made: &Made, seed| {
        driver.call(made.stage_request(&spot, &raw)).unwrap();
        assert!(read_device(spot.staging.join(&made.id), 0, pattern(seed).len()) == pattern(seed), "{}", made.id);
        driver.take_down(&made.id, &spot);
    };
    let own = |id: &str| Made { id: id.to_owned(), image: String::new(), context: Default::default() };
    let copy = |name: &str, source: &str| {
        let parameters = lab.request(name, 0, &encrypted(kms)).parameters;
        driver.new_volume(CreateVolumeRequest { parameters, ..lab.copy_request(name, 0, source) })
    };
    let id = driver.new_volume(lab.request("v", MIB, &[&encrypted(kms)[..], &[("retention", "1h")]].concat()));
    driver.bring_up(&id, &spot, &raw);
    write_device(&spot.target, 0, &pattern(1)).unwrap();
    let snapshot = driver.snapshot("s", &id).unwrap();
    driver.rotate(&id).unwrap();
    write_device(&spot.target, 0, &pattern(2)).unwrap();
    driver.take_down(&id, &spot);

    let (restored, clone) = (copy("restored", &snapshot), copy("clone", &id));
    assert_holds(&own(&restored), 1);
    retry(|| driver.delete(&restored).and(driver.delete_snapshot(&snapshot)).and(driver.delete(&id)));
    lab.ask(&["undelete", &id]);
    assert_holds(&own(&id), 2);

    let by_hand = format!("{}/{}", lab.pool, lab.instance);
    lab.sh(&format!("rbd cp --no-progress {} {by_hand}", lab.spec(&clone)));
    let imported = lab.ask(&["import", &by_hand])["id"].as_str().unwrap().to_owned();
    lab.end_retention(&id);
    retry(|| driver.delete(&clone).and(driver.delete(&id)));
    let new = lab.new_pool("new");
    lab.ask(&["move", &imported, "--pool", &new]);
    assert_holds(&own(&imported), 2);

    let back = lab.ask(&["hand-back", "--secret=ceph/user", "--pool", &new]);
    let csi =
        back["items"].as_array().unwrap().iter().map(|item| &item["spec"]["csi"]).find(|csi| csi.is_object()).unwrap();
    let context = serde_json::from_value(csi["volumeAttributes"].clone()).unwrap();
    let handed = Made { context, ..own(csi["volumeHandle"].as_str().unwrap()) };
    // Remove this driver's record, so that only the data that ceph-csi would read is left.
    lab.sh(&format!("rbd image-meta remove {new}/{} rbd-csi/volume", handed.context["imageName"]));
    assert_holds(&handed, 2);
    retry(|| driver.delete(&handed.id));
    assert!(servers.clouds.state.lock().unwrap().secrets.is_empty());
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn an_encrypted_volume_works_through_its_whole_lifecycle_with_each_kms_provider() {
    PROVIDERS.into_iter().for_each(run_lifecycle);
}

/// Copies a volume for another tenant and reads the copy through dm-crypt. The controller re-encrypts with its own XTS
/// code, which must agree with the kernel's.
fn is_reencrypted(from: &[(&str, &str)], to: &[(&str, &str)]) {
    let lab = Lab::on(Cluster::main(), "rbd");
    lab.write_kms(&serde_json::json!({"m": {"encryptionKMSType": "metadata"}}));
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    let id = driver.new_volume(lab.request("v", 8 * MIB, &[&encrypted("m")[..], from].concat()));
    driver.bring_up(&id, &spot, &raw);
    write_device(&spot.target, 4 * MIB - 8192, &pattern(1)).unwrap();
    driver.take_down(&id, &spot);

    let parameters = [&encrypted("m")[..], &[("csi.storage.k8s.io/pvc/namespace", "rival")], to].concat();
    let parameters = lab.request("", 0, &parameters).parameters;
    let copy = driver.new_volume(CreateVolumeRequest { parameters, ..lab.copy_request("copy", 12 * MIB, &id) });
    driver.bring_up(&copy, &spot, &raw);
    assert!(read_device(&spot.target, 4 * MIB - 8192, pattern(1).len()) == pattern(1));
    assert_eq!(
        (driver.total_bytes(&copy, &spot), &lab.record(&copy)["encryption"]["reencrypted"]),
        (12 * MIB, &true.into())
    );
    driver.take_down(&copy, &spot);
}

#[test]
fn a_copy_that_is_reencrypted_for_another_tenant_has_the_same_data() {
    let serpent = [("encryptionCipher", "serpent-xts-plain64"), ("encryptionKeySize", "256")];
    is_reencrypted(&[("encryptionSectorSize", "4096")], &serpent);
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_copy_that_is_reencrypted_with_another_cipher_or_key_size_has_the_same_data() {
    is_reencrypted(&[("encryptionCipher", "serpent-xts-plain64")], &[("encryptionKeySize", "384")]);
    is_reencrypted(&[("encryptionKeySize", "256")], &[]);
}
