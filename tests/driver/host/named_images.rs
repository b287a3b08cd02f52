//! A command acts on everything that the user has named, and on nothing else.

use std::fs;

use serde_json::{Value, json};

use super::hand_back::successor;
use crate::support::csi::*;
use crate::support::*;

fn images(lab: &Lab, pool: &str) -> String {
    lab.sh(&format!("rbd ls {pool}"))
}

/// Writes a list with a PV for each handle, and returns its path.
fn persistent_volumes(lab: &Lab, driver_name: &str, handles: &[&str]) -> String {
    let items = handles.iter().enumerate().map(|(index, handle)| {
        let spec = json!({"csi": {"driver": driver_name, "volumeHandle": handle}});
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("pv-{index}")}, "spec": spec})
    });
    fs::write(lab.path("objects"), json!({"items": Vec::from_iter(items)}).to_string()).unwrap();
    text(&lab.path("objects"))
}

fn driver_of_cluster(lab: &Lab, name: &str) -> Driver {
    lab.driver_with(|command| _ = command.args(["--setmetadata=true", "--clustername", name]))
}

#[test]
fn hand_back_takes_the_listed_volumes_that_carry_no_cluster_name() {
    let lab = Lab::new();
    let (driver, old) = (lab.driver(), CephCsi::imitation(&lab));
    let adopted = old.volume("adopted", MIB, &[], None);
    driver.snapshot("s", &adopted.id).unwrap();
    let [own, unlisted] = ["own", "unlisted"].map(|name| driver.new_volume(lab.request(name, MIB, &[])));
    let objects = persistent_volumes(&lab, "stateless.rbd.csi", &[&adopted.id, &own]);
    let command =
        ["--setmetadata=true", "--clustername=ours", "hand-back", "--secret=ceph/user", "--objects", &objects];
    // A second run prints the same replacement.
    for _ in 0..2 {
        let list = lab.ask(&[&command[..], &["--pool", &lab.pool]].concat());
        assert_eq!(list["items"].as_array().unwrap().len(), 1);
    }
    assert_eq!(lab.sh(&format!("rbd snap ls {}", lab.spec(&adopted.image))), "");
    driver.status(&unlisted);
}

#[test]
fn hand_back_names_each_listed_volume_that_it_has_not_examined() {
    let lab = Lab::new();
    let (driver, old, other_pool) = (lab.driver(), CephCsi::imitation(&lab), lab.new_pool("other"));
    let [adopted, untouched] = ["adopted", "untouched"].map(|name| old.volume(name, MIB, &[], None));
    driver.snapshot("s", &adopted.id).unwrap();
    let hand_back = |objects: &str, flags: &[&str]| {
        let (code, _, messages) = lab.operate(&[flags, &["--secret=ceph/user", "--objects", objects]].concat());
        assert!(code == 3 && messages.contains("pv-0") && !messages.contains("pv-1"), "{flags:?}: {messages}");
    };
    let objects = persistent_volumes(&lab, "stateless.rbd.csi", &[&adopted.id, &untouched.id]);
    hand_back(&objects, &["hand-back", "--pool", &other_pool]);
    lab.sh(&format!("rbd image-meta set {} csi.ceph.com/cluster/name theirs", lab.spec(&adopted.image)));
    hand_back(&objects, &["--clustername=ours", "hand-back", "--pool", &lab.pool]);

    // The command has not been given the driver's name.
    let own = driver.new_volume(lab.request("own", MIB, &[]));
    hand_back(&persistent_volumes(&lab, "rbd.csi.ceph.com", &[&own]), &["hand-back", "--pool", &other_pool]);
}

#[test]
fn checks_say_so_when_a_listed_volume_is_left_out_for_its_cluster_name() {
    let lab = Lab::new();
    let id = driver_of_cluster(&lab, "theirs").new_volume(lab.request("v", MIB, &[]));
    let objects = persistent_volumes(&lab, "stateless.rbd.csi", &[&id]);
    for check in ["doctor", "takeover-check"] {
        let (_, out, messages) = lab.operate(&["--clustername=ours", check, "--pool", &lab.pool, "--pvs", &objects]);
        let is_named = out.lines().any(|line| line.contains("PV pv-0") && line.contains("\"theirs\""));
        assert!(is_named, "{check}: {out}{messages}");
    }
}

#[test]
fn move_warns_before_it_closes_the_way_back_to_ceph_csi() {
    const WARNING: &str = "cannot be handed back";
    let lab = Lab::new();
    let [new, data] = ["new", "data"].map(|name| lab.new_pool(name));
    let theirs = CephCsi::imitation(&lab).volume("theirs", MIB, &[], None);
    let own = lab.driver().new_volume(lab.request("own", MIB, &[]));
    for harmless in [["move", &own, "--pool", &new], ["move", &theirs.id, "--data-pool", &data]] {
        let (code, out, messages) = lab.operate(&[&harmless[..], &["--dry-run"]].concat());
        assert!(code == 0 && !out.contains(WARNING) && !messages.contains(WARNING), "{out}{messages}");
    }
    for command in [&["move", &theirs.id, "--pool", &new][..], &["move", "--from-pool", &lab.pool, "--pool", &new]] {
        assert!(lab.ask(&[command, &["--dry-run"]].concat()).to_string().contains(WARNING));
        let mut mover = lab.start(command, &[("RBD_CSI_KILL_AT", "1")]);
        assert!(mover.is_interrupted());
        let (_, _, messages) = mover.finish();
        assert!(messages.contains(WARNING) && images(&lab, &new).is_empty(), "{messages}");
    }
}

#[test]
fn what_ceph_csi_made_can_be_handed_back_after_a_move_back() {
    let lab = Lab::alone(&["mgr"]);
    let (old, new) = (CephCsi::best(&lab), lab.new_pool("new"));
    let volume = old.volume("db", MIB, &[("volumeNamePrefix", "custom-")], None);
    lab.mark(&volume.image, 1);
    let snapshot = old.snapshot("monday", &volume);
    old.stop();
    // The image IDs change with a move, so they are compared with the images.
    let journal = || {
        let mut values = Vec::new();
        for (kind, made, keys) in
            [("volume", &volume, "volname imagename"), ("snap", &snapshot, "snapname imagename source")]
        {
            let object = format!("csi.{kind}.{}", made.uuid());
            let read = |key: &str| lab.sh(&format!("rados -p rbd getomapval {object} csi.{key} -"));
            assert_eq!(Value::from(read("imageid")), lab.image_info(&made.image)["id"]);
            values.extend(keys.split(' ').map(read));
            values.push(lab.sh(&format!("rados -p rbd listomapvals csi.{kind}s.{}", lab.instance)));
        }
        values
    };
    let (before, hand_back) = (journal(), ["hand-back", "--secret=ceph/user"]);

    lab.ask_until_done(&["move", &volume.id, "--pool", &new]);
    lab.assert_fails(&hand_back, 3, "move it back");
    lab.ask_until_done(&["move", &volume.id, "--pool=rbd"]);
    lab.ask(&[&hand_back[..], &["--dry-run"]].concat());
    lab.ask(&hand_back);
    assert_eq!(journal(), before);

    let next = successor(&lab);
    let requests = CephCsi::imitation(&lab);
    let restored = next.create(requests.request("restored", MIB, &[], Some(&snapshot))).unwrap();
    assert_eq!(lab.first_byte(&restored.volume_context["imageName"]), 1);
    for volume_id in [restored.volume_id, volume.id.clone()] {
        retry(|| next.call(DeleteVolumeRequest { volume_id: volume_id.clone(), secrets: requests.secrets() }));
    }
    assert!(!images(&lab, "rbd").contains(&volume.image));
}
