//! Scenarios for raw block volumes.

use std::fs;

use crate::support::*;

pub fn a_raw_block_volume_is_written_expanded_and_read_back(lab: &Lab) {
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeMultiWriter));
    let id = driver.new_volume(lab.request("v", 16 * MIB, &[]));
    driver.bring_up(&id, &spot, &raw);
    driver.bring_up(&id, &spot, &raw);
    write_device(&spot.target, MIB, &pattern(1)).unwrap();

    let reader = spot.sibling("reader");
    driver.publish(&id, &reader, &raw, true).unwrap();
    driver.publish(&id, &reader, &raw, true).unwrap();
    assert!(read_device(&reader.target, MIB, pattern(1).len()) == pattern(1));
    assert!(write_device(&reader.target, 0, b"x").is_err());
    assert_refused(driver.publish(&id, &reader, &raw, false), Code::AlreadyExists, "other flags");
    assert_refused(driver.stage(&id, &spot, &filesystem("")), Code::AlreadyExists, "raw block");

    assert_eq!(driver.expand(&id, 48 * MIB).unwrap(), 48 * MIB);
    assert_eq!(driver.node_expand(&id, &spot.target, 48 * MIB).unwrap(), 48 * MIB);
    assert_eq!([driver.total_bytes(&id, &spot), driver.total_bytes(&id, &reader)], [48 * MIB; 2]);
    write_device(&spot.target, 47 * MIB, &pattern(2)).unwrap();

    driver.unpublish(&id, &spot).unwrap();
    assert_refused(driver.unstage(&id, &spot), Code::FailedPrecondition, "still published");
    driver.take_down(&id, &reader);

    let dump = lab.path("dump");
    lab.sh(&format!("rbd export --no-progress {} {}", lab.spec(&id), dump.display()));
    let mut expected = vec![0; 48 << 20];
    expected[1 << 20..][..pattern(1).len()].copy_from_slice(&pattern(1));
    expected[47 << 20..][..pattern(2).len()].copy_from_slice(&pattern(2));
    assert!(fs::read(dump).unwrap() == expected, "the image is not exactly what was written");
    driver.delete(&id).unwrap();
}

pub fn a_raw_block_volume_is_shared_between_nodes(lab: &Lab) {
    let (nodes, spots, shared) =
        ([lab.driver(), lab.driver()], [lab.spot("a"), lab.spot("b")], block(Mode::MultiNodeMultiWriter));
    let parameters = [("imageFeatures", "layering"), ("mapOptions", "krbd:noshare")];
    let id = nodes[0].new_volume(csi::CreateVolumeRequest {
        volume_capabilities: vec![shared.clone()],
        ..lab.request("v", 16 * MIB, &parameters)
    });
    in_parallel(2, |node| nodes[node].bring_up(&id, &spots[node], &shared));

    for (seed, (writer, reader)) in (1..).zip([(0, 1), (1, 0), (0, 1)]) {
        write_device(&spots[writer].target, 0, &pattern(seed)).unwrap();
        assert!(read_device(&spots[reader].target, 0, pattern(seed).len()) == pattern(seed));
    }
    nodes[0].take_down(&id, &spots[0]);
    assert!(read_device(&spots[1].target, 0, pattern(3).len()) == pattern(3));
    nodes[1].take_down(&id, &spots[1]);
    nodes[0].delete(&id).unwrap();
}
