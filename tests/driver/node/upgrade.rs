//! Volumes that an earlier release has staged keep working under this version, and the last release can run beside this
//! version.

use serde_json::json;

use crate::support::csi::NodeStageVolumeRequest;
use crate::support::*;

pub fn volumes_staged_by_0_1_outlive_an_upgrade(lab: &Lab) {
    staged_volumes_outlive_an_upgrade(lab, Release::V0_1);
}

pub fn volumes_staged_by_0_2_outlive_an_upgrade(lab: &Lab) {
    staged_volumes_outlive_an_upgrade(lab, Release::V0_2);
}

fn staged_volumes_outlive_an_upgrade(lab: &Lab, release: Release) {
    let old = release.driver(lab, &["--nodeid=a"]);
    lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}}));
    let (raw, ext4) = (block(Mode::SingleNodeWriter), filesystem("ext4"));
    // Only the guest has dm-crypt.
    let class = if in_guest() { &encrypted("m")[..] } else { &[] };
    let [files, disk] =
        [("files", class), ("disk", &[])].map(|(name, class)| old.new_volume(lab.request(name, 16 * MIB, class)));
    let [mounted, mapped, elsewhere] = ["files", "disk", "elsewhere"].map(|name| lab.spot(name));
    old.bring_up(&files, &mounted, &ext4);
    old.bring_up(&disk, &mapped, &raw);
    write_file(mounted.file(), 1);
    write_device(&mapped.target, 0, &pattern(2)).unwrap();
    drop(old);

    let [new, other] = ["a", "b"].map(|name| lab.driver_with(|command| _ = command.args(["--nodeid", name])));
    new.bring_up(&files, &mounted, &ext4);
    assert_eq!([new.abnormal_condition(&files, &mounted), new.abnormal_condition(&disk, &mapped)], [None, None]);
    eventually("the raw volume's client can be fenced", || {
        let notes = lab.sh(&format!("rbd image-meta get {} .rbd-csi/nodes", lab.spec(&disk)));
        lab.mounter == "rbd-fuse" || notes.contains(r#""fenceable":true"#) || notes.contains("maintained")
    });
    assert_refused(other.stage(&disk, &elsewhere, &raw), Code::FailedPrecondition, "(node a)");
    assert_refused(other.delete(&files), Code::FailedPrecondition, "in use");
    new.expand(&disk, 32 * MIB).and(new.node_expand(&disk, &mapped.target, 32 * MIB)).unwrap();
    write_device(&mapped.target, 24 * MIB, &pattern(3)).unwrap();
    new.take_down(&files, &mounted);
    new.take_down(&disk, &mapped);

    other.bring_up(&files, &mounted, &ext4);
    other.bring_up(&disk, &mapped, &raw);
    assert_file(mounted.file(), 1);
    for (offset, seed) in [(0, 2), (24 * MIB, 3)] {
        assert!(read_device(&mapped.target, offset, pattern(seed).len()) == pattern(seed));
    }
    for (id, spot) in [(files, mounted), (disk, mapped)] {
        other.take_down(&id, &spot);
        other.delete(&id).unwrap();
    }
}

pub fn the_old_controller_works_with_old_and_new_node_plugins(lab: &Lab) {
    serve_nodes_of_both_versions(lab, &Release::LAST.driver(lab, &["--enable-fencing"]));
}

pub fn the_new_controller_works_with_old_and_new_node_plugins(lab: &Lab) {
    serve_nodes_of_both_versions(lab, &lab.node("controller"));
}

/// A workload goes from an old node to a new node and back. Each node reads what the nodes before it have written.
fn serve_nodes_of_both_versions(lab: &Lab, controller: &Driver) {
    lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}}));
    // Only the guest has dm-crypt.
    let class = if in_guest() { &encrypted("m")[..] } else { &[] };
    let (old, new) = (Release::LAST.driver(lab, &["--enable-fencing", "--nodeid=old"]), lab.node("new"));
    let (id, ext4) = (controller.new_volume(lab.request("v", 16 * MIB, class)), filesystem("ext4"));
    let mut size = 16 * MIB;
    for (visit, (name, node, other)) in (0..).zip([("old", &old, "new"), ("new", &new, "old"), ("old", &old, "new")]) {
        let (spot, publish_context) = (lab.spot(name), controller.attach(&id, name, &ext4).unwrap());
        node.call(NodeStageVolumeRequest { publish_context, ..stage_request(&id, &spot, &ext4) }).unwrap();
        node.publish(&id, &spot, &ext4, false).unwrap();
        for earlier in 0..visit {
            assert_file(spot.target.join(earlier.to_string()), earlier);
        }
        write_file(spot.target.join(visit.to_string()), visit);
        assert_refused(controller.attach(&id, other, &ext4), Code::FailedPrecondition, &format!("node {name}"));
        assert_refused(controller.delete(&id), Code::FailedPrecondition, name);
        controller.delete_snapshot(&controller.snapshot(&format!("s{visit}"), &id).unwrap()).unwrap();
        node.take_down(&id, &spot);
        controller.detach(&id, name).unwrap();
        size += 8 * MIB;
        assert_eq!(controller.expand(&id, size).unwrap(), size);
    }
    controller.delete(&id).unwrap();
}
