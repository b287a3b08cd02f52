//! The cost of an operation depends on a volume's data and not on its size, and a huge volume delays no other volume.

use crate::support::csi::*;
use crate::support::*;

const TIB: i64 = 1 << 40;
const FAST_DIFF: [(&str, &str); 1] = [("imageFeatures", "layering,exclusive-lock,object-map,fast-diff")];
const PLAIN: [(&str, &str); 1] = [("imageFeatures", "layering")];

fn offsets(messages: Answer<Vec<(i64, Vec<BlockMetadata>)>>) -> Vec<i64> {
    messages.unwrap().into_iter().flat_map(|(_, blocks)| blocks).map(|block| block.byte_offset).collect()
}

fn changed(driver: &Driver, base: &str, target: &str) -> Vec<i64> {
    let (base_snapshot_id, target_snapshot_id) = (base.to_owned(), target.to_owned());
    offsets(driver.call(GetMetadataDeltaRequest { base_snapshot_id, target_snapshot_id, ..Default::default() }))
}

#[track_caller]
fn assert_cheap(lab: &Lab, work: impl FnOnce()) {
    let (operations, bytes) = lab.cluster.cost_of(work);
    assert!(operations < 1000 && bytes < 2 << 20, "{operations} operations, {bytes} bytes");
}

#[test]
fn scans_of_a_huge_volume_use_the_object_map_and_take_few_osd_operations() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", TIB, &FAST_DIFF));
    lab.mark(&id, 1);
    let base = driver.snapshot("base", &id).unwrap();
    lab.mark_at(&id, TIB / 2, 2);
    let target = driver.snapshot("target", &id).unwrap();

    assert_cheap(&lab, || assert_eq!(changed(&driver, &base, &target), [TIB / 2]));
    let all = GetMetadataAllocatedRequest { snapshot_id: target, ..Default::default() };
    assert_cheap(&lab, || assert_eq!(offsets(driver.call(all)), [0, TIB / 2]));
    assert_cheap(&lab, || assert_eq!(lab.ask(&["inspect", &id])["volume"]["usedBytes"], 8 * MIB));
}

#[test]
fn an_invalid_object_map_is_not_used() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", 64 * MIB, &[("imageFeatures", "layering,exclusive-lock")]));
    lab.mark_at(&id, 32 * MIB, 1);
    let snapshot_id = driver.snapshot("s", &id).unwrap();
    lab.sh(&format!("rbd feature enable {} object-map fast-diff", lab.spec(&id)));
    assert_eq!(offsets(driver.call(GetMetadataAllocatedRequest { snapshot_id, ..Default::default() })), [32 * MIB]);
}

#[test]
fn an_image_under_live_migration_is_not_taken_for_empty() {
    let lab = Lab::new();
    lab.sh(&format!("rbd create --size 64M {}/disk", lab.pool));
    lab.mark_at("disk", 32 * MIB, 1);
    lab.sh(&format!("rbd migration prepare {0}/disk {0}/disk", lab.pool));
    let request = Made::static_volume("disk", "east", &lab.pool).stage_request(&lab.spot("a"), &filesystem(""));
    assert_refused(lab.driver().call(request), Code::FailedPrecondition, "will not be formatted");
}

#[test]
fn blocks_that_a_rollback_has_changed_are_reported_as_changed() {
    let lab = Lab::new();
    let driver = lab.driver();
    let id = driver.new_volume(lab.request("v", 16 * MIB, &FAST_DIFF));
    let spec = lab.spec(&id);
    lab.mark(&id, 1);
    // fast-diff misses a rollback only for an object that is clean in the snapshot's object map. The second snapshot
    // has such an object.
    lab.sh(&format!("rbd snap create {spec}@older; rbd snap create {spec}@old"));
    lab.mark(&id, 2);
    let base = driver.snapshot("base", &id).unwrap();
    lab.sh(&format!("rbd snap rollback --no-progress {spec}@old"));
    assert_eq!(changed(&driver, &base, &driver.snapshot("target", &id).unwrap()), [0]);
    lab.ask(&["revert", &id, "--to", &base]);
    assert_eq!(lab.first_byte(&id), 2);
}

#[test]
fn a_retried_create_and_a_purge_of_a_huge_volume_without_an_object_map_take_few_osd_operations() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let request = lab.request("v", 100 * TIB, &PLAIN);
    let unfinished = driver.new_volume(request.clone());
    lab.sh(&format!("rbd image-meta remove {} rbd-csi/volume", lab.spec(&unfinished)));
    let is_purged = || lab.sh("rbd trash ls").is_empty();
    let mut id = String::new();
    assert_cheap(&lab, || {
        id = driver.new_volume(request);
        eventually("the unfinished image is purged", is_purged);
    });
    lab.mark_at(&id, 99 * TIB, 1);
    assert_cheap(&lab, || {
        driver.delete(&id).unwrap();
        eventually("the volume is purged", is_purged);
    });
    lab.assert_pool_empties();
}

#[test]
fn small_flattens_and_purges_do_not_wait_for_huge_flattens_and_a_delete_cancels_a_flatten() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver_with(|command| _ = command.arg("--rbdsoftmaxclonedepth=0"));
    let clone_of_new = |name: &str, size| {
        let source = driver.new_volume(lab.request(&format!("source of {name}"), size, &PLAIN));
        let parameters = lab.request("", 0, &PLAIN).parameters;
        (driver.new_volume(CreateVolumeRequest { parameters, ..lab.copy_request(name, 0, &source) }), source)
    };
    // Three large flattens are more than the driver runs at once, and none of them would finish during the test.
    let huge = ["a", "b", "c"].map(|name| clone_of_new(name, 100 * TIB));
    eventually("they are being flattened", || driver.times_at("flatten.begin") == 2);

    let (small, source) = clone_of_new("small", 16 * MIB);
    eventually("the small one is flattened", || lab.depth(&small) == 0);
    [small, source].iter().for_each(|id| retry(|| driver.delete(id)));
    eventually("the small ones are purged", || lab.sh("rbd trash ls").is_empty());
    assert!(huge.iter().all(|(clone, _)| lab.depth(clone) == 1));

    huge.iter().for_each(|(clone, _)| retry(|| driver.delete(clone)));
    driver.await_point("flatten.cancelled");
    eventually("the clones are purged", || lab.sh("rbd trash ls").is_empty());
    huge.iter().for_each(|(_, source)| retry(|| driver.delete(source)));
    lab.assert_pool_empties();
}
