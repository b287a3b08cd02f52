//! Tests of volumes that are encrypted with LUKS on dm-crypt.

use std::fs;

use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

const MARKER: &str = "a-sentence-that-must-not-reach-ceph";

fn lab(mounter: &'static str) -> Lab {
    let lab = Lab::on(Cluster::main(), mounter);
    lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}}));
    lab
}

fn copy(lab: &Lab, size: i64, source: &str, kms: &str) -> CreateVolumeRequest {
    CreateVolumeRequest {
        parameters: lab.request(source, 0, &encrypted(kms)).parameters,
        ..lab.copy_request(source, size, source)
    }
}

#[track_caller]
fn assert_holds_file(driver: &Driver, id: &str, spot: &Spot, seed: u8) {
    driver.stage(id, spot, &filesystem("")).unwrap();
    assert_file(spot.staging.join(id).join("file"), seed);
    driver.take_down(id, spot);
}

fn a_filesystem_stays_readable(mounter: &'static str) {
    let lab = lab(mounter);
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 32 * MIB, &[&encrypted("m")[..], &[("retention", "1h")]].concat()));
    driver.bring_up(&id, &spot, &filesystem(""));
    write_file(spot.file(), 1);
    let snapshot = driver.snapshot("s", &id).unwrap();
    driver.rotate(&id).unwrap();
    assert_eq!(driver.expand(&id, 64 * MIB).unwrap(), 64 * MIB);
    assert_eq!(driver.node_expand(&id, &spot.target, 64 * MIB).unwrap(), 64 * MIB);
    assert!(driver.total_bytes(&id, &spot) > 48 * MIB && driver.abnormal_condition(&id, &spot).is_none());

    shell(&format!("head -c 24M /dev/zero >{0:?}/large; sync -f {0:?}; rm {0:?}/large", spot.target));
    let [before, after] = driver.trim(&id, &spot).unwrap();
    assert!(after < before, "{before} {after}");
    write_file(spot.file(), 2);
    let clone = driver.new_volume(copy(&lab, 0, &id, "m"));
    driver.take_down(&id, &spot);

    assert_holds_file(&driver, &clone, &spot, 2);
    assert_holds_file(&driver, &driver.new_volume(copy(&lab, 48 * MIB, &snapshot, "m")), &spot, 1);
    driver.delete(&id).unwrap();
    lab.ask(&["undelete", &id]);
    assert_holds_file(&driver, &id, &spot, 2);

    // The rollback brings back the LUKS header from before the rotation.
    lab.sh(&format!(
        "rbd snap rollback --no-progress {}@csi-snap-{}",
        lab.spec(&id),
        snapshot.rsplit('@').next().unwrap()
    ));
    assert_holds_file(&driver, &id, &spot, 1);
    assert_eq!(lab.record(&id)["encryption"]["keys"][0]["name"], id);
}

#[test]
fn an_encrypted_krbd_filesystem_stays_readable_through_rotation_expansion_cloning_and_undelete() {
    a_filesystem_stays_readable("rbd");
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn an_encrypted_nbd_filesystem_stays_readable_through_rotation_expansion_cloning_and_undelete() {
    a_filesystem_stays_readable("rbd-nbd");
}

#[test]
fn an_encrypted_raw_block_volume_has_its_full_size_and_leaks_no_plaintext_or_key() {
    let lab = lab("rbd");
    let vault = Vault::for_lab(&lab);
    vault.iter().for_each(|vault| lab.write_kms(&json!({"m": vault.entry("vault")})));
    // This wrapper records the arguments and the environment of every run of cryptsetup.
    shell(&format!(
        "mkdir {0:?}; printf '#!/bin/sh\\n(echo \"$@\"; export) >>{1}\\nexec /sbin/cryptsetup \"$@\"' >{0:?}/cryptsetup; chmod +x {0:?}/*",
        lab.path("bin"),
        lab.path("calls").display()
    ));
    let driver =
        lab.driver_with(|command| _ = command.env("PATH", format!("{}:/usr/sbin:/usr/bin", lab.path("bin").display())));
    let (spot, raw) = (lab.spot("a"), block(Mode::SingleNodeMultiWriter));
    let id = driver.new_volume(lab.request("v", 8 * MIB, &encrypted("m")));
    let text = MARKER.repeat(4096).into_bytes();
    driver.bring_up(&id, &spot, &raw);
    assert_eq!(driver.total_bytes(&id, &spot), 8 * MIB);
    let base = driver.snapshot("base", &id).unwrap();
    write_device(&spot.target, 4 * MIB, &text).unwrap();
    let delta = GetMetadataDeltaRequest {
        base_snapshot_id: base,
        target_snapshot_id: driver.snapshot("later", &id).unwrap(),
        ..Default::default()
    };
    assert_eq!(
        driver.call(delta).unwrap(),
        [(8 * MIB, vec![BlockMetadata { byte_offset: 4 * MIB, size_bytes: text.len() as i64 }])]
    );
    let reader = spot.sibling("reader");
    driver.publish(&id, &reader, &raw, true).unwrap();
    driver.expand(&id, 12 * MIB).and(driver.node_expand(&id, &reader.target, 12 * MIB)).unwrap();
    assert_eq!(driver.total_bytes(&id, &reader), 12 * MIB);
    driver.unpublish(&id, &spot).unwrap();
    assert_refused(driver.unstage(&id, &spot), Code::FailedPrecondition, "still published");
    driver.rotate(&id).unwrap();
    driver.take_down(&id, &reader);

    driver.stage(&id, &spot, &block(Mode::MultiNodeReaderOnly)).unwrap();
    assert!(read_device(spot.staging.join(&id), 4 * MIB, text.len()) == text);
    driver.take_down(&id, &spot);
    assert_refused(driver.stage(&id, &spot, &filesystem("")), Code::FailedPrecondition, "will not be formatted");
    spot.assert_clear();

    lab.sh(&format!("rbd export --no-progress --export-format 2 {} {:?}", lab.spec(&id), lab.path("image")));
    let keys = vault.iter().flat_map(|vault| vault.names().into_iter().map(|name| vault.passphrase(&name)));
    let patterns: String =
        keys.chain([MARKER.into(), PASSPHRASE.trim().into()]).map(|key| format!(" -e '{key}'")).collect();
    assert!(fs::read_to_string(lab.path("calls")).unwrap().contains("luksAddKey"));
    let found = shell(&format!(
        "grep -rlF -D skip --exclude-dir=credentials {patterns} {:?} /run/cryptsetup || true",
        lab.path("")
    ));
    assert_eq!(found, "");
}

#[test]
fn a_wrong_passphrase_or_a_lost_luks_header_fails_the_staging_and_changes_nothing() {
    let lab = lab("rbd");
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    let id = driver.new_volume(lab.request("v", MIB, &encrypted("default")));
    lab.driver().kill_at("stage.unlock", |driver| drop(driver.stage(&id, &spot, &raw)));
    retry(|| driver.stage(&id, &spot, &raw));
    assert_refused(driver.rotate(&id), Code::FailedPrecondition, "cannot be rotated");
    driver.take_down(&id, &spot);

    let secrets = strings(&[("encryptionPassphrase", PASSPHRASE.trim())]);
    assert_refused(
        driver.call(NodeStageVolumeRequest { secrets, ..stage_request(&id, &spot, &raw) }),
        Code::FailedPrecondition,
        "does not open",
    );
    lab.mark(&id, 0);
    let denied = NodeStageVolumeRequest {
        volume_context: strings(&[("encrypted", "false")]),
        ..stage_request(&id, &spot, &raw)
    };
    assert_refused(driver.call(denied), Code::FailedPrecondition, "lost its LUKS header");
    lab.mark(&id, b'L');
    driver.stage(&id, &spot, &raw).unwrap();
    driver.take_down(&id, &spot);
}

#[test]
fn a_volume_that_ceph_csi_has_encrypted_and_staged_keeps_working() {
    let lab = lab("rbd");
    let (old, spot) = (CephCsi::best(&lab), lab.spot("a"));
    for kms in if old.program.is_some() { &["default", "m"][..] } else { &["default"] } {
        let volume = old.volume(kms, 32 * MIB, &encrypted(kms), None);
        old.bring_up(&volume, &spot, &filesystem("ext4"));
        write_file(spot.file(), 1);
        let driver = lab.driver();
        assert_eq!(driver.abnormal_condition(&volume.id, &spot), None);
        driver.expand(&volume.id, 48 * MIB).unwrap();
        assert_eq!(driver.node_expand(&volume.id, &spot.target, 48 * MIB).unwrap(), 48 * MIB);
        if *kms == "m" {
            driver.rotate(&volume.id).unwrap();
        }
        driver.take_down(&volume.id, &spot);
        assert_holds_file(&driver, &volume.id, &spot, 1);
        driver.delete(&volume.id).unwrap();
    }
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_static_luks1_volume_opens() {
    let lab = lab("rbd");
    let (driver, spot, name) = (lab.driver(), lab.spot("a"), format!("{}-luks1", lab.instance));
    let files = lab.path("files");
    fs::create_dir(&files).unwrap();
    write_file(files.join("file"), 1);
    lab.sh(&format!(
        "export DM_DISABLE_UDEV=1; run() {{ printf %s '{PASSPHRASE}' | cryptsetup -q --key-file=- \"$@\"; }}
         rbd create --size 32M --image-feature layering {pool}/{name}
         device=$(rbd device map -o noudev {pool}/{name})
         run luksFormat --type=luks1 --pbkdf-force-iterations=1000 $device
         run open $device {name}; mkfs.ext4 -q -d {files:?} /dev/mapper/{name}; cryptsetup close {name}
         rbd device unmap -o noudev $device",
        pool = lab.pool
    ));
    let volume_context =
        strings(&[("staticVolume", "true"), ("clusterID", "east"), ("pool", &lab.pool), ("encrypted", "true")]);
    driver.call(NodeStageVolumeRequest { volume_context, ..stage_request(&name, &spot, &filesystem("")) }).unwrap();
    assert_file(spot.staging.join(&name).join("file"), 1);
    driver.take_down(&name, &spot);
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn an_encrypted_volume_opens_on_the_other_site() {
    let sites = Sites::new([Lab::on(Cluster::main(), "rbd"), Lab::on(Cluster::ipv6(), "rbd")]);
    sites.labs.iter().for_each(|lab| lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}})));
    let ([a, b], [on_a, on_b]) = (&sites.labs, sites.labs.each_ref().map(Lab::driver));
    let (id, spot) = (on_a.new_volume(a.request("v", 16 * MIB, &encrypted("m"))), a.spot("a"));
    let volume = ReplicationTarget::new(&id, "", &[]);
    on_a.enable(&volume).unwrap();
    on_a.bring_up(&id, &spot, &filesystem(""));
    write_file(spot.file(), 1);
    sites.sync(0, &id);
    // The rotation comes after the last sync, so the other site gets neither the new header nor the new key.
    on_a.rotate(&id).unwrap();
    on_a.take_down(&id, &spot);
    retry(|| on_b.promote(&volume, true));
    assert_holds_file(&on_b, &id, &b.spot("b"), 1);
}

#[test]
fn a_raw_volume_with_large_sectors_is_published_read_only() {
    let lab = lab("rbd");
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeMultiWriter));
    let parameters = [&encrypted("m")[..], &[("encryptionSectorSize", "4096")]].concat();
    let (id, reader) = (driver.new_volume(lab.request("v", MIB, &parameters)), spot.sibling("reader"));
    driver.bring_up(&id, &spot, &raw);
    write_device(&spot.target, 0, &pattern(1)).unwrap();
    driver.publish(&id, &reader, &raw, true).unwrap();
    assert!(read_device(&reader.target, 0, pattern(1).len()) == pattern(1));
    assert!(write_device(&reader.target, 0, &pattern(2)).is_err());
    driver.unpublish(&id, &reader).unwrap();
    driver.take_down(&id, &spot);
}
