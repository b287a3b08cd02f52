//! A delete that finds nothing answers OK only if the volume cannot be anywhere else.

use std::fs;

use serde_json::{Value, json};

use super::copies::{both_kinds, export};
use crate::support::csi::*;
use crate::support::*;

/// A volume of this driver with a snapshot and a group snapshot, and a volume of ceph-csi.
struct Stored {
    volumes: [String; 2],
    snapshot: String,
    group: VolumeGroupSnapshot,
}

impl Stored {
    fn new(lab: &Lab, driver: &Driver) -> Self {
        let own = driver.new_volume(lab.request("own", MIB, &[]));
        let theirs = CephCsi::imitation(lab).volume("theirs", MIB, &[], None).id;
        let snapshot = driver.snapshot("s", &own).unwrap();
        let group = driver.group_snapshot("g", std::slice::from_ref(&own)).unwrap();
        Self { volumes: [own, theirs], snapshot, group }
    }

    fn move_to_west(&self, lab: &Lab, pool: &str) {
        for id in &self.volumes {
            lab.ask(&["move", id, "--cluster=west", "--pool", pool]);
        }
    }

    /// Deletes the group snapshot, the snapshot and the volume that this driver has created, and returns the three
    /// answers.
    fn delete_own(&self, driver: &Driver) -> [Answer<()>; 3] {
        [
            driver.delete_group_snapshot(&self.group),
            driver.delete_snapshot(&self.snapshot),
            driver.delete(&self.volumes[0]),
        ]
    }

    #[track_caller]
    fn assert_deletes_are_refused(&self, driver: &Driver, code: Code, words: &str) {
        for answer in self.delete_own(driver) {
            assert_refused(answer, code, words);
        }
        assert_refused(driver.delete(&self.volumes[1]), code, words);
    }

    /// Asserts that every delete succeeds twice, because a caller repeats a delete whose reply was lost.
    #[track_caller]
    fn assert_deletes_succeed(&self, driver: &Driver) {
        for _ in 0..2 {
            retry(|| self.delete_own(driver).into_iter().collect::<Answer<()>>());
            retry(|| driver.delete(&self.volumes[1]));
        }
    }
}

/// Starts a second cluster, "west", and returns the labs of both clusters. The config of the first lab has the entries
/// "east" and "west", and its cluster mapping connects them.
fn two_clusters(east: Lab) -> (Lab, Lab) {
    let west = Lab::alone(&[]);
    east.write_config(&json!([entry("east", &east.cluster), entry("west", &west.cluster)]));
    east.write_credentials("west", &west.cluster);
    write_mapping(&east, &json!([east_to_west(&east)]));
    (east, west)
}

fn east_to_west(east: &Lab) -> Value {
    json!({"clusterIDMapping": {"east": "west"}, "RBDPoolIDMapping": [{east.pool_number(&east.pool).to_string(): "1"}]})
}

fn write_mapping(lab: &Lab, mapping: &Value) {
    fs::write(lab.path("cluster-mapping.json"), mapping.to_string()).unwrap();
}

/// Returns a config entry with an fsid, which proves to the driver that the entry leads to the right cluster.
fn pinned_entry(cluster_id: &str, lab: &Lab) -> Value {
    let mut pinned = entry(cluster_id, &lab.cluster);
    pinned["fsid"] = lab.sh("ceph fsid").into();
    pinned
}

#[test]
fn a_moved_volume_whose_pool_is_gone_is_looked_for_in_every_cluster() {
    let (lab, west) = two_clusters(Lab::new());
    let both = json!([pinned_entry("east", &lab), pinned_entry("west", &west)]);
    lab.write_config(&both);
    let (driver, mapping) = (lab.driver(), json!([east_to_west(&lab)]));
    let stored = Stored::new(&lab, &driver);
    stored.move_to_west(&lab, "rbd");
    lab.delete_pool(&lab.pool);

    write_mapping(&lab, &json!([]));
    stored.assert_deletes_are_refused(&driver, Code::Aborted, "cluster-mapping.json");

    write_mapping(&lab, &mapping);
    lab.write_config(&json!([pinned_entry("east", &lab)]));
    stored.assert_deletes_are_refused(&driver, Code::Unavailable, "cluster \"west\"");

    lab.write_config(&both);
    assert_eq!(west.sh("rbd ls rbd").lines().count(), 2);
    stored.assert_deletes_succeed(&driver);
    west.assert_pool_empties();
}

#[test]
fn a_pool_that_a_volume_has_passed_through_does_not_show_that_it_is_gone() {
    let (lab, west) = two_clusters(Lab::new());
    let both = json!([pinned_entry("east", &lab), pinned_entry("west", &west)]);
    lab.write_config(&both);
    let (driver, ssd) = (lab.driver(), lab.new_pool("ssd"));
    let stored = Stored::new(&lab, &driver);
    for (index, id) in stored.volumes.iter().enumerate() {
        lab.ask(&["move", id, "--pool", &ssd]);
        let snapshot = driver.snapshot(&format!("passing {index}"), id).unwrap();
        driver.delete_snapshot(&snapshot).unwrap();
    }
    stored.move_to_west(&lab, "rbd");
    lab.delete_pool(&lab.pool);

    lab.write_config(&json!([pinned_entry("east", &lab)]));
    stored.assert_deletes_are_refused(&driver, Code::Unavailable, "cluster \"west\"");
    lab.write_config(&both);
    stored.assert_deletes_succeed(&driver);
    west.assert_pool_empties();
}

#[test]
fn a_repeated_delete_leaves_a_backup_in_the_cluster_that_the_volume_has_left() {
    let (lab, west) = two_clusters(Lab::alone(&[]));
    let driver = lab.driver();
    for (id, image) in both_kinds(&lab, &driver) {
        let restore = export(&lab, &lab.spec(&image), &image);
        lab.ask(&["move", &id, "--cluster=west", "--pool=rbd"]);
        restore(&lab.spec(&image));
        for _ in 0..2 {
            retry(|| driver.delete(&id));
        }
        assert_eq!(lab.sh(&format!("rbd ls {} | grep -x {image} || true", lab.pool)), image);
    }
    west.assert_pool_empties();
}

#[test]
fn a_backup_whose_original_is_in_an_unknown_cluster_does_not_fail_the_listing_of_other_volumes() {
    let (lab, _west) = two_clusters(Lab::alone(&[]));
    let driver = lab.driver();
    let [moved, other] = ["moved", "other"].map(|name| driver.new_volume(lab.request(name, MIB, &[])));
    let restore = export(&lab, &lab.spec(&moved), "backup");
    lab.ask(&["move", &moved, "--cluster=west", "--pool=rbd"]);
    restore(&lab.spec(&moved));
    lab.write_config(&serde_json::json!([entry("east", &lab.cluster)]));

    let driver = lab.driver();
    let entries = driver.call(csi::ListVolumesRequest::default()).unwrap().entries;
    assert_eq!(Vec::from_iter(entries.into_iter().map(|entry| entry.volume.unwrap().volume_id)), [other.as_str()]);
    assert!(lab.ask(&["volumes"]).to_string().contains(&other));
    assert_refused(driver.delete(&moved), Code::FailedPrecondition, "its original may still exist");
}

#[test]
fn a_cluster_mapping_alone_does_not_prove_that_a_site_is_lost() {
    let (lab, west) = two_clusters(Lab::new());
    let driver = lab.node("a");
    let stored = Stored::new(&lab, &driver);
    lab.write_config(&json!([pinned_entry("west", &west)]));
    stored.assert_deletes_are_refused(&driver, Code::Unavailable, "lostClusterIDs");
    assert_refused(driver.detach(&stored.volumes[0], "a"), Code::Unavailable, "lostClusterIDs");

    write_mapping(&lab, &json!([east_to_west(&lab), {"lostClusterIDs": ["east"]}]));
    stored.assert_deletes_succeed(&driver);
    assert_eq!(lab.sh(&format!("rbd ls {}", lab.pool)).lines().count(), 2);
}

#[test]
fn deletes_are_refused_while_the_cluster_that_the_volumes_moved_to_is_not_in_the_config() {
    let (lab, west) = two_clusters(Lab::new());
    let driver = lab.driver();
    let stored = Stored::new(&lab, &driver);
    stored.move_to_west(&lab, "rbd");
    lab.write_config(&json!([entry("east", &lab.cluster)]));
    stored.assert_deletes_are_refused(&driver, Code::Unavailable, "cluster \"west\"");
    assert_eq!(west.sh("rbd ls rbd").lines().count(), 2);
}

/// The pool `rbd` has the same number in both clusters, so the pool in the second cluster looks like the pool that the
/// ID names.
#[test]
fn moved_volumes_are_deleted_after_their_first_cluster_has_left_the_config() {
    let (lab, mut west) = two_clusters(Lab::alone(&[]));
    west.pool = west.new_pool("ssd");
    let driver = lab.driver();
    let stored = Stored::new(&lab, &driver);
    stored.move_to_west(&lab, &west.pool);
    lab.write_config(&json!([pinned_entry("west", &west)]));
    stored.assert_deletes_succeed(&driver);
    west.assert_pool_empties();
}

#[test]
fn a_volume_in_a_pool_that_the_user_cannot_read_is_not_reported_as_deleted() {
    let lab = Lab::new();
    let (driver, pool, user) = (lab.driver(), &lab.pool, &lab.instance);
    let [left, carried] = ["left", "carried"].map(|name| driver.new_volume(lab.request(name, MIB, &[])));
    let old_number = lab.pool_number(pool);
    lab.sh(&format!(
        "ceph osd pool rename {pool} {pool}-old; ceph osd pool create {pool} 1
         rbd deep cp --no-progress {pool}-old/{0} {pool}/{0}; rbd rm --no-progress {pool}-old/{0}",
        image_of(&carried)
    ));
    let key =
        lab.sh(&format!("ceph auth get-or-create-key client.{user} mon 'profile rbd' osd 'profile rbd pool={pool}'"));
    let secrets = strings(&[("userID", user), ("userKey", &key)]);
    let delete = |id: &str| driver.call(DeleteVolumeRequest { volume_id: id.to_owned(), secrets: secrets.clone() });
    for _ in 0..2 {
        delete(&carried).unwrap();
    }
    assert_refused(delete(&left), Code::PermissionDenied, &format!("{pool}-old"));
    lab.sh(&format!("rbd mirror pool enable {pool} image"));
    assert_refused(delete(&left), Code::PermissionDenied, "RBDPoolIDMapping");

    let numbers = json!({old_number.to_string(): lab.pool_number(pool).to_string()});
    write_mapping(&lab, &json!([{"clusterIDMapping": {"east": "east"}, "RBDPoolIDMapping": [numbers]}]));
    delete(&left).unwrap();
}

#[test]
fn a_new_pool_of_the_old_name_does_not_show_that_a_moved_volume_is_gone() {
    let lab = Lab::new();
    let (driver, pool, user, new) = (lab.driver(), &lab.pool, &lab.instance, lab.new_pool("new"));
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    lab.ask(&["move", &id, "--pool", &new]);
    lab.delete_pool(pool);
    lab.sh(&format!("ceph osd pool create {pool} 1"));
    lab.write_config(&json!([pinned_entry("east", &lab)]));
    let key =
        lab.sh(&format!("ceph auth get-or-create-key client.{user} mon 'profile rbd' osd 'profile rbd pool={pool}'"));
    let secrets = strings(&[("userID", user), ("userKey", &key)]);
    let answer = driver.call(DeleteVolumeRequest { volume_id: id, secrets });
    assert_refused(answer, Code::PermissionDenied, "may have been moved");
}

#[test]
fn a_cluster_with_a_pool_of_the_same_name_needs_an_fsid_although_it_has_served_the_cluster_id() {
    let (mut lab, other) = (Lab::alone(&[]), Lab::alone(&[]));
    lab.pool = lab.new_pool("pool");
    other.new_pool("filler");
    other.sh(&format!("ceph osd pool create {} 1", lab.pool));
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", MIB, &[]));

    lab.write_config(&json!([entry("east", &other.cluster)]));
    lab.write_credentials("east", &other.cluster);
    driver.new_volume(lab.request("in the wrong cluster", MIB, &[]));
    assert_refused(driver.delete(&id), Code::FailedPrecondition, "add that fsid");
    lab.write_config(&json!([pinned_entry("east", &other)]));
    driver.delete(&id).unwrap();
}
