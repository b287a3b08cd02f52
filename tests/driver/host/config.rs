use std::fs;

use serde_json::json;

use crate::support::csi::{CreateVolumeRequest, ProbeRequest};
use crate::support::*;

#[test]
fn the_config_may_come_late_and_change() {
    let lab = Lab::new();
    fs::remove_file(lab.path("config.json")).unwrap();
    let driver = lab.driver();
    let create = || driver.create(lab.request("v", MIB, &[]));
    assert_eq!(driver.call(ProbeRequest {}).unwrap().ready, Some(true));
    assert_refused(create(), Code::Unavailable, "config.json: the file does not exist");

    let east = entry("east", &lab.cluster);
    for (contents, words) in [
        (String::new(), "lists no cluster"),
        ("[]".to_owned(), "\"east\" is not in"),
        (json!([east, east]).to_string(), "duplicate clusterID"),
        (json!([{"clusterID": "east", "monitors": []}]).to_string(), "no address"),
        (format!("[{east}]{}", " ".repeat(4 << 20)), "larger than 4 MiB"),
    ] {
        fs::write(lab.path("config.json"), contents).unwrap();
        assert_refused(create(), Code::Unavailable, words);
    }

    lab.write_config(&json!([east]));
    let volume = create().unwrap();
    fs::write(lab.path("config.json"), "[{").unwrap();
    assert_eq!(create().unwrap(), volume);
    assert!(driver.log().contains("not valid JSON"));
}

#[test]
fn untidy_files_give_the_same_volume() {
    let lab = Lab::alone(&[]);
    let volume = lab.driver().create(lab.request("v", MIB, &[])).unwrap();
    let ip = lab.cluster.monitor("v2").split(':').nth(1).unwrap().to_owned();
    fs::write(lab.path("credentials/east/userID"), "\u{feff}client.csi\r\n").unwrap();
    fs::write(lab.path("credentials/east/userKey"), format!("{}\r\n\r\n", lab.cluster.file("userKey"))).unwrap();
    for monitor in [
        ip.clone(),
        format!("{ip}:6789"),
        format!("{ip}:3300"),
        format!("[v2:{ip}:3300/0,v1:{ip}:6789/0]"),
        format!("localhost:1,{ip}"),
    ] {
        let config = json!([null, {"ClusterId": "east", "Monitors": [monitor], "rbd": null, "cephFS": {"x": 1}}]);
        fs::write(lab.path("config.json"), format!("\u{feff}{config:#}\n").replace('\n', "\r\n")).unwrap();
        assert_eq!(lab.driver().create(lab.request("v", MIB, &[])).unwrap(), volume, "{monitor}");
    }
}

#[test]
fn secrets_win_and_never_fall_back() {
    let lab = Lab::new();
    let driver = lab.driver();
    let create = |pairs: &[(&str, &str)]| {
        driver.create(CreateVolumeRequest { secrets: strings(pairs), ..lab.request("v", MIB, &[]) })
    };
    let (key, wrong_key) = (lab.cluster.file("userKey"), Cluster::ipv6().file("userKey"));
    assert_refused(
        create(&[("userID", "csi"), ("userKey", &wrong_key)]),
        Code::Unauthenticated,
        "refused user \"csi\"",
    );
    assert_refused(create(&[("userID", "csi")]), Code::InvalidArgument, "userKey");

    fs::write(lab.path("credentials/east/userKey"), &wrong_key).unwrap();
    assert_refused(create(&[]), Code::Unauthenticated, "refused");
    let volume = create(&[("userID", "csi"), ("userKey", &key)]).unwrap();
    fs::remove_file(lab.path("credentials/east/userKey")).unwrap();
    assert_refused(create(&[]), Code::Unauthenticated, "userKey does not exist");
    lab.write_credentials("east", &lab.cluster);
    assert_eq!(create(&[]).unwrap(), volume);
}

#[test]
fn secrets_alone_serve_a_user_who_is_confined_to_one_namespace() {
    let lab = Lab::new();
    let (pool, spot) = (&lab.pool, lab.spot("a"));
    fs::remove_dir_all(lab.path("credentials")).unwrap();
    lab.write_config(&json!([{"clusterID": "east", "monitors": [lab.cluster.file("monitors")], "rbd": {"radosNamespace": "tenant"}}]));
    let key = lab.sh(&format!("rbd pool init {pool}; ceph auth get-or-create-key client.tenant mon 'profile rbd' osd 'profile rbd pool={pool} namespace=tenant'"));
    let (driver, secrets) = (lab.driver(), strings(&[("userID", "tenant"), ("userKey", &key)]));
    let create = || driver.create(CreateVolumeRequest { secrets: secrets.clone(), ..lab.request("v", 16 * MIB, &[]) });
    assert_refused(create(), Code::FailedPrecondition, "rbd namespace create");

    lab.sh(&format!("rbd namespace create {pool}/tenant"));
    let volume_id = create().unwrap().volume_id;
    driver
        .call(csi::NodeStageVolumeRequest {
            secrets: secrets.clone(),
            ..stage_request(&volume_id, &spot, &filesystem(""))
        })
        .unwrap();
    driver.take_down(&volume_id, &spot);
    driver.call(csi::DeleteVolumeRequest { volume_id, secrets }).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn clusters_are_told_apart_by_id_and_checked_by_fsid() {
    let (lab, west) = (Lab::on(Cluster::main(), "rbd-fuse"), Cluster::ipv6());
    let west_fsid = west.sh("ceph fsid");
    let pinned = |id, cluster: &Cluster| json!({"clusterID": id, "monitors": [cluster.file("monitors")], "fsid": west_fsid.to_uppercase()});
    lab.write_config(&json!([entry("east", &lab.cluster), pinned("west", &west)]));
    lab.write_credentials("west", &west);
    // A ceph.conf that is about one of them must not mislead the connections to the other.
    let driver = lab.driver_with(|command| _ = command.env("CEPH_CONF", west.dir.join("ceph.conf")));

    let [in_east, in_west] =
        ["east", "west"].map(|cluster| driver.new_volume(lab.request("v", 16 * MIB, &[("clusterID", cluster)])));
    let spots = [lab.spot("east"), lab.spot("west")];
    driver.bring_up(&in_east, &spots[0], &filesystem(""));
    driver.bring_up(&in_west, &spots[1], &filesystem(""));
    write_file(spots[0].file(), 1);
    assert!(!spots[1].file().exists());
    driver.take_down(&in_west, &spots[1]);
    driver.delete(&in_west).unwrap();
    assert_file(spots[0].file(), 1);
    driver.take_down(&in_east, &spots[0]);

    lab.write_config(&json!([pinned("east", &lab.cluster)]));
    assert_refused(driver.delete(&in_east), Code::FailedPrecondition, &west_fsid);
}
