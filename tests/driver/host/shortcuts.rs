//! The driver does some work directly in RADOS, without librbd. These tests compare the results with what librbd does.

use serde_json::Value;

use crate::support::csi::*;
use crate::support::*;

/// Describes the image's header and objects. The parts that differ between any two images are left out: the name, the
/// ID, the times and the metadata.
fn describe_image(lab: &Lab, rados: &str, spec: &str) -> (Value, String) {
    let mut info: Value = serde_json::from_str(&lab.sh(&format!("rbd info --format json {spec}"))).unwrap();
    let [name, id] = ["name", "id"].map(|key| info[key].take().as_str().unwrap().to_owned());
    assert_eq!(info["block_name_prefix"].take(), format!("rbd_data.{id}"));
    assert!(
        id.len() <= 14
            && ["create", "access", "modify"].iter().all(|time| info[format!("{time}_timestamp")].take().is_string())
    );
    let objects = lab.sh(&format!(
        "{rados} ls | grep -e {id} -e {name} | sort
         {rados} listomapkeys rbd_header.{id} | grep -v ^metadata_
         for key in size order features snap_seq; do {rados} getomapval rbd_header.{id} $key /dev/stdout | md5sum; done
         {rados} get rbd_id.{name} - | tail -c +5
         {rados} listomapkeys rbd_directory | grep -e {id} -e {name}
         {rados} get rbd_object_map.{id} - 2>/dev/null | md5sum || true"
    ));
    (info, objects.replace(&id, "ID").replace(&name, "NAME"))
}

#[test]
fn an_image_from_a_template_is_what_librbd_would_have_made() {
    let lab = Lab::new();
    let (driver, pool) = (lab.driver(), &lab.pool);
    lab.sh(&format!(
        "rbd pool init {pool}; rbd namespace create {pool}/ns; rbd config pool set {pool} rbd_default_order 20"
    ));
    let cases = [
        ("", &[][..], ""),
        ("", &[("imageFeatures", "layering"), ("objectSize", "65536")], "--image-feature layering --object-size 64K"),
        ("", &[("stripeUnit", "65536"), ("stripeCount", "2")], "--stripe-unit 64K --stripe-count 2"),
        ("ns", &[], ""),
    ];
    for (case, (namespace, parameters, options)) in cases.into_iter().enumerate() {
        let mut config = entry("east", &lab.cluster);
        config["rbd"]["radosNamespace"] = namespace.into();
        lab.write_config(&[config].into());
        // librbd creates the first image of the class, and the driver uses that image as the template for the second.
        let [_, id] =
            [1, 9].map(|size| driver.new_volume(lab.request(&format!("{case} {size}"), size * MIB, parameters)));
        let place = format!("{pool}/{namespace}").trim_end_matches('/').to_owned();
        let (ours, theirs) = (format!("{place}/{}", image_of(&id)), format!("{place}/by-librbd-{case}"));
        lab.sh(&format!("rbd create --size 9M {options} {theirs}"));
        let rados = format!("rados -p {pool} --namespace='{namespace}'");
        assert_eq!(describe_image(&lab, &rados, &ours), describe_image(&lab, &rados, &theirs), "case {case}");
        lab.sh(&format!("rbd bench --io-type write --io-total 64K {ours}; rbd resize --no-progress --size 12M {ours}; rbd rm --no-progress {ours}"));
    }
    assert_eq!(driver.times_at("create.from_template"), 3);

    lab.write_config(&[entry("east", &lab.cluster)].into());
    lab.sh(&format!("rbd config pool set {pool} rbd_default_order 21"));
    assert_eq!(lab.image_info(&driver.new_volume(lab.request("later", MIB, &[])))["order"], 21);
}

#[test]
fn an_image_from_a_template_never_takes_the_rbd_id_of_another_image() {
    let lab = Lab::new();
    let (driver, pool) = (lab.driver(), &lab.pool);
    let create = |name: &str| {
        let id = driver.new_volume(lab.request(name, MIB, &[]));
        lab.image_info(&id)["id"].as_str().unwrap().to_owned()
    };
    create("by librbd");
    let last = create("from the template");
    let (client, serial) = last.split_at(last.len() - 8);
    let taken = format!("{client}{:08x}", u32::from_str_radix(serial, 16).unwrap().wrapping_add(1));
    // librbd lets nobody choose an image's ID, so the objects of the other image are written directly.
    lab.sh(&format!(
        r"printf '\005\0\0\0other' | rados -p {pool} setomapval rbd_directory id_{taken}
          for object in header object_map; do echo theirs | rados -p {pool} put rbd_$object.{taken} -; done"
    ));

    let attempts = driver.times_at("create.from_template");
    let next = create("after the collision");
    assert_eq!(driver.times_at("create.from_template"), attempts + 1);
    assert!(next != taken && next != last && next.starts_with(client), "{next}");
    for object in ["header", "object_map"] {
        assert_eq!(lab.sh(&format!("rados -p {pool} get rbd_{object}.{taken} -")), "theirs");
    }
}

#[test]
fn a_listing_agrees_with_librbd() {
    let lab = Lab::new();
    let driver = lab.driver();
    in_parallel(70, |index| driver.new_volume(lab.request(&index.to_string(), (1 + index as i64) * MIB, &[])));
    let volumes =
        driver.call(ListVolumesRequest::default()).unwrap().entries.into_iter().map(|entry| entry.volume.unwrap());
    let lines: Vec<_> =
        volumes.map(|volume| format!("{} {}", image_of(&volume.volume_id), volume.capacity_bytes)).collect();
    assert_eq!(
        lines.join("\n"),
        lab.sh(&format!("rbd ls -l --format json {} | jq -r '.[] | \"\\(.image) \\(.size)\"'", lab.pool))
    );
}

#[test]
fn a_delete_finds_the_same_obstacles_as_librbd_without_opening_the_image() {
    let lab = Lab::new();
    let (driver, pool) = (lab.driver(), &lab.pool);
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let spec = lab.spec(&id);
    let holder = lab.cluster.hold(&spec);
    assert_refused(driver.delete(&id), Code::FailedPrecondition, "in use");
    drop(holder);
    lab.sh(&format!("rbd group create {pool}/g; rbd mirror pool enable {pool} image"));
    for (change, undo, words) in [
        (format!("group image add {pool}/g {spec}"), format!("group image remove {pool}/g {spec}"), "RBD group"),
        (format!("snap create --no-progress {spec}@s"), format!("snap rm --no-progress {spec}@s"), "did not make"),
        (
            format!(
                "feature enable {spec} journaling; rbd mirror image enable {spec} journal; rbd mirror image demote {spec}"
            ),
            format!("mirror image promote {spec}; rbd mirror image disable {spec}"),
            "secondary",
        ),
    ] {
        lab.sh(&format!("rbd {change}"));
        assert_refused(driver.delete(&id), Code::FailedPrecondition, words);
        lab.sh(&format!("rbd {undo}"));
    }
    // A new secondary image has no snapshot yet. Only its entry in `rbd_mirroring` shows that it is mirrored.
    let [mirrored, listed] = ["mirrored", "listed"].map(|name| driver.new_volume(lab.request(name, MIB, &[])));
    let [from, to] = [&mirrored, &listed].map(|id| lab.image_info(id)["id"].take());
    lab.sh(&format!(
        "rbd mirror image enable {} snapshot; rados -p {pool} getomapval rbd_mirroring image_{from} {1:?}
         rados -p {pool} setomapval rbd_mirroring image_{to} <{1:?}",
        lab.spec(&mirrored),
        lab.path("entry")
    ));
    assert_refused(driver.delete(&listed), Code::FailedPrecondition, "secondary");

    let opened = || driver.times_at("image.open");
    let before = opened();
    driver.delete(&id).unwrap();
    assert_eq!(opened(), before);
}

#[test]
fn a_trashed_image_is_what_librbd_would_have_left() {
    let lab = Lab::new();
    let (driver, pool) = (lab.driver(), &lab.pool);
    let [ours, theirs] = ["a", "b"].map(|name| driver.new_volume(lab.request(name, MIB, &[("retention", "1h")])));
    lab.mark(&ours, 7);
    driver.delete(&ours).unwrap();
    lab.sh(&format!("rbd trash move --expires-at '+1 hour' {}", lab.spec(&theirs)));
    let entries: Vec<Value> =
        serde_json::from_str(&lab.sh(&format!("rbd trash ls --long --format json {pool}"))).unwrap();
    let [ours_listed, theirs_listed] =
        [&ours, &theirs].map(|id| entries.iter().find(|entry| entry["name"] == image_of(id)).unwrap());
    let trash_id = ours_listed["id"].as_str().unwrap();
    for entry in [ours_listed, theirs_listed] {
        assert!(
            entry["source"] == "USER" && entry["status"].as_str().unwrap().starts_with("protected until"),
            "{entry}"
        );
    }
    // Compare the header of each trash entry, which has its version and length, and the entry's state.
    let frame = |entry: &Value| {
        lab.sh(&format!("rados -p {pool} getomapval rbd_trash id_{} /dev/stdout 2>/dev/null | od -An -v -tx1 -w1 | sed -n '1,7p;68p'", entry["id"]))
    };
    assert_eq!(frame(ours_listed), frame(theirs_listed));
    assert_eq!(
        lab.sh(&format!("rados -p {pool} listomapkeys rbd_directory; rados -p {pool} ls | grep rbd_id || true")),
        ""
    );
    lab.sh(&format!("rbd trash restore {pool}/{trash_id}"));
    assert_eq!(lab.first_byte(&ours), 7);
}

#[test]
fn a_create_takes_at_most_twelve_osd_operations() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver();
    let count = || lab.sh("ceph daemon osd.0 perf dump | jq .osd.op").parse::<u64>().unwrap();
    let create = |name: &str| {
        driver.new_volume(lab.request(
            name,
            GIB,
            &[("imageFeatures", "layering"), ("csi.storage.k8s.io/pvc/name", name)],
        ))
    };
    create("first");
    let before = count();
    (0..10).for_each(|index| _ = create(&index.to_string()));
    let operations = count() - before;
    assert!((10..=120).contains(&operations), "{operations} for 10");
}
