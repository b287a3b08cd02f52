//! A clone or a restored volume gets the object size and the striping of its own class.

use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::csi::CreateVolumeRequest;
use crate::support::random_writes::{contents, write_randomly};
use crate::support::*;

const SIZE: i64 = 16 * MIB;

type Parameters<'a> = &'a [(&'a str, &'a str)];

/// `expected` is the object size, the stripe unit and the stripe count.
fn assert_clones_have_layout(parent_class: Parameters<'_>, clone_class: Parameters<'_>, expected: [i64; 3]) {
    let lab = Lab::new();
    let driver = lab.driver();
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[5; 32]);
    let parent = driver.new_volume(lab.request("parent", SIZE, parent_class));
    let mut parent_bytes = vec![0; SIZE as usize];
    write_randomly(&lab, &parent, &mut parent_bytes, &mut random);
    let snapshot = driver.snapshot("snapshot", &parent).unwrap();

    for (name, source) in [("restored", &snapshot), ("cloned", &parent)] {
        let parameters = lab.request("", 0, clone_class).parameters;
        let clone = driver.new_volume(CreateVolumeRequest { parameters, ..lab.copy_request(name, 0, source) });
        let info = lab.image_info(&clone);
        let object_size = info["object_size"].as_i64().unwrap();
        let stripe_unit = info["stripe_unit"].as_i64().unwrap_or(object_size);
        let stripe_count = info["stripe_count"].as_i64().unwrap_or(1);
        assert_eq!([object_size, stripe_unit, stripe_count], expected, "{name}");

        let mut bytes = parent_bytes.clone();
        assert!(contents(&lab, &clone) == bytes, "{name} differs from its source");
        write_randomly(&lab, &clone, &mut bytes, &mut random);
        lab.ask_until_done(&["flatten", &clone]);
        assert!(contents(&lab, &clone) == bytes, "{name} has lost data in writes or in the flatten");
    }
}

#[test]
fn a_clone_can_have_smaller_objects_than_its_parent() {
    assert_clones_have_layout(&[], &[("objectSize", "1048576")], [MIB, MIB, 1]);
}

#[test]
fn a_clone_with_larger_objects_than_its_parent_is_not_striped() {
    assert_clones_have_layout(&[], &[("objectSize", "8388608")], [8 * MIB, 8 * MIB, 1]);
}

#[test]
fn a_class_that_sets_only_the_object_size_does_not_inherit_striping() {
    let striped = [("stripeUnit", "65536"), ("stripeCount", "4")];
    assert_clones_have_layout(&striped, &[("objectSize", "2097152")], [2 * MIB, 2 * MIB, 1]);
}

#[test]
fn a_clone_can_have_a_stripe_unit_that_is_larger_than_the_objects_of_its_parent() {
    let striped = [("stripeUnit", "2097152"), ("stripeCount", "2")];
    assert_clones_have_layout(&[("objectSize", "1048576")], &striped, [4 * MIB, 2 * MIB, 2]);
}

#[test]
fn a_class_that_sets_no_layout_keeps_the_layout_of_the_parent() {
    let striped = [("objectSize", "1048576"), ("stripeUnit", "65536"), ("stripeCount", "4")];
    assert_clones_have_layout(&striped, &[], [MIB, 65536, 4]);
}
