//! Tests of fscrypt on ext4, including compatibility with the `fscrypt` program and with ceph-csi.

use std::fs;
use std::sync::Mutex;

use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

const MARKER: &str = "a-sentence-that-must-not-reach-ceph";
const FILES: (&str, &str) = ("encryptionType", "file");

fn lab() -> Lab {
    let lab = Lab::on(Cluster::main(), "rbd");
    lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}}));
    lab
}

/// Maps the image, runs `before`, mounts the image at `$root` and runs `script`. `$key` holds the passphrase, and the
/// `fscrypt` program is configured for the policy version `version`.
fn by_hand(lab: &Lab, spec: &str, version: u8, before: &str, script: &str) -> String {
    static CONFIG: Mutex<()> = Mutex::new(());
    let _turn = CONFIG.lock();
    let options = json!({"padding": "32", "contents": "AES_256_XTS", "filenames": "AES_256_CTS", "policy_version": version.to_string()});
    let costs = json!({"time": "2", "memory": "8192", "parallelism": "2"});
    let config = json!({"source": "custom_passphrase", "hash_costs": costs, "options": options, "use_fs_keyring_for_v1_policies": true});
    fs::write("/etc/fscrypt.conf", config.to_string()).unwrap();
    // If another test makes a mount namespace meanwhile, that namespace keeps a copy of the mount, and the device stays
    // busy. Removing the mount point detaches the mount in every namespace.
    lab.sh(&format!(
        "root={root:?} key='{key}'; mkdir -p $root; device=$(rbd device map -o noudev {spec})
         trap 'umount $root; rmdir $root; rbd device unmap -o noudev $device' EXIT
         {before}
         mount $device $root; {script}",
        root = lab.path("by-hand"),
        key = PASSPHRASE.trim()
    ))
}

#[test]
fn a_new_fscrypt_volume_leaks_no_plaintext_and_the_fscrypt_program_opens_it() {
    let lab = lab();
    fs::write(lab.path("credentials/east/encryptionPassphrase"), PASSPHRASE.trim()).unwrap();
    let (driver, spot, ext4) = (lab.driver(), lab.spot("a"), filesystem("ext4"));
    let request = lab.request("v", 32 * MIB, &[&encrypted("default")[..], &[FILES]].concat());
    let raw = CreateVolumeRequest { volume_capabilities: vec![block(Mode::SingleNodeWriter)], ..request.clone() };
    assert_refused(driver.create(raw), Code::InvalidArgument, "ext4");
    let id = driver.new_volume(request.clone());
    lab.driver().kill_at("stage.set_policy", |driver| drop(driver.stage(&id, &spot, &ext4)));
    retry(|| driver.stage(&id, &spot, &ext4));
    driver.bring_up(&id, &spot, &ext4);
    assert_eq!(fs::read_dir(&spot.target).unwrap().count(), 0);
    fs::write(spot.target.join(MARKER), MARKER).unwrap();
    driver.expand(&id, 48 * MIB).and(driver.node_expand(&id, &spot.target, 48 * MIB)).unwrap();
    assert_refused(driver.rotate(&id), Code::FailedPrecondition, "fscrypt");
    driver.take_down(&id, &spot);
    assert_eq!(lab.sh(&format!("rbd export --no-progress {} - | grep -c {MARKER} || true", lab.spec(&id))), "0");

    let secrets = strings(&[("encryptionPassphrase", "wrong")]);
    let wrong = NodeStageVolumeRequest { secrets, ..stage_request(&id, &spot, &ext4) };
    assert_refused(driver.call(wrong), Code::FailedPrecondition, "does not open");
    spot.assert_clear();

    let clone =
        driver.new_volume(CreateVolumeRequest { parameters: request.parameters, ..lab.copy_request("clone", 0, &id) });
    driver.stage(&clone, &spot, &ext4).and(driver.publish(&clone, &spot, &ext4, true)).unwrap();
    assert_eq!(fs::read_to_string(spot.target.join(MARKER)).unwrap(), MARKER);
    driver.take_down(&clone, &spot);

    let script =
        format!("echo $key | fscrypt unlock --quiet $root/ceph-csi-encrypted; cat $root/ceph-csi-encrypted/{MARKER}");
    assert_eq!(by_hand(&lab, &lab.spec(&id), 2, "", &script), MARKER);
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_volume_that_the_fscrypt_program_has_encrypted_can_be_staged() {
    let lab = lab();
    fs::write(lab.path("credentials/east/encryptionPassphrase"), PASSPHRASE.trim()).unwrap();
    let (driver, spot, ext4) = (lab.driver(), lab.spot("a"), filesystem("ext4"));
    let raw_key = "--source=raw_key --key=/run/raw-key";
    for (version, kms, source) in
        [(2, "m", "--source=custom_passphrase"), (2, "default", raw_key), (1, "default", raw_key)]
    {
        let name = format!("{}-{version}-{kms}", lab.instance);
        lab.sh(&format!("rbd create --size 16M --image-feature layering rbd/{name}"));
        let script = format!(
            "printf %s \"$key\" >/run/raw-key; truncate -s 32 /run/raw-key; fscrypt setup --quiet $root; mkdir $root/ceph-csi-encrypted
             echo $key | fscrypt encrypt --quiet --user=root --name=ceph-csi {source} $root/ceph-csi-encrypted
             printf {MARKER} >$root/ceph-csi-encrypted/file"
        );
        by_hand(&lab, &format!("rbd/{name}"), version, "mkfs.ext4 -q -Oencrypt $device", &script);
        let mut volume = Made::static_volume(&name, "east", "rbd");
        volume.context.extend(strings(&[&encrypted(kms)[..], &[FILES]].concat()));
        driver.call(volume.stage_request(&spot, &ext4)).and(driver.publish(&name, &spot, &ext4, false)).unwrap();
        assert_eq!(fs::read_to_string(spot.file()).unwrap(), MARKER);
        driver.take_down(&name, &spot);
    }
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn an_fscrypt_volume_that_ceph_csi_has_staged_keeps_working() {
    let lab = lab();
    let (Some(old), spot, ext4) = (CephCsi::real(&lab), lab.spot("a"), filesystem("ext4")) else { return };
    let volume = old.volume("v", 32 * MIB, &[&encrypted("m")[..], &[FILES]].concat(), None);
    old.bring_up(&volume, &spot, &ext4);
    write_file(spot.file(), 1);
    let (driver, second) = (lab.driver(), spot.sibling("second"));
    driver.publish(&volume.id, &second, &ext4, false).unwrap();
    assert_file(second.file(), 1);
    driver.unpublish(&volume.id, &second).unwrap();
    driver.take_down(&volume.id, &spot);

    let request = old.request("clone", 32 * MIB, &[&encrypted("m")[..], &[FILES]].concat(), Some(&volume));
    for id in [driver.new_volume(request), volume.id] {
        driver.bring_up(&id, &spot, &ext4);
        assert_file(spot.file(), 1);
        driver.take_down(&id, &spot);
        retry(|| driver.delete(&id));
    }
}
