//! Tests of the config file, the credential files and the secrets of a request.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::support::csi::{CreateVolumeRequest, ProbeRequest};
use crate::support::*;

#[test]
fn the_config_file_may_appear_late_and_may_change() {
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
        (json!([east, {"clusterID": "east", "monitors": ["127.0.0.1:1"]}]).to_string(), "duplicate clusterID"),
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
fn config_and_credential_files_in_unusual_spellings_give_the_same_volume() {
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
fn the_secrets_of_a_request_override_the_credential_files_and_never_fall_back_to_them() {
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
    // A ceph.conf that describes one cluster must not affect the connections to the other cluster.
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

#[test]
fn a_wrong_key_is_reported_also_if_some_monitors_are_unreachable() {
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let (v1, v2) = (lab.cluster.monitor("v1"), lab.cluster.monitor("v2"));
    let lists = [vec![v2.as_str(), "v2:127.0.0.1:1"], vec![&v1[3..]], vec![&v2[3..], "localhost:1"]];
    let names = ["dead", "bare", "named"];
    let entries = names.iter().zip(lists).map(|(name, monitors)| json!({"clusterID": name, "monitors": monitors}));
    lab.write_config(&entries.collect());
    let (driver, secrets) =
        (lab.driver(), strings(&[("userID", "csi"), ("userKey", &Cluster::ipv6().file("userKey"))]));
    in_parallel(names.len(), |index| {
        let request = lab.request(names[index], MIB, &[("clusterID", names[index])]);
        let answer = driver.create(CreateVolumeRequest { secrets: secrets.clone(), ..request });
        assert_refused(answer, Code::Unauthenticated, "refused user");
    });
}

#[test]
fn the_timeouts_of_ceph_conf_end_calls_but_do_not_fail_the_io_of_daemons() {
    let lab = Lab::alone(&[]);
    fs::write(lab.path("ceph.conf"), "[client]\nrados_osd_op_timeout = 3\n").unwrap();
    let mut driver = lab.driver_with(|command| _ = command.env("CEPH_CONF", lab.path("ceph.conf")));
    let (id, spot) = (retry(|| driver.create(lab.request("v", MIB, &[]))).volume_id, lab.spot("a"));
    retry(|| driver.stage(&id, &spot, &block(Mode::SingleNodeWriter)));

    lab.cluster.signal("osd.0", Signal::STOP);
    // The deadline is shorter than the default OSD timeout, so Ceph's error arrives in time only if the driver uses the
    // timeout from ceph.conf.
    driver.deadline = Duration::from_secs(25);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| write_device(spot.staging.join(&id), 0, &pattern(1)));
        let answers = [(); 2].map(|()| driver.expand(&id, GIB));
        lab.cluster.signal("osd.0", Signal::CONT);
        answers.into_iter().for_each(|answer| assert_refused(answer, Code::Unavailable, "Ceph did not answer"));
        writer.join().unwrap().unwrap();
    });
    assert_eq!(lab.first_byte(&id), pattern(1)[0]);
    driver.take_down(&id, &spot);
}

#[test]
fn an_unsupported_key_type_is_named_in_the_error() {
    let lab = Lab::on(Cluster::main(), "rbd-fuse");
    let key = "AgAAAAAAAAAAACAAAAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
    fs::write(lab.path("credentials/east/userKey"), key).unwrap();
    // A client that supports the key's type gets as far as the monitors, which refuse the wrong key.
    let words = if ceph_has_new_keys() { "refused user" } else { "type aes256k" };
    assert_refused(lab.driver().create(lab.request("v", MIB, &[])), Code::Unauthenticated, words);
    let (code, out, messages) = lab.operate(&["doctor", "--output=json"]);
    assert!(code == 3 && out.contains(words) && !format!("{out}{messages}").contains(&key[..24]), "{out}{messages}");
}
