//! Scenarios for volumes with a filesystem.

use std::fs;
use std::io::ErrorKind;

use serde_json::json;

use crate::support::*;

pub fn an_ext4_volume_keeps_its_files_and_honours_its_mount_flags(lab: &Lab) {
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let flagged = mounted(Mode::SingleNodeMultiWriter, "", &["noatime,nodev", "commit=7", "_netdev"]);
    let id = driver.new_volume(lab.request("v", 64 * MIB, &[("mkfsOptions", "-L own -m 0 -Enodiscard")]));
    driver.bring_up(&id, &spot, &flagged);
    driver.bring_up(&id, &spot, &flagged);
    assert_eq!(mount_column(&spot.target, "FSTYPE"), "ext4");
    assert_eq!(shell(&format!("e2label {}", mount_column(&spot.target, "SOURCE"))), "own");
    let options = mount_column(&spot.target, "OPTIONS");
    for option in ["rw", "noatime", "nodev", "commit=7", "errors=remount-ro"] {
        assert!(options.split(',').any(|found| found == option), "{option} is not in {options}");
    }

    let before = driver.stats(&id, &spot.staging).unwrap().usage;
    write_file(spot.file(), 1);
    let after = driver.stats(&id, &spot.target).unwrap().usage;
    assert!(after[0].used - before[0].used >= pattern(1).len() as i64 && after[0].available < after[0].total);
    assert_eq!(after[1].used - before[1].used, 1);
    assert_eq!(driver.abnormal_condition(&id, &spot), None);

    let reader = spot.sibling("reader");
    driver.publish(&id, &reader, &flagged, true).unwrap();
    driver.publish(&id, &reader, &flagged, true).unwrap();
    assert_file(reader.file(), 1);
    assert_eq!(fs::write(reader.file(), "x").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    assert!(mount_column(&reader.target, "OPTIONS").starts_with("ro,nodev,noatime"));
    assert_refused(driver.publish(&id, &reader, &flagged, false), Code::AlreadyExists, "other flags");
    driver.unpublish(&id, &reader).unwrap();

    assert_refused(driver.delete(&id), Code::FailedPrecondition, "in use by client.");
    driver.take_down(&id, &spot);
    driver.take_down(&id, &spot);

    driver.expand(&id, 128 * MIB).unwrap();
    driver.bring_up(&id, &spot, &filesystem("ext4"));
    assert_file(spot.file(), 1);
    assert!(driver.total_bytes(&id, &spot) > 100 * MIB, "staging did not grow the filesystem");
    driver.take_down(&id, &spot);
    driver.delete(&id).unwrap();
}

/// The requests carry no secrets and no volume context. Each step uses a new driver process with a different config.
pub fn an_xfs_volume_is_staged_and_expanded_with_only_its_id(lab: &Lab) {
    let (spot, xfs) = (lab.spot("a"), filesystem("xfs"));
    let (v1, v2) = (lab.cluster.monitor("v1"), lab.cluster.monitor("v2"));
    let spellings =
        [json!([format!("[{v2},{v1}]")]), json!([v1]), json!([&v2[3..]]), json!(format!("{v2}/0, {}", &v1[3..]))];
    let mut round = 0;
    let mut fresh = || {
        round += 1;
        let mut entries = vec![
            json!({"clusterID": "east", "monitors": spellings[round % 4]}),
            entry("west", &Cluster::ipv6()),
            entry("alias", &lab.cluster),
        ];
        entries.rotate_left(round % 3);
        lab.write_config(&entries.into());
        lab.driver()
    };

    let volume = fresh()
        .create(csi::CreateVolumeRequest { volume_capabilities: vec![xfs.clone()], ..lab.request("v", MIB, &[]) })
        .unwrap();
    assert_eq!(volume.capacity_bytes, 300 * MIB, "the smallest xfs");
    let id = volume.volume_id;
    fresh().stage(&id, &spot, &xfs).unwrap();
    fresh().publish(&id, &spot, &xfs, false).unwrap();
    assert_eq!(mount_column(&spot.target, "FSTYPE"), "xfs");
    write_file(spot.file(), 1);

    assert_eq!(fresh().expand(&id, GIB).unwrap(), GIB);
    assert_eq!(fresh().node_expand(&id, &spot.target, GIB).unwrap(), GIB);
    assert!(fresh().total_bytes(&id, &spot) > 900 * MIB);
    fresh().take_down(&id, &spot);

    fresh().bring_up(&id, &spot, &filesystem(""));
    assert_file(spot.file(), 1);
    fresh().take_down(&id, &spot);
    fresh().delete(&id).unwrap();
    assert_refused(fresh().stage(&id, &spot, &xfs), Code::NotFound, "does not exist");
}

pub fn readers_share_a_volume_and_keep_it_from_deletion(lab: &Lab) {
    let (driver, spots, reading) =
        (lab.driver(), [lab.spot("a"), lab.spot("b")], mounted(Mode::MultiNodeReaderOnly, "", &[]));
    let id = filled_volume(lab, &driver, "v", "ext4");
    for spot in &spots {
        driver.bring_up(&id, spot, &reading);
        assert_file(spot.file(), 1);
        assert_eq!(fs::write(spot.file(), "x").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
        assert_eq!(shell(&format!("blockdev --getro {}", mount_column(&spot.target, "SOURCE"))), "1");
        assert_eq!(driver.abnormal_condition(&id, spot), None);
    }
    assert_refused(
        driver.publish(&id, &spots[0].sibling("w"), &filesystem(""), false),
        Code::FailedPrecondition,
        "read-only",
    );
    for spot in &spots {
        assert_refused(driver.delete(&id), Code::FailedPrecondition, "in use");
        driver.take_down(&id, spot);
    }
    driver.delete(&id).unwrap();
}

/// The test copies the image of a mounted filesystem, because such a copy holds what a crash would leave.
pub fn synced_files_survive_a_crash_also_if_the_volume_is_staged_read_only(lab: &Lab) {
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    for (fs_type, mode) in
        [("ext4", Mode::MultiNodeReaderOnly), ("xfs", Mode::MultiNodeReaderOnly), ("ext4", Mode::SingleNodeWriter)]
    {
        let name = format!("{}-{fs_type}-{}", lab.instance, mode.as_str_name());
        let request = csi::CreateVolumeRequest {
            volume_capabilities: vec![filesystem(fs_type)],
            ..lab.request(&name, 32 * MIB, &[])
        };
        let id = driver.new_volume(request);
        driver.bring_up(&id, &spot, &filesystem(fs_type));
        write_file(spot.file(), 1);
        lab.sh(&format!("rbd cp --no-progress {} {}/{name}", lab.spec(&id), lab.pool));
        driver.take_down(&id, &spot);

        let capability = mounted(mode, fs_type, &[]);
        stage_static(lab, &driver, &name, &spot, &capability).unwrap();
        driver.publish(&name, &spot, &capability, false).unwrap();
        assert_file(spot.file(), 1);
        driver.take_down(&name, &spot);
    }
}

pub fn a_static_volume_is_formatted_once(lab: &Lab) {
    let (driver, spot, name) = (lab.driver(), lab.spot("a"), format!("{}-static", lab.instance));
    assert_refused(stage_static(lab, &driver, &name, &spot, &filesystem("")), Code::NotFound, &name);
    lab.sh(&format!("rbd create --size 32 {}/{name}", lab.pool));
    assert_refused(driver.stage(&name, &spot, &filesystem("")), Code::NotFound, "staticVolume");
    for is_first in [true, false] {
        stage_static(lab, &driver, &name, &spot, &filesystem("")).unwrap();
        driver.publish(&name, &spot, &filesystem(""), false).unwrap();
        if is_first {
            write_file(spot.file(), 1);
        }
        assert_file(spot.file(), 1);
        assert_eq!(driver.abnormal_condition(&name, &spot), None);
        driver.take_down(&name, &spot);
    }
    driver.delete(&name).unwrap();
    assert_eq!(lab.sh(&format!("rbd image-meta list {}/{name}", lab.pool)), "There are 0 metadata on this image.");
}

pub fn volumes_of_the_same_name_in_different_rados_namespaces_are_separate(lab: &Lab) {
    let (spot, namespace) = (lab.spot("a"), &lab.instance);
    let outside = filled_volume(lab, &lab.driver(), "v", "ext4");
    lab.sh(&format!("rbd namespace create {}/{namespace}", lab.pool));
    lab.write_config(&json!([{"clusterID": "east", "monitors": [lab.cluster.file("monitors")], "rbd": {"radosNamespace": namespace}}]));

    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", 32 * MIB, &[]));
    assert_eq!(lab.sh(&format!("rbd ls {}/{namespace}", lab.pool)), image_of(&outside));
    driver.bring_up(&id, &spot, &filesystem(""));
    assert!(!spot.file().exists(), "this is the namesake outside the namespace");
    driver.take_down(&id, &spot);
    assert_refused(driver.delete(&outside), Code::FailedPrecondition, "radosNamespace");
    driver.delete(&id).unwrap();
}

pub fn stage_static(
    lab: &Lab,
    driver: &Driver,
    name: &str,
    spot: &Spot,
    capability: &csi::VolumeCapability,
) -> Answer<()> {
    let volume_context = strings(&[("staticVolume", "true"), ("clusterID", "east"), ("pool", &lab.pool)]);
    driver.call(csi::NodeStageVolumeRequest { volume_context, ..stage_request(name, spot, capability) }).map(drop)
}

/// Creates a volume with a file named `file` that holds `pattern(1)`, and unstages it. Returns the volume's ID.
pub fn filled_volume(lab: &Lab, driver: &Driver, name: &str, fs_type: &str) -> String {
    let (spot, capability) = (lab.spot(&format!("filling {name}")), filesystem(fs_type));
    let id = driver.new_volume(csi::CreateVolumeRequest {
        volume_capabilities: vec![capability.clone()],
        ..lab.request(name, 32 * MIB, &[])
    });
    driver.bring_up(&id, &spot, &capability);
    write_file(spot.file(), 1);
    driver.take_down(&id, &spot);
    id
}
