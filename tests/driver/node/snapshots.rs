//! Scenarios that snapshot, clone and restore volumes that are in use.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::support::csi::CreateVolumeRequest;
use crate::support::*;

pub fn clones_and_restores_of_a_mounted_filesystem_can_be_mounted_beside_it(lab: &Lab) {
    let (driver, spot) = (lab.driver_with(|command| _ = command.arg("--nodeid=here")), lab.spot("source"));
    for (fs_type, size) in [("xfs", 300 * MIB), ("ext4", 64 * MIB)] {
        let (writing, reading) = (filesystem(fs_type), mounted(Mode::MultiNodeReaderOnly, fs_type, &[]));
        let name = |role| format!("{fs_type} {role}");
        let source = driver.new_volume(lab.request(&name("source"), size, &[]));
        driver.bring_up(&source, &spot, &writing);
        assert_eq!(driver.status(&source).published_node_ids, ["here"]);
        write_file(spot.file(), 1);
        let snapshot = driver.snapshot(&name("snapshot"), &source).unwrap();
        write_file(spot.file(), 2);

        let read_only = CreateVolumeRequest {
            volume_capabilities: vec![reading.clone()],
            ..lab.copy_request(&name("reader"), size, &snapshot)
        };
        let copies = [
            (
                driver.new_volume(lab.copy_request(&name("larger"), 3 * size, &snapshot)),
                lab.spot("larger"),
                &writing,
                1,
            ),
            (driver.new_volume(lab.copy_request(&name("clone"), size, &source)), lab.spot("clone"), &writing, 2),
            (driver.new_volume(read_only), lab.spot("reader"), &reading, 1),
        ];
        for (id, spot, capability, seed) in &copies {
            driver.bring_up(id, spot, capability);
            assert_file(spot.file(), *seed);
        }
        assert!(driver.total_bytes(&copies[0].0, &copies[0].1) > size * 5 / 2);
        write_file(copies[1].1.file(), 3);
        assert_file(spot.file(), 2);
        copies.iter().for_each(|(id, spot, ..)| driver.take_down(id, spot));
        driver.take_down(&source, &spot);
        assert!(driver.status(&source).published_node_ids.is_empty());
    }
}

/// A writer writes 1 to volume A and then to volume B, then 2 to both, and so on. At any instant, A is therefore equal
/// to B or one ahead of B.
pub fn a_group_snapshot_captures_all_volumes_at_the_same_instant(lab: &Lab) {
    let (driver, raw, spots) = (lab.driver(), block(Mode::SingleNodeWriter), [lab.spot("a"), lab.spot("b")]);
    let ids = ["a", "b"].map(|name| driver.new_volume(lab.request(name, 4 * MIB, &[])));
    ids.iter().zip(&spots).for_each(|(id, spot)| driver.bring_up(id, spot, &raw));

    let (written, done) = (AtomicU64::new(0), AtomicBool::new(false));
    let groups = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for count in (1_u64..).take_while(|_| !done.load(Ordering::Relaxed)) {
                spots.iter().for_each(|spot| write_device(&spot.target, 0, &count.to_le_bytes().repeat(512)).unwrap());
                written.store(count, Ordering::Relaxed);
            }
        });
        let groups = [0, 1, 2].map(|round| {
            let before = written.load(Ordering::Relaxed);
            eventually("the writer goes on", || written.load(Ordering::Relaxed) > before + 3 || writer.is_finished());
            (before, driver.group_snapshot(&format!("g{round}"), &ids))
        });
        done.store(true, Ordering::Relaxed);
        groups
    });

    for (before, group) in groups {
        let group = group.unwrap();
        let [a, b] = [0, 1].map(|index| {
            let id =
                driver.new_volume(lab.copy_request(&format!("{before} {index}"), 0, member_of(&group, &ids[index])));
            let spot = lab.spot("restored");
            driver.bring_up(&id, &spot, &raw);
            let count = u64::from_le_bytes(read_device(&spot.target, 0, 4096)[..8].try_into().unwrap());
            driver.take_down(&id, &spot);
            count
        });
        assert!(b > before && (a == b || a == b + 1), "A is at {a} and B at {b}");
    }
    ids.iter().zip(&spots).for_each(|(id, spot)| driver.take_down(id, spot));
}

/// Takes a volume through create, stage, snapshot, expand, restore and delete. The scenario is short, so that it can
/// run for each combination of client and Ceph release.
pub fn a_whole_lifecycle_of_a_volume_works_from_create_to_delete(lab: &Lab) {
    lab.write_kms(&serde_json::json!({}));
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let with_key = if lab.mounter == "rbd" { &encrypted("default")[..] } else { &[] };
    for (fs_type, size, parameters) in [("xfs", 300 * MIB, &[][..]), ("ext4", 32 * MIB, with_key)] {
        let (capability, request) = (filesystem(fs_type), lab.request(fs_type, size, parameters));
        let id = driver.new_volume(request.clone());
        driver.bring_up(&id, &spot, &capability);
        write_file(spot.file(), 1);
        let snapshot = driver.snapshot(fs_type, &id).unwrap();
        write_file(spot.file(), 2);
        driver.expand(&id, 2 * size).and(driver.node_expand(&id, &spot.target, 2 * size)).unwrap();
        assert!(driver.total_bytes(&id, &spot) > size * 3 / 2);
        assert_file(spot.file(), 2);
        driver.take_down(&id, &spot);
        driver.delete(&id).unwrap();

        let restore = lab.copy_request(&format!("{fs_type} restored"), size, &snapshot);
        let restored = driver.new_volume(CreateVolumeRequest { parameters: request.parameters, ..restore });
        driver.bring_up(&restored, &spot, &capability);
        assert_file(spot.file(), 1);
        driver.take_down(&restored, &spot);
        driver.delete_snapshot(&snapshot).and(driver.delete(&restored)).unwrap();
        let listing = format!("rbd ls {0}; rbd trash ls {0}", lab.pool);
        eventually("both are purged", || {
            let left = lab.sh(&listing);
            [&id, &restored].iter().all(|id| !left.contains(image_of(id)))
        });
    }
}
