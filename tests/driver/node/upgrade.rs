//! What the last release has staged goes on under this one.

use serde_json::json;

use crate::support::*;

pub fn staged_volumes_outlive_an_upgrade(lab: &Lab) {
    let old = Release::V0_1.driver(lab, &["--nodeid=a"]);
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
    assert_eq!([new.trouble(&files, &mounted), new.trouble(&disk, &mapped)], [None, None]);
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
