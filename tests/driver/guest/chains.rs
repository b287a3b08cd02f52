//! Tests of krbd with chains of clones that are long or are being flattened.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

#[test]
#[ignore = "slow; --thorough runs it"]
fn krbd_maps_the_last_clone_of_a_chain_that_is_longer_than_the_kernel_limit() {
    let lab = Lab::on(Cluster::main(), "rbd");
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    let mut id = driver.new_volume(lab.request("0", 4 * MIB, &[]));
    driver.bring_up(&id, &spot, &raw);
    write_device(&spot.target, 0, &pattern(1)).unwrap();
    driver.take_down(&id, &spot);
    for link in 1..=18 {
        id = retry(|| driver.create(lab.copy_request(&link.to_string(), 0, &id))).volume_id;
    }
    driver.bring_up(&id, &spot, &raw);
    assert!(read_device(&spot.target, 0, pattern(1).len()) == pattern(1));
    driver.take_down(&id, &spot);
}

#[test]
/// The kernel caches the object map of the writer's parent image. Flattening that parent makes the cached map stale.
fn a_writer_keeps_its_data_while_its_chain_is_flattened() {
    let lab = Lab::on(Cluster::main(), "rbd");
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    let golden = driver.new_volume(lab.request("golden", 64 * MIB, &[]));
    driver.bring_up(&golden, &spot, &raw);
    (0..16).for_each(|object| write_device(&spot.target, object * 4 * MIB, &pattern(object as u8)).unwrap());
    driver.take_down(&golden, &spot);
    let middle = driver.new_volume(lab.copy_request("middle", 0, &golden));
    let id = driver.new_volume(lab.copy_request("busy", 0, &middle));
    let strict = lab.driver_with(|command| _ = command.args(["--rbdsoftmaxclonedepth=1", "--rbdhardmaxclonedepth=1"]));
    driver.bring_up(&id, &spot, &raw);

    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let start = std::time::Instant::now();
            while !done.load(Ordering::Relaxed) && start.elapsed().as_secs() < 160 {
                write_device(&spot.target, MIB, &pattern(99)[..4096]).unwrap();
            }
        });
        retry(|| strict.create(lab.copy_request("deep", 0, &middle)));
        done.store(true, Ordering::Relaxed);
    });
    assert_eq!(lab.depth(&middle), 0);
    driver.delete(&golden).unwrap();
    eventually("the golden image is purged", || !lab.sh("rbd trash ls rbd").contains(image_of(&golden)));
    for object in 0..16 {
        assert!(read_device(&spot.target, object * 4 * MIB, pattern(0).len()) == pattern(object as u8));
    }
    assert!(read_device(&spot.target, MIB, 4096) == pattern(99)[..4096]);
    driver.take_down(&id, &spot);
}

#[test]
fn a_volume_that_is_mapped_exclusively_leaves_the_flatten_queue_and_stays_writable() {
    let lab = Lab::on(Cluster::main(), "rbd");
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let golden = driver.new_volume(lab.request("golden", 4 * MIB, &[]));
    let mut request = lab.copy_request("held", 0, &golden);
    request.parameters.insert("mapOptions".into(), "exclusive".into());
    let id = driver.new_volume(request);
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));

    let strict = lab.driver_with(|command| _ = command.args(["--rbdsoftmaxclonedepth=1", "--rbdhardmaxclonedepth=1"]));
    assert_refused(strict.create(lab.copy_request("deep", 0, &id)), Code::Aborted, "being flattened");
    let image = lab.image_info(&id)["id"].as_str().unwrap().to_owned();
    eventually("it has left the queue", || !lab.sh("rados -p rbd listxattr rbd_directory").contains(&image));
    write_device(&spot.target, 0, &pattern(1)).unwrap();
    driver.take_down(&id, &spot);
}
