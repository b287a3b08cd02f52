//! Tests of Ceph keys of the type aes256k on a kernel that does not support that type.

use crate::support::csi::NodeStageVolumeRequest;
use crate::support::*;

#[test]
fn an_aes256k_key_is_refused_by_krbd_and_both_nbd_and_an_aes_key_work_instead() {
    let lab = Lab::on(Cluster::main(), "rbd");
    if !(lab.cluster.file("userKey").starts_with("Ag") && kernel_is_before(7, 0)) {
        return skip("it needs Ceph 20 and a kernel before 7.0");
    }
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    let request = || stage_request(&id, &spot, &filesystem(""));
    for words in ["type aes256k", "type aes;", "rbd-nbd"] {
        assert_refused(driver.call(request()), Code::FailedPrecondition, words);
    }
    let (entry, volume_context) = (spot.staging.join(&id), strings(&[("tryOtherMounters", "true")]));
    driver.call(NodeStageVolumeRequest { volume_context, ..request() }).unwrap();
    assert!(mount_column(&entry, "SOURCE").starts_with("/dev/nbd"));
    write_file(entry.join("file"), 1);
    driver.take_down(&id, &spot);

    let key = lab.sh("ceph mon set auth_allowed_ciphers aes,aes256k >&2
         ceph auth get-or-create-key --key-type=aes client.old mon 'profile rbd' osd 'profile rbd'");
    driver
        .call(NodeStageVolumeRequest { secrets: strings(&[("userID", "old"), ("userKey", &key)]), ..request() })
        .unwrap();
    assert!(mount_column(&entry, "SOURCE").starts_with("/dev/rbd"));
    assert_file(entry.join("file"), 1);
    driver.take_down(&id, &spot);
}
