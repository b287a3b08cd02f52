//! A ceph-csi handle resolves to its own image, and never to another image.

use std::fs;

use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

const UUID: &str = "50d53503-9da1-11ed-847e-bacf8f2f1297";

fn write_top_level_namespace(lab: &Lab) {
    let mut east = entry("east", &lab.cluster);
    east["radosNamespace"] = json!("team");
    lab.write_config(&json!([east]));
    lab.sh(&format!("rbd pool init {0}; rbd namespace create {0}/team", lab.pool));
}

/// Stages the volume, and reads its first byte.
fn first_byte(driver: &Driver, volume: &Made, spot: &Spot) -> Answer<u8> {
    driver.call(volume.stage_request(spot, &block(Mode::SingleNodeWriter)))?;
    let byte = read_device(spot.staging.join(&volume.id), 0, 4096)[0];
    driver.unstage(&volume.id, spot).map(|()| byte)
}

/// Returns a script that creates an image whose first byte is `byte`.
fn image_with(byte: u8, spec: &str) -> String {
    format!("(printf '\\{byte:03o}'; head -c 1048575 /dev/zero) | rbd import --no-progress - {spec}")
}

#[test]
fn with_a_top_level_namespace_volumes_of_ceph_csi_are_found_in_the_default_namespace() {
    let lab = Lab::new();
    let (old, spot, pool) = (CephCsi::best(&lab), lab.spot("a"), &lab.pool);
    let volume = old.volume("v", MIB, &[], None);
    lab.mark(&volume.image, 7);
    let (snapshot, begun) = (old.snapshot("s", &volume), old.volume("begun", MIB, &[], None));
    write_top_level_namespace(&lab);
    let driver = lab.driver();

    assert_eq!(driver.expand(&volume.id, 2 * MIB).unwrap(), 2 * MIB);
    assert_eq!(first_byte(&driver, &volume, &spot).unwrap(), 7);
    assert_eq!(driver.new_volume(old.request("begun", MIB, &[], None)), begun.id);
    let own_snapshot = driver.snapshot("new", &volume.id).unwrap();
    let copies = [("a", volume.as_source()), ("b", snapshot.as_source())]
        .map(|(name, volume_content_source)| CreateVolumeRequest {
            volume_content_source,
            ..lab.request(name, 2 * MIB, &[])
        })
        .map(|request| driver.new_volume(request));
    assert_eq!(lab.sh(&format!("rbd ls {pool}/team")).lines().count(), 2);

    // The pages of the listing cover both namespaces of the pool.
    let (mut listed, mut starting_token) = (Vec::new(), String::new());
    loop {
        let page = driver.call(ListVolumesRequest { max_entries: 1, starting_token }).unwrap();
        listed.extend(page.entries.into_iter().map(|entry| entry.volume.unwrap().volume_id));
        starting_token = page.next_token;
        if starting_token.is_empty() {
            break;
        }
    }
    let mut all = [&copies[..], &[volume.id.clone(), begun.id]].concat();
    listed.sort();
    all.sort();
    assert_eq!(listed, all);
    assert_eq!(lab.ask(&["takeover-check", "--pool", pool])["images"], 3);
    assert_eq!(lab.ask(&["volumes", "--pool", pool])["volumes"].as_array().unwrap().len(), 4);

    all.iter().for_each(|id| driver.delete(id).unwrap());
    [&snapshot.id, &own_snapshot].into_iter().for_each(|id| driver.delete_snapshot(id).unwrap());
    lab.assert_pool_empties();
}

#[test]
fn with_a_top_level_namespace_a_static_volume_may_be_in_either_namespace_but_not_in_both() {
    let lab = Lab::new();
    let (driver, spot, pool) = (lab.driver(), lab.spot("a"), &lab.pool);
    write_top_level_namespace(&lab);
    let disk = Made::static_volume("disk", "east", pool);
    lab.sh(&image_with(1, &format!("{pool}/disk")));
    assert_eq!(first_byte(&driver, &disk, &spot).unwrap(), 1);
    lab.sh(&image_with(2, &format!("{pool}/team/disk")));
    assert_refused(first_byte(&driver, &disk, &spot), Code::FailedPrecondition, "may mean either");

    // The name is not ambiguous for a Ceph user who is confined to one namespace.
    let key = lab.sh(&format!(
        "ceph auth get-or-create-key client.{} mon 'profile rbd' osd 'profile rbd pool={pool} namespace=team'",
        lab.instance
    ));
    fs::write(lab.path("credentials/east/userID"), &lab.instance).unwrap();
    fs::write(lab.path("credentials/east/userKey"), key).unwrap();
    assert_eq!(first_byte(&driver, &disk, &spot).unwrap(), 2);
    driver.delete(&driver.new_volume(lab.request("v", MIB, &[]))).unwrap();
    eventually("the trash is purged", || lab.sh(&format!("rbd trash ls {pool}/team")).is_empty());
}

#[test]
fn a_delete_leaves_an_admins_image_that_is_named_like_a_temporary_parent() {
    let lab = Lab::new();
    let (driver, old, pool) = (lab.driver(), CephCsi::best(&lab), &lab.pool);
    let clone = "rbd snap create --no-progress $a@s; rbd clone --rbd-default-clone-format 2 $a@s $b; rbd snap rm $a@s";
    let scripts = [
        "rbd cp --no-progress $image $image-temp".to_owned(),
        format!("a=$image b=$image-temp; {clone}"),
        // Here the original image is renamed, and becomes the parent of a clone that takes its name.
        format!("rbd mv $image $image-temp; a=$image-temp b=$image; {clone}"),
    ];
    for (index, script) in scripts.iter().enumerate() {
        let volume = old.volume(&format!("v{index}"), MIB, &[], None);
        lab.sh(&format!("image={pool}/{}; {script}", volume.image));
        (0..2).for_each(|_| driver.delete(&volume.id).unwrap());
        let left = lab.sh(&format!("rbd ls {pool} | grep {} || true", volume.uuid()));
        assert_eq!(left, format!("{}-temp", volume.image), "{script}");
    }
}

#[test]
fn a_delete_removes_the_temporary_parent_of_a_clone_that_has_been_flattened() {
    let lab = Lab::new();
    let (driver, old) = (lab.driver(), CephCsi::best(&lab));
    let source = old.volume("source", MIB, &[], None);
    let clone = old.volume("clone", MIB, &[], Some(&source));
    lab.sh(&format!("rbd flatten --no-progress {}", lab.spec(&clone.image)));
    [&clone, &source].into_iter().for_each(|made| driver.delete(&made.id).unwrap());
    lab.assert_pool_empties();
}

#[test]
fn a_delete_leaves_what_an_admin_has_put_in_the_trash() {
    let lab = Lab::new();
    let (driver, old, pool) = (lab.driver(), CephCsi::best(&lab), &lab.pool);
    let [plain, adopted, replaced] = ["plain", "adopted", "replaced"].map(|name| old.volume(name, MIB, &[], None));
    let [snapshot, half_deleted] = ["s", "half"].map(|name| old.snapshot(name, &plain));
    driver.expand(&adopted.id, 2 * MIB).unwrap();
    let [a, b, c, d, e] = [&plain, &adopted, &replaced, &snapshot, &half_deleted].map(|made| lab.spec(&made.image));
    lab.sh(&format!(
        "rbd cp --no-progress {a} {a}-temp; rbd snap purge --no-progress {e}
         for image in {a}-temp {a} {b} {c} {d} {e}; do rbd trash mv $image; done; rbd create -s 1M {c}"
    ));
    let trash = || lab.sh(&format!("rbd trash ls {pool}"));
    let kept: Vec<_> = trash().lines().filter(|line| !line.contains(half_deleted.uuid())).map(str::to_owned).collect();

    [&plain, &adopted, &replaced].into_iter().for_each(|made| driver.delete(&made.id).unwrap());
    [&snapshot, &half_deleted].into_iter().for_each(|made| driver.delete_snapshot(&made.id).unwrap());
    eventually("the purges are done", || trash().lines().count() <= kept.len());
    assert_eq!(trash(), kept.join("\n"));
    for id in kept.iter().filter_map(|line| line.split(' ').next()) {
        let metadata =
            lab.sh(&format!("rbd trash restore --image kept-{id} {pool}/{id}; rbd image-meta list {pool}/kept-{id}"));
        assert!(!metadata.contains("discarded"), "{metadata}");
    }
}

#[test]
fn with_a_cluster_mapping_the_named_cluster_wins_while_it_has_the_image_as_primary() {
    let (lab, west) = (Lab::new(), Cluster::ipv6());
    let (driver, spot, pool) = (lab.driver(), lab.spot("a"), &lab.pool);
    lab.write_config(&json!([entry("east", &lab.cluster), entry("west", &west)]));
    lab.write_credentials("west", &west);
    fs::write(lab.path("cluster-mapping.json"), json!([{"clusterIDMapping": {"east": "west"}}]).to_string()).unwrap();
    let in_tree = format!("kubernetes-dynamic-pvc-{UUID}");
    west.sh(&format!("ceph osd pool create {pool} 1"));
    for (cluster, byte) in [(&lab.cluster, 1), (&west, 2)] {
        let [disk, in_tree] = ["disk", &in_tree].map(|name| image_with(byte, &format!("{pool}/{name}")));
        cluster.sh(&format!("{disk}; {in_tree}; rbd mirror pool enable {pool} image"));
    }
    let read = |cluster| first_byte(&driver, &Made::static_volume("disk", cluster, pool), &spot);
    assert_eq!([read("east").unwrap(), read("west").unwrap()], [1, 2]);

    let digits: String = pool.bytes().map(|byte| format!("{byte:02x}")).collect();
    driver.delete(&format!("mig_mons-east_image-{UUID}_{digits}")).unwrap();
    assert_eq!(lab.sh(&format!("rbd ls {pool}")), "disk");
    assert!(west.sh(&format!("rbd ls {pool}")).contains(&in_tree));

    // An image that is not mirrored cannot be the primary of a mirrored image.
    let mirror = format!("rbd mirror image enable {pool}/disk snapshot");
    lab.sh(&format!("{mirror}; rbd mirror image demote {pool}/disk"));
    assert_refused(read("east"), Code::FailedPrecondition, "secondary");
    west.sh(&mirror);
    assert_eq!(read("east").unwrap(), 2);
}

#[test]
fn a_handle_is_reported_as_deleted_only_by_a_cluster_that_is_known_to_be_the_right_cluster() {
    let (lab, wrong) = (Lab::alone(&[]), Cluster::own(&[]));
    let old = CephCsi::best(&lab);
    let volume = old.volume("v", MIB, &[], None);
    let snapshot = old.snapshot("s", &volume);
    let in_tree = format!("mig_mons-east_image-{UUID}_726264");
    let (driver, in_missing_pool) = (lab.driver(), format!("0001-0004-east-00000000000003e7-{UUID}"));

    lab.write_config(&json!([entry("east", &wrong)]));
    lab.write_credentials("east", &wrong);
    // The first attempts must not write anything that the second attempts take as evidence that this is the right
    // cluster.
    for _ in 0..2 {
        for id in [&volume.id, &in_tree, &in_missing_pool] {
            assert_refused(driver.delete(id), Code::FailedPrecondition, "monitors");
        }
        assert_refused(driver.delete_snapshot(&snapshot.id), Code::FailedPrecondition, "monitors");
    }
    let mut pinned = entry("east", &wrong);
    pinned["fsid"] = json!(wrong.sh("ceph fsid"));
    lab.write_config(&json!([pinned]));
    driver.delete(&in_missing_pool).unwrap();

    // In the right cluster, ceph-csi's journal is the evidence.
    lab.write_config(&json!([entry("east", &lab.cluster)]));
    lab.write_credentials("east", &lab.cluster);
    driver.delete(&volume.id.replace(volume.uuid(), UUID)).unwrap();
    driver.delete(&in_tree).unwrap();
}
