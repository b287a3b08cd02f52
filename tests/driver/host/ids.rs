//! Tests of how a volume ID leads to its image, and of IDs that are invalid.

use serde_json::json;

use crate::node::filesystems::filled_volume;
use crate::support::*;

#[test]
fn a_string_that_is_not_a_valid_id_affects_no_volume() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    for text in [image_of(&id), "../x", "v1"] {
        driver.delete(text).unwrap();
        assert_refused(driver.expand(text, GIB), Code::NotFound, "not an ID");
    }
    for text in [&id[..12], &id[..id.len() - 1], &id.replace("east", "west"), &format!("{id}\n")] {
        assert_refused(driver.delete(text), Code::InvalidArgument, "damaged");
    }
    assert_eq!(lab.record(&id)["state"], "live");
    assert_refused(driver.delete(""), Code::InvalidArgument, "volume_id");
}

#[test]
fn a_volume_that_may_exist_is_never_reported_as_deleted() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    assert_refused(driver.delete(&id.replacen("v1", "v2", 1)), Code::FailedPrecondition, "upgrade");
    let legacy = "0001-0004-west-0000000000000002-50d53503-9da1-11ed-847e-bacf8f2f1297";
    assert_refused(driver.delete(legacy), Code::Unavailable, "is not in");
    assert_refused(driver.delete(&legacy.replace("0001-", "0002-")), Code::FailedPrecondition, "ceph-csi");

    let key = lab.sh("ceph auth get-or-create-key client.elsewhere mon 'profile rbd' osd 'profile rbd pool=rbd'");
    let secrets = strings(&[("userID", "elsewhere"), ("userKey", &key)]);
    assert_refused(
        driver.call(csi::DeleteVolumeRequest { volume_id: id.clone(), secrets }),
        Code::PermissionDenied,
        "profile rbd",
    );

    lab.edit_record(&id, "contents", "unheard-of");
    assert_refused(driver.delete(&id), Code::FailedPrecondition, "damaged");
    assert_refused(driver.create(lab.request("v", MIB, &[])), Code::FailedPrecondition, "damaged");
    lab.write_config(&json!([entry("west", &lab.cluster)]));
    assert_refused(driver.delete(&id), Code::Unavailable, "\"east\" is not in");
    assert_eq!(lab.record(&id)["state"], "live");
}

#[test]
fn an_id_survives_a_pool_rename_even_when_the_old_name_is_taken_again() {
    let mut lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let renamed = format!("{}-renamed", lab.pool);
    lab.sh(&format!("ceph osd pool rename {0} {renamed}; ceph osd pool create {0} 1", lab.pool));
    lab.pool = renamed;
    assert_eq!(driver.expand(&id, 2 * MIB).unwrap(), 2 * MIB);
    driver.delete(&id).unwrap();
    lab.assert_pool_empties();

    lab.sh(&format!("ceph osd pool rm {0} {0} --yes-i-really-really-mean-it", lab.pool));
    assert_refused(driver.delete(&id), Code::FailedPrecondition, "add that fsid");
    let mut vouched = entry("east", &lab.cluster);
    vouched["fsid"] = lab.sh("ceph fsid").into();
    lab.write_config(&json!([vouched]));
    driver.delete(&id).unwrap();
}

#[test]
fn an_id_follows_its_image_to_another_cluster() {
    let lab = Lab::new();
    let (driver, spot, west) = (lab.driver(), lab.spot("a"), Cluster::ipv6());
    let [whole, bare] = ["whole", "bare"].map(|name| filled_volume(&lab, &driver, name, "ext4"));
    west.sh(&format!("ceph osd pool create {} 1", lab.pool));
    // Only export format 2 carries the record.
    for (id, format) in [(&whole, 2), (&bare, 1)] {
        let (spec, dump) = (lab.spec(id), lab.path(&format!("dump{format}")));
        lab.sh(&format!("rbd export --no-progress --export-format {format} {spec} {dump:?}"));
        west.sh(&format!("rbd import --no-progress --export-format {format} {dump:?} {spec}"));
    }
    lab.write_config(&json!([entry("east", &west)]));
    lab.write_credentials("east", &west);

    for id in [&whole, &bare] {
        assert_eq!(driver.expand(id, 64 * MIB).unwrap(), 64 * MIB);
        driver.bring_up(id, &spot, &filesystem(""));
        assert_file(spot.file(), 1);
        driver.take_down(id, &spot);
    }
    let snapshot = driver.snapshot("moved", &whole).unwrap();
    assert_eq!(driver.get_snapshot(&snapshot).unwrap().source_volume_id, whole);
    driver.delete_snapshot(&snapshot).unwrap();
    assert_refused(driver.snapshot("bare", &bare), Code::FailedPrecondition, "no record");
    driver.delete(&whole).unwrap();
    assert_refused(driver.delete(&bare), Code::FailedPrecondition, "no record");
    assert_eq!(west.sh(&format!("rbd ls {}", lab.pool)), image_of(&bare));
    assert_eq!(lab.image_info(&whole)["size"], 32 * MIB, "the first cluster is untouched");
}

#[test]
fn the_golden_record_is_written_and_served() {
    let golden = include_str!("../../golden/volume-record.json").trim();
    let id = serde_json::from_str::<serde_json::Value>(golden).unwrap()["id"].as_str().unwrap().to_owned();
    let mut lab = Lab::on(Cluster::main(), "rbd-fuse");
    (lab.pool, lab.instance) = ("replicapool".to_owned(), "default".to_owned());
    lab.sh("ceph osd pool create replicapool 1");
    lab.write_config(&json!([entry("rook-ceph", &lab.cluster)]));
    lab.write_credentials("rook-ceph", &lab.cluster);
    let (driver, spec) = (lab.driver(), lab.spec(&id));
    let request = || lab.request("pvc-1", MIB, &[("clusterID", "rook-ceph"), ("imageFeatures", "layering")]);

    let issued = driver.new_volume(request());
    let written = golden.replace(&id, &issued).replace("}}", r#"},"access":{"modes":["oneNode"],"block":false}}"#);
    let (owner, image_id) = (&lab.record(&id)["owner"], &lab.image_info(&id)["id"]);
    let written = written.replace("}}", &format!(r#"}},"owner":{owner},"imageId":{image_id}}}"#));
    assert_eq!(lab.sh(&format!("rbd image-meta get {spec} rbd-csi/volume")), written);
    lab.sh(&format!("rbd image-meta set {spec} rbd-csi/volume '{golden}'"));
    assert_eq!(driver.new_volume(request()), id);
    driver.delete(&id).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn an_id_with_a_digest_finds_an_image_with_a_long_name() {
    let (id, name) = ("v1:east:AAAAARY-5-Ow____CleU:sha256:839305fe6debc1e151a01ebfe628e963", "long-name-".repeat(10));
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let record = json!({
        "version": 1, "image": name, "id": id, "requestName": "", "instance": "default",
        "state": "live", "contents": "used", "parameters": {},
    });
    lab.sh(&format!("rbd create --size 1 rbd/{name}; rbd image-meta set rbd/{name} rbd-csi/volume '{record}'"));
    let driver = lab.driver();
    assert_eq!(driver.expand(id, 2 * MIB).unwrap(), 2 * MIB);
    driver.delete(id).unwrap();
    assert!(!lab.sh("rbd ls rbd").contains(&name));
}
