//! Tests of moving a volume while a workload writes to it through krbd.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::support::*;

const SIZE: i64 = 24 * MIB;

fn under_a_writer(features: &str, object_size: &str) {
    let lab = Lab::on(Cluster::main(), "rbd");
    let (driver, new, spot, raw) = (lab.driver(), lab.new_pool("new"), lab.spot("a"), block(Mode::SingleNodeWriter));
    let id = driver.new_volume(lab.request("v", SIZE, &[("imageFeatures", features), ("objectSize", object_size)]));
    driver.bring_up(&id, &spot, &raw);
    let (is_done, slots) = (AtomicBool::new(false), SIZE as usize / pattern(0).len());
    let (model, mut mover) = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut model = vec![0; SIZE as usize];
            let mut write = |count: usize| {
                let (bytes, slot) = (pattern(count as u8), count * 37 % slots);
                write_device(&spot.target, (slot * bytes.len()) as i64, &bytes).unwrap();
                model[slot * bytes.len()..][..bytes.len()].copy_from_slice(&bytes);
                std::thread::sleep(std::time::Duration::from_millis(50));
            };
            let written = (0..).take_while(|_| !is_done.load(Ordering::Relaxed)).map(&mut write).count();
            (written..written + 5).for_each(write);
            model
        });
        let mut mover = lab.start(&["move", &id, "--pool", &new, "--wait"], &[]);
        let waits = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| mover.await_point("move.waits")));
        is_done.store(true, Ordering::Relaxed);
        waits.unwrap();
        (writer.join().unwrap(), mover)
    });
    driver.take_down(&id, &spot);
    retry(|| driver.stage(&id, &spot, &raw));
    assert!(read_device(spot.staging.join(&id), 0, SIZE as usize) == model);
    assert_eq!((mover.finish().0, driver.spec_of(&id)), (Some(0), format!("{new}/{}", image_of(&id))));
    driver.take_down(&id, &spot);
}

#[test]
fn a_move_loses_no_write_of_krbd_without_an_object_map() {
    under_a_writer("layering", "1048576");
}

#[test]
fn a_move_loses_no_write_of_krbd_with_fast_diff() {
    under_a_writer("layering,exclusive-lock,object-map,fast-diff", "32768");
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn an_encrypted_filesystem_is_reverted_and_moved() {
    let lab = Lab::on(Cluster::main(), "rbd");
    lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}}));
    let (driver, new, spot, ext4) = (lab.driver(), lab.new_pool("new"), lab.spot("a"), filesystem("ext4"));
    let id = driver.new_volume(lab.request("v", 32 * MIB, &encrypted("m")));
    driver.snapshot("blank", &id).unwrap();
    driver.bring_up(&id, &spot, &ext4);
    write_file(spot.file(), 1);
    driver.snapshot("first", &id).unwrap();
    driver.rotate(&id).unwrap();
    write_file(spot.file(), 2);
    driver.take_down(&id, &spot);
    driver.expand(&id, 64 * MIB).unwrap();
    lab.ask(&["move", &id, "--pool", &new]);

    let undo = lab.ask(&["revert", &id, "--to=blank"])["undo"].take();
    driver.bring_up(&id, &spot, &ext4);
    assert!(!spot.file().exists());
    driver.take_down(&id, &spot);
    for (snapshot, seed) in [("first", 1), (undo.as_str().unwrap(), 2)] {
        lab.ask(&["revert", &id, "--to", snapshot]);
        driver.bring_up(&id, &spot, &ext4);
        assert_file(spot.file(), seed);
        assert!(driver.total_bytes(&id, &spot) > 48 * MIB);
        driver.take_down(&id, &spot);
    }
}
