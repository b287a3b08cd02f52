//! Tests of the commands `revert` and `flatten`.

use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::json;

use super::command_guards::with_vault;
use crate::support::csi::*;
use crate::support::random_writes::{contents, write_randomly};
use crate::support::*;

const SIZE: i64 = 16 * MIB;

#[test]
fn a_revert_keeps_the_size_and_the_later_snapshots_and_can_be_undone() {
    let lab = Lab::new();
    let (driver, old) = (lab.driver(), CephCsi::best(&lab));
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[4; 32]);
    let theirs = old.volume("theirs", SIZE, &[], None);
    let own = driver.new_volume(lab.request("own", SIZE, &[]));
    for (id, image) in [(&own, image_of(&own)), (&theirs.id, &theirs.image)] {
        let (mut model, mut states) = (vec![0; SIZE as usize], Vec::new());
        for kind in ["first", "group", "last"] {
            write_randomly(&lab, image, &mut model, &mut random);
            let snapshot = match kind {
                "first" if *id == theirs.id => old.snapshot("monday", &theirs).id,
                "group" => {
                    driver.group_snapshot(image, std::slice::from_ref(id)).unwrap().snapshots.remove(0).snapshot_id
                }
                _ => driver.snapshot(&format!("{kind} {image}"), id).unwrap(),
            };
            states.push((snapshot, model.clone()));
        }
        model.resize(driver.expand(id, SIZE + 6 * MIB).unwrap() as usize, 0);
        write_randomly(&lab, image, &mut model, &mut random);

        let planned = lab.ask(&["revert", id, "--to", &states[0].0, "--dry-run"]);
        assert!(planned["changedBytes"].as_i64() > Some(0) && contents(&lab, image) == model);
        let mut undo = Vec::new();
        for (snapshot, mut state) in states.clone() {
            undo.push(lab.ask(&["revert", id, "--to", &snapshot])["undo"].as_str().unwrap().to_owned());
            state.resize(model.len(), 0);
            assert!(contents(&lab, image) == state, "{snapshot}");
        }
        assert_eq!(lab.ask(&["revert", id, "--to", &states[2].0])["undo"], json!(null));
        lab.ask(&["revert", id, "--to", &undo[0]]);
        assert!(contents(&lab, image) == model);
        let listed = driver.call(ListSnapshotsRequest { source_volume_id: id.clone(), ..Default::default() }).unwrap();
        assert_eq!(listed.entries.len(), 3);
    }
    assert_eq!(lab.ask(&["revert", &own, "--forget"])["removed"].as_array().unwrap().len(), 4);
    assert_eq!(lab.ask(&["inspect", &own])["volume"]["snapshots"].as_array().unwrap().len(), 3);
}

#[test]
fn a_revert_to_a_snapshot_from_before_the_first_mount_gives_a_new_filesystem() {
    let lab = Lab::new();
    let (driver, spot, ext4) = (lab.driver(), lab.spot("a"), filesystem("ext4"));
    let first = driver.new_volume(lab.request("first", SIZE, &[("imageFeatures", "layering")]));
    let clone = driver.new_volume(lab.copy_request("clone", 0, &first));
    let [of_first, of_clone] = [&first, &clone].map(|id| driver.snapshot(image_of(id), id).unwrap());
    for (id, blank) in [(&first, &of_first), (&clone, &of_clone)] {
        driver.bring_up(id, &spot, &ext4);
        write_file(spot.file(), 1);
        lab.assert_fails(&["revert", id, "--to", blank], 1, "is in use by");
        driver.take_down(id, &spot);
        let undo = lab.ask(&["revert", id, "--to", blank])["undo"].take();
        driver.bring_up(id, &spot, &ext4);
        assert!(!spot.file().exists());
        driver.take_down(id, &spot);
        lab.ask(&["revert", id, "--to", undo.as_str().unwrap()]);
        driver.bring_up(id, &spot, &ext4);
        assert_file(spot.file(), 1);
        driver.take_down(id, &spot);
    }
    lab.assert_fails(&["revert", &first, "--to", &of_clone], 2, "is a snapshot of clone");
    lab.assert_fails(&["revert", &first, "--to=never"], 4, "has no snapshot");

    // The undo snapshots of the reverts are removed together with the volumes.
    for (id, snapshot) in [(&first, &of_first), (&clone, &of_clone)] {
        retry(|| driver.delete(id).and(driver.delete_snapshot(snapshot)));
    }
    lab.assert_pool_empties();
}

#[test]
fn the_keys_match_the_luks_header_after_a_revert_a_move_and_a_backup() {
    let Some((mut lab, vault, driver, ..)) = with_vault() else { return };
    let id = driver.new_volume(lab.request("rotated", MIB, &encrypted("v")));
    let spot = luks::stage_header_only(&lab, &driver, &vault, &id, luks::LUKS2);
    let snapshot = driver.snapshot("s", &id).unwrap();
    driver.rotate(&id).unwrap();
    driver.take_down(&id, &spot);
    let key = |lab: &Lab| lab.record(&id)["encryption"]["keys"][0]["name"].as_str().unwrap().to_owned();
    let (rotated, undo) = (key(&lab), lab.ask(&["revert", &id, "--to", &snapshot])["undo"].take());
    assert!(key(&lab) == id && luks::unlocks(&lab, &vault, &id));

    let new = lab.new_pool("new");
    lab.ask(&["move", &id, "--pool", &new]);
    lab.pool = new;
    lab.ask(&["revert", &id, "--to", undo.as_str().unwrap()]);
    assert!(key(&lab) == rotated && luks::unlocks(&lab, &vault, &id));

    let (file, pool) = (lab.path("backup"), &lab.pool);
    lab.sh(&format!(
        "rbd export --export-format 2 {} {file:?}; rbd import --export-format 2 {file:?} {pool}/backup",
        lab.spec(&id)
    ));
    let copy = lab.ask(&["import", &format!("{pool}/backup")])["id"].as_str().unwrap().to_owned();
    retry(|| driver.delete(&id).and(driver.delete_snapshot(&snapshot)));
    assert!(!vault.names().contains(&id) && !vault.names().contains(&rotated) && luks::unlocks(&lab, &vault, &copy));
    let snapshots = lab.ask(&["inspect", &copy])["volume"]["snapshots"].take();
    lab.ask(&["revert", &copy, "--to", snapshots[0]["id"].as_str().unwrap()]);
    assert!(luks::unlocks(&lab, &vault, &copy));
}

#[test]
fn the_flatten_command_flattens_the_clones_first_and_frees_the_parent() {
    let lab = Lab::new();
    let driver = lab.driver();
    let parent = driver.new_volume(lab.request("parent", SIZE, &[]));
    lab.fill(&parent, 5 * MIB);
    let clone = driver.new_volume(lab.copy_request("clone", 0, &parent));
    let (grandchild, checksum) =
        (driver.new_volume(lab.copy_request("grandchild", 0, &clone)), lab.checksum(&lab.spec(&parent)));
    retry(|| driver.delete(&parent));
    let planned = lab.ask(&["flatten", &clone, "--dry-run"]);
    assert_eq!((&planned["clones"], lab.depth(&grandchild)), (&json!([lab.spec(&grandchild)]), 2));
    lab.ask_until_done(&["flatten", &clone]);
    for id in [&clone, &grandchild] {
        assert_eq!((lab.depth(id), lab.checksum(&lab.spec(id))), (0, checksum.clone()));
    }
    lab.assert_fails(&["flatten", &clone], 0, "has no parent");
    let _next = lab.driver();
    eventually("the parent is purged", || lab.sh(&format!("rbd trash ls {}", lab.pool)).is_empty());
}

#[test]
fn a_volume_that_is_reverted_to_a_blank_snapshot_is_not_given_to_another_tenant() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let request = lab.request("db", SIZE, &[]);
    let id = driver.new_volume(request.clone());
    let blank = driver.snapshot("blank", &id).unwrap();
    driver.bring_up(&id, &spot, &filesystem("ext4"));
    driver.take_down(&id, &spot);
    lab.ask(&["revert", &id, "--to", &blank]);
    assert_refused(driver.create(request.clone()), Code::AlreadyExists, "no retry");

    // This is the record as an earlier release leaves it.
    let mut record = lab.record(&id);
    record.as_object_mut().unwrap().remove("reverted");
    lab.sh(&format!("rbd image-meta set {} rbd-csi/volume '{record}'", lab.spec(&id)));
    assert_refused(driver.create(request.clone()), Code::AlreadyExists, "no retry");
    lab.ask(&["revert", &id, "--forget"]);
    assert_refused(driver.create(request), Code::AlreadyExists, "no retry");
}

#[test]
fn data_that_comes_back_after_a_revert_to_a_blank_snapshot_is_not_formatted() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    // A revert cannot remove a clone's objects, nor the last object of a volume that ends within that object.
    let uneven = driver.new_volume(lab.request("uneven", SIZE + MIB, &[]));
    let clone = driver.new_volume(lab.copy_request("clone", 0, &uneven));
    let interrupted = driver.new_volume(lab.request("interrupted", SIZE + MIB, &[]));
    lab.mark_at(&interrupted, 4096, 9);
    lab.edit_record(&interrupted, "contents", "formatting");
    for id in [&uneven, &clone, &interrupted] {
        let (early, spec) = (driver.snapshot(image_of(id), id).unwrap(), lab.spec(id));
        driver.bring_up(id, &spot, &block(Mode::SingleNodeWriter));
        write_device(&spot.target, 8 * MIB, &pattern(1)).and(write_device(&spot.target, SIZE, &pattern(2))).unwrap();
        driver.take_down(id, &spot);
        let checksum = lab.checksum(&spec);
        lab.sh(&format!("rbd snap create --no-progress {spec}@with-data"));

        lab.ask(&["revert", id, "--to", &early]);
        lab.sh(&format!("rbd snap rollback --no-progress {spec}@with-data"));
        assert_refused(driver.stage(id, &spot, &filesystem("ext4")), Code::FailedPrecondition, "has held data");
        assert_eq!(lab.checksum(&spec), checksum);

        if *id != interrupted {
            lab.ask(&["revert", id, "--to", &early]);
            let of_reverted = driver.new_volume(lab.copy_request(&format!("of {id}"), 0, id));
            for id in [id, &of_reverted] {
                driver.bring_up(id, &spot, &filesystem("ext4"));
                driver.take_down(id, &spot);
            }
        }
    }
}
