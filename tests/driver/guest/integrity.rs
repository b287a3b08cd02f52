//! Tests of volumes that use dm-integrity under LUKS.

use std::fs::File;
use std::io::copy;

use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

const SIZE: i64 = 8 * MIB;

fn lab() -> Lab {
    let lab = Lab::on(Cluster::main(), "rbd");
    lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}}));
    lab
}

fn reads_whole(spot: &Spot) -> bool {
    copy(&mut File::open(&spot.target).unwrap(), &mut std::io::sink()).is_ok()
}

fn a_changed_byte_is_an_error(options: &[(&str, &str)]) {
    let lab = lab();
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    let request = lab.request("v", SIZE, &[&encrypted("m")[..], options].concat());
    let id = driver.new_volume(request.clone());
    lab.driver().kill_at("stage.wipe", |driver| drop(driver.stage(&id, &spot, &raw)));
    retry(|| driver.stage(&id, &spot, &raw));
    driver.bring_up(&id, &spot, &raw);
    assert!(
        driver.total_bytes(&id, &spot) >= SIZE && reads_whole(&spot) && driver.abnormal_condition(&id, &spot).is_none()
    );
    write_device(&spot.target, 0, &pattern(1)).unwrap();
    driver.rotate(&id).unwrap();
    assert_refused(driver.expand(&id, 2 * SIZE), Code::FailedPrecondition, "cannot grow");
    driver.take_down(&id, &spot);
    assert_refused(
        driver.stage(&id, &spot, &block(Mode::MultiNodeMultiWriter)),
        Code::FailedPrecondition,
        "only one node",
    );

    let clone = driver
        .new_volume(CreateVolumeRequest { parameters: request.parameters, ..lab.copy_request("clone", SIZE, &id) });
    driver.stage(&clone, &spot, &block(Mode::MultiNodeReaderOnly)).unwrap();
    assert!(read_device(spot.staging.join(&clone), 0, pattern(1).len()) == pattern(1));
    driver.take_down(&clone, &spot);

    // Two bytes are zeroed, because one byte of ciphertext might be zero already.
    let place = lab.image_info(&id)["size"].as_i64().unwrap() - 3 * MIB;
    [place, place + 1].into_iter().for_each(|place| lab.mark_at(&id, place, 0));
    driver.bring_up(&id, &spot, &raw);
    assert!(!reads_whole(&spot) && read_device(&spot.target, 0, pattern(1).len()) == pattern(1));
    driver.take_down(&id, &spot);
}

#[test]
fn a_corrupted_byte_causes_a_read_error_also_after_a_killed_format() {
    a_changed_byte_is_an_error(&[("integrityMode", "hmac-sha256"), ("encryptionSectorSize", "4096")]);
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_corrupted_byte_causes_a_read_error_with_random_ivs() {
    a_changed_byte_is_an_error(&[("integrityMode", "hmac-sha512"), ("encryptionCipher", "serpent-xts-random")]);
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_dm_integrity_volume_that_ceph_csi_has_staged_keeps_working() {
    let lab = lab();
    let (Some(old), spot) = (CephCsi::real(&lab), lab.spot("a")) else { return };
    let options = [("integrityMode", "hmac-sha256"), ("encryptionCipher", "aes-xts-random")];
    let volume = old.volume("v", 32 * MIB, &[&encrypted("m")[..], &options].concat(), None);
    old.bring_up(&volume, &spot, &filesystem("ext4"));
    write_file(spot.file(), 1);
    let driver = lab.driver();
    assert_eq!(driver.abnormal_condition(&volume.id, &spot), None);
    assert_refused(driver.expand(&volume.id, 64 * MIB), Code::FailedPrecondition, "cannot grow");
    driver.take_down(&volume.id, &spot);
    driver.call(volume.stage_request(&spot, &filesystem("ext4"))).unwrap();
    assert_file(spot.staging.join(&volume.id).join("file"), 1);
    driver.take_down(&volume.id, &spot);
}
