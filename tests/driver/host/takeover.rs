//! Tests of the lifecycle of volumes and snapshots that ceph-csi has created.

use serde_json::Value;

use crate::support::csi::*;
use crate::support::*;

/// Returns everything that ceph-csi's journal and the images hold, with the random parts replaced by fixed text.
fn contents(lab: &Lab, made: &[Made]) -> String {
    let pool = &lab.pool;
    let mut text = lab.sh(&format!(
        r#"for object in $(rados -p {pool} ls | grep ^csi); do
             for key in $(rados -p {pool} listomapkeys $object); do echo $object $key $(rados -p {pool} getomapval $object $key /dev/stdout | sed 's/Writing to .dev.stdout//'); done
           done
           for image in $(rbd ls {pool}); do
             rbd info --format json {pool}/$image | jq -c '[.name, .size, .features, .op_features, .parent.image]'
             rbd snap ls --all --format json {pool}/$image | jq -c --arg image $image '.[] | [$image, .namespace.type, .namespace.original_name // .name]'
             rbd image-meta list --format json {pool}/$image | jq -c --arg image $image '[$image, .]'
           done"#
    ));
    for (index, made) in made.iter().enumerate() {
        let info: Value =
            serde_json::from_str(&lab.sh(&format!("rbd info --format json {pool}/{}", made.image))).unwrap();
        text +=
            &format!("\n{} {:?}", made.id.replace(&format!("{:016x}", lab.pool_number(pool)), "POOL"), made.context);
        text = text
            .replace(made.uuid(), &format!("UUID{index}"))
            .replace(info["id"].as_str().unwrap(), &format!("ID{index}"));
    }
    let text = text.replace(&lab.instance, "INSTANCE");
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines.join("\n")
}

/// Has ceph-csi create a volume with data, a snapshot of the volume, a restore of the snapshot, and a clone of the
/// volume.
fn family(lab: &Lab, old: &CephCsi) -> [Made; 4] {
    let volume = old.volume("v", 16 * MIB, &[("volumeNamePrefix", "db-")], None);
    lab.sh(&format!("rbd bench --io-type write --io-size 64K --io-total 1M {}/{}", lab.pool, volume.image));
    let snapshot = old.snapshot("s", &volume);
    let (restored, clone) =
        (old.volume("r", 32 * MIB, &[], Some(&snapshot)), old.volume("c", 16 * MIB, &[], Some(&volume)));
    [volume, snapshot, restored, clone]
}

#[test]
fn the_imitation_writes_what_ceph_csi_writes() {
    let (one, other) = (Lab::new(), Lab::new());
    let Some(real) = CephCsi::real(&one) else { return };
    let (real, imitated) =
        (contents(&one, &family(&one, &real)), contents(&other, &family(&other, &CephCsi::imitation(&other))));
    assert!(real == imitated, "ceph-csi:\n{real}\n\nthe imitation:\n{imitated}");
}

#[test]
fn volumes_and_snapshots_of_ceph_csi_support_every_operation_and_leave_no_orphans() {
    let lab = Lab::alone(&[]);
    let old = CephCsi::best(&lab);
    let [volume, snapshot, restored, clone] = family(&lab, &old);
    let kept = old.volume("k", 16 * MIB, &[], Some(&volume));
    old.remove_temporary_snapshot(&clone);
    old.stop();
    let journal = || {
        lab.sh("for object in $(rados -p rbd ls | grep ^csi | sort); do echo $object; rados -p rbd listomapvals $object; done")
    };
    let (driver, journal_before, data) = (lab.driver(), journal(), lab.checksum(&format!("rbd/{}", volume.image)));
    let copy = |name, source| {
        let made = driver
            .create(CreateVolumeRequest {
                volume_content_source: Clone::clone(&source),
                ..lab.request(name, 16 * MIB, &[])
            })
            .unwrap();
        assert_eq!((made.content_source, lab.checksum(&lab.spec(&made.volume_id))), (source, data.clone()));
        made.volume_id
    };

    let found = driver.get_snapshot(&snapshot.id).unwrap();
    assert_eq!((&found.snapshot_id, &found.source_volume_id, found.size_bytes), (&snapshot.id, &volume.id, 16 * MIB));
    let own_snapshot = driver.call(snapshot_request("new", &volume.id)).unwrap().snapshot.unwrap();
    assert_eq!(own_snapshot.source_volume_id, volume.id);
    let copies = [
        copy("from the old snapshot", snapshot.as_source()),
        copy("from the volume", volume.as_source()),
        copy("from the clone", clone.as_source()),
        copy("from the new snapshot", lab.copy_request("", 0, &own_snapshot.snapshot_id).volume_content_source),
    ];
    assert_eq!(driver.expand(&restored.id, 48 * MIB).unwrap(), 48 * MIB);
    driver.modify(&restored.id, &[("maxReadIops", "100")]).unwrap();
    let listed = driver.call(ListVolumesRequest::default()).unwrap().entries;
    assert!(listed.iter().any(|entry| entry.volume.as_ref().unwrap().volume_id == restored.id));
    assert_eq!(journal(), journal_before);

    // A snapshot's handle names no volume, and a volume's handle names no snapshot.
    driver.delete(&snapshot.id).unwrap();
    driver.delete_snapshot(&volume.id).unwrap();
    assert_eq!(journal(), journal_before);
    let holder = lab.cluster.hold(&format!("rbd/{}", clone.image));
    assert_refused(driver.delete(&clone.id), Code::FailedPrecondition, "in use");
    drop(holder);

    for _ in 0..2 {
        driver.delete(&volume.id).unwrap();
        driver.delete_snapshot(&snapshot.id).unwrap();
    }
    assert_refused(driver.expand(&volume.id, GIB), Code::NotFound, "does not exist");
    assert_refused(driver.get_snapshot(&snapshot.id), Code::NotFound, "does not exist");
    assert_eq!(driver.get_snapshot(&own_snapshot.snapshot_id).unwrap(), own_snapshot);
    assert_eq!(
        [&format!("rbd/{}", clone.image), &lab.spec(&copies[0])].map(|spec| lab.checksum(spec)),
        [data.clone(), data]
    );
    copies.iter().chain([&restored.id, &clone.id, &kept.id]).for_each(|id| driver.delete(id).unwrap());
    driver.delete_snapshot(&own_snapshot.snapshot_id).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn a_volume_of_ceph_csi_is_formatted_only_if_it_has_no_data() {
    let lab = Lab::new();
    let old = CephCsi::best(&lab);
    // A PV's attributes repeat the parameters of its class, even if ceph-csi has ignored them.
    let ignored = [
        ("radosNamespace", "unused"),
        ("baseIops", "10"),
        ("encrypted", "false"),
        ("encryptionKMSID", "vault"),
        ("datapool", "x"),
    ];
    let [new, damaged] = ["new", "damaged"].map(|name| old.volume(name, 32 * MIB, &ignored, None));
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    // The volume is adopted while it is empty and is written afterwards, as a node that still runs ceph-csi would do.
    driver.expand(&damaged.id, 64 * MIB).unwrap();
    lab.sh(&format!(
        "printf 'rbd diff v1\\nw\\0\\0\\0\\1\\0\\0\\0\\0\\1\\0\\0\\0\\0\\0\\0\\0xe' | rbd import-diff - {}/{}",
        lab.pool, damaged.image
    ));
    assert_refused(
        driver.call(damaged.stage_request(&spot, &filesystem(""))),
        Code::FailedPrecondition,
        "has held data",
    );

    for is_first in [true, false] {
        driver.call(new.stage_request(&spot, &filesystem(""))).unwrap();
        driver.publish(&new.id, &spot, &filesystem(""), false).unwrap();
        if is_first {
            write_file(spot.file(), 1)
        } else {
            assert_file(spot.file(), 1)
        }
        driver.take_down(&new.id, &spot);
    }
}

#[test]
fn a_create_that_ceph_csi_began_ends_with_exactly_one_volume() {
    let lab = Lab::alone(&[]);
    let old = CephCsi::best(&lab);
    let (driver, source) = (lab.driver(), old.volume("source", 16 * MIB, &[], None));
    lab.sh(&format!("rbd bench --io-type write --io-size 64K --io-total 1M rbd/{}", source.image));
    let data = lab.checksum(&format!("rbd/{}", source.image));

    // Each case has a script that undoes ceph-csi's last steps, and says whether the driver must keep the volume that
    // is left.
    let unnoted = "rados -p rbd rmomapkey $entry csi.imageid";
    let no_image = format!("{unnoted}; rbd rm rbd/$image");
    let no_parent = format!("{no_image}; rbd snap purge rbd/$image-temp; rbd rm rbd/$image-temp");
    let cases = [
        ("true".to_owned(), true),
        (unnoted.to_owned(), false),
        (no_image.clone(), false),
        (format!("{no_parent}; rbd snap create rbd/{}@$image-temp", source.image), false),
        (format!("{no_parent}; rados -p rbd clearomap $entry"), false),
        (format!("{no_parent}; rados -p rbd rm $entry"), false),
    ];
    for (index, (undo, is_kept)) in cases.iter().enumerate() {
        let name = format!("pvc-{index}");
        let begun = old.volume(&name, 16 * MIB, &[], Some(&source));
        lab.sh(&format!("image={} entry=csi.volume.{}; {undo}", begun.image, begun.uuid()));
        let create = || driver.create(old.request(&name, 16 * MIB, &[], Some(&source))).unwrap();
        let volume = create();
        assert_eq!((create(), volume.volume_id == begun.id), (volume.clone(), *is_kept), "{undo}");
        assert_eq!(volume.content_source, source.as_source());
        assert_eq!(lab.checksum(&format!("rbd/{}", volume.volume_context["imageName"])), data);
        driver.delete(&volume.volume_id).unwrap();
    }

    let (whole, cut_short) = (old.snapshot("whole", &source), old.snapshot("short", &source));
    lab.sh(&format!("rbd snap rm rbd/{0}@{0}; rbd snap create rbd/{1}@{0}", cut_short.image, source.image));
    assert_eq!(driver.snapshot("whole", &source.id).unwrap(), whole.id);
    let anew = driver.snapshot("short", &source.id).unwrap();
    assert!(anew.starts_with("s1:"));

    // Old releases of ceph-csi recorded no image ID. The image's data then shows that the create had finished.
    lab.sh(&format!("rados -p rbd rmomapkey csi.volume.{} csi.imageid", source.uuid()));
    assert_eq!(driver.new_volume(old.request("source", 16 * MIB, &[], None)), source.id);
    assert_refused(driver.create(old.request("source", GIB, &[], None)), Code::AlreadyExists, "bytes");

    [&whole.id, &anew].into_iter().for_each(|id| driver.delete_snapshot(id).unwrap());
    driver.delete(&source.id).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn a_delete_is_finished_from_any_step_of_either_driver() {
    let lab = Lab::alone(&[]);
    let old = CephCsi::best(&lab);
    let source = old.volume("source", MIB, &[], None);
    for (index, step) in ["delete.trash", "takeover.temporary_parent", "takeover.clear_journal"].into_iter().enumerate()
    {
        let clone = old.volume(&format!("c{index}"), MIB, &[], Some(&source));
        lab.driver().kill_at(step, |driver| drop(driver.delete(&clone.id)));
        let driver = lab.driver();
        retry(|| driver.delete(&clone.id));
    }
    let (driver, clone) = (lab.driver(), old.volume("trashed", MIB, &[], Some(&source)));
    old.remove_temporary_snapshot(&clone);
    lab.sh(&format!("rbd trash mv rbd/{0}-temp; rbd trash mv rbd/{0}", clone.image));
    [&clone, &source].into_iter().for_each(|made| retry(|| driver.delete(&made.id)));
    lab.assert_pool_empties();
}

#[test]
fn ceph_csi_can_take_an_adopted_volume_back() {
    let lab = Lab::alone(&["mgr"]);
    let Some(old) = CephCsi::real(&lab) else { return };
    let [volume, snapshot, restored, clone] = family(&lab, &old);
    let (driver, program) = (lab.driver(), old.program.as_ref().unwrap());
    driver.expand(&volume.id, 32 * MIB).unwrap();
    driver.get_snapshot(&snapshot.id).unwrap();

    // ceph-csi's clones inherit this driver's records. The driver must not take an inherited record for the clone's own
    // record.
    let later =
        [old.volume("later", 32 * MIB, &[], Some(&volume)), old.volume("again", 16 * MIB, &[], Some(&snapshot))];
    later.iter().for_each(|made| assert_eq!(driver.expand(&made.id, 64 * MIB).unwrap(), 64 * MIB));
    for made in later.iter().chain([&restored, &clone]) {
        driver.delete(&made.id).unwrap();
    }
    eventually("the copies are purged", || lab.sh("rbd trash ls rbd").is_empty());
    retry(|| program.call(DeleteSnapshotRequest { snapshot_id: snapshot.id.clone(), secrets: old.secrets() }));
    retry(|| program.call(DeleteVolumeRequest { volume_id: volume.id.clone(), secrets: old.secrets() }));
    lab.assert_pool_empties();
}

#[test]
fn the_io_limits_that_ceph_csi_set_for_rbd_nbd_keep_growing_with_the_volume() {
    let lab = Lab::new();
    let (driver, volume) = (lab.driver(), CephCsi::imitation(&lab).volume("v", GIB, &[("mounter", "rbd-nbd")], None));
    let spec = lab.spec(&volume.image);
    lab.sh(&format!(
        "put() {{ rbd image-meta set {spec} $1 $2; }}; put conf_rbd_qos_read_iops_limit 100; put rbd_base_qos_vol_size {GIB}
         put rbd_base_qos_read_iops_limit 100; put rbd_read_iops_per_gib_limit 10; put rbd_max_qos_read_iops_limit 125"
    ));
    for (size, limit) in [(3 * GIB, "120"), (4 * GIB, "125")] {
        driver.expand(&volume.id, size).unwrap();
        assert_eq!(lab.sh(&format!("rbd image-meta get {spec} conf_rbd_qos_read_iops_limit")), limit);
    }
}

#[test]
fn listing_snapshots_by_source_includes_the_snapshots_of_ceph_csi() {
    let lab = Lab::new();
    let (driver, old) = (lab.driver(), CephCsi::best(&lab));
    let [volume, other] = ["v", "other"].map(|name| old.volume(name, MIB, &[], None));
    let [snapshot, _] = [("s", &volume), ("t", &other)].map(|(name, of)| old.snapshot(name, of));
    let listed = || {
        let request = ListSnapshotsRequest { source_volume_id: volume.id.clone(), ..Default::default() };
        let entries = driver.call(request).unwrap().entries;
        entries.into_iter().map(|entry| entry.snapshot.unwrap().snapshot_id).collect::<Vec<_>>()
    };
    assert_eq!(listed(), [snapshot.id.as_str()]);
    driver.delete(&volume.id).unwrap();
    assert_eq!(listed(), [snapshot.id.as_str()]);
}
