//! Tests of changed block tracking, which check the reported extents against the bytes of the snapshots.

use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::csi::*;
use crate::support::random_writes::{contents, write_randomly};
use crate::support::*;

const SIZE: i64 = 40 * MIB;

fn scan(driver: &Driver, base: Option<&str>, target: &str, starting_offset: i64) -> Answer<Vec<(usize, usize)>> {
    let (snapshot_id, max_results) = (target.to_owned(), 3);
    let messages = match base {
        None => {
            driver.call(GetMetadataAllocatedRequest { snapshot_id, starting_offset, max_results, ..Default::default() })
        }
        Some(base) => driver.call(GetMetadataDeltaRequest {
            base_snapshot_id: base.to_owned(),
            target_snapshot_id: snapshot_id,
            starting_offset,
            max_results,
            ..Default::default()
        }),
    }?;
    assert!(!messages.is_empty() && messages.iter().all(|(size, blocks)| *size >= SIZE && blocks.len() <= 3));
    let blocks = messages.into_iter().flat_map(|(_, blocks)| blocks);
    let extents: Vec<_> =
        blocks.map(|block| (block.byte_offset as usize, (block.byte_offset + block.size_bytes) as usize)).collect();
    assert!(extents.iter().all(|(start, end)| start < end) && extents.windows(2).all(|pair| pair[0].1 <= pair[1].0));
    Ok(extents)
}

#[track_caller]
fn assert_rebuilds(mut base: Vec<u8>, extents: &[(usize, usize)], target: &[u8]) {
    base.resize(target.len(), 0);
    extents.iter().for_each(|&(start, end)| base[start..end].copy_from_slice(&target[start..end]));
    assert!(base == target, "wrong from byte {:?} with {extents:?}", base.iter().zip(target).position(|(a, b)| a != b));
}

#[test]
fn a_base_snapshot_plus_the_reported_delta_equals_the_later_snapshot() {
    let lab = Lab::new();
    let driver = lab.driver();
    let layouts = [&[][..], &[("imageFeatures", "layering")], &[("stripeUnit", "65536"), ("stripeCount", "3")]];
    for (seed, parameters) in (0..).zip(layouts) {
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let mut id = driver.new_volume(lab.request(&format!("v{seed}"), SIZE, parameters));
        lab.fill(&id, SIZE / 2);
        for role in ["volume", "clone"] {
            let (mut model, mut base) = (contents(&lab, &id), driver.snapshot(&format!("{seed} {role}"), &id).unwrap());
            for round in 0..3 {
                let before = model.clone();
                if round == 2 {
                    model.resize(driver.expand(&id, model.len() as i64 + 5 * MIB).unwrap() as usize, 0);
                }
                write_randomly(&lab, &id, &mut model, &mut random);
                // The model is read back from the image, because librbd may skip a discard that covers only part of an
                // object.
                model = contents(&lab, &id);
                let target = driver.snapshot(&format!("{seed} {role} {round}"), &id).unwrap();
                println!("seed {seed}, {role}, round {round}");
                let delta = scan(&driver, Some(&base), &target, 0).unwrap();
                assert!(before != model && delta.iter().map(|(start, end)| end - start).sum::<usize>() < model.len());
                assert_rebuilds(before, &delta, &model);
                assert_rebuilds(Vec::new(), &scan(&driver, None, &target, 0).unwrap(), &model);

                let middle = delta[0].0 + 1;
                let resumed = scan(&driver, Some(&base), &target, middle as i64).unwrap();
                assert_eq!(resumed, [&[(middle, delta[0].1)], &delta[1..]].concat());
                base = target;
            }
            id = driver.new_volume(lab.copy_request(&format!("{seed} {role}"), 0, &base));
        }
    }
}

#[test]
fn block_metadata_is_served_for_group_members_and_deleted_volumes_and_bad_requests_are_refused() {
    let lab = Lab::new();
    let (driver, mut random) = (lab.driver(), TestRng::from_seed(RngAlgorithm::ChaCha, &[9; 32]));
    let [id, other] = ["v", "other"].map(|name| driver.new_volume(lab.request(name, SIZE, &[])));
    lab.fill(&id, 8 * MIB);
    let (before, group) = (contents(&lab, &id), driver.group_snapshot("g", std::slice::from_ref(&id)).unwrap());
    write_randomly(&lab, &id, &mut before.clone(), &mut random);
    let (after, base, target) = (contents(&lab, &id), member_of(&group, &id), driver.snapshot("s", &id).unwrap());
    driver.delete(&id).unwrap();
    assert_rebuilds(before, &scan(&driver, Some(base), &target, 0).unwrap(), &after);

    assert_eq!(scan(&driver, None, &target, SIZE).unwrap(), []);
    assert_refused(scan(&driver, None, &target, SIZE + 1), Code::OutOfRange, "starting_offset");
    assert_refused(scan(&driver, None, &target, -1), Code::OutOfRange, "starting_offset");
    assert_refused(scan(&driver, Some(&target), base, 0), Code::InvalidArgument, "later");
    assert_refused(
        scan(&driver, Some(&driver.snapshot("o", &other).unwrap()), &target, 0),
        Code::InvalidArgument,
        "one volume",
    );
    assert_refused(scan(&driver, None, &target[..30], 0), Code::InvalidArgument, "damaged");
}

#[test]
fn deltas_work_between_snapshots_of_ceph_csi_and_of_this_driver() {
    let lab = Lab::new();
    let (driver, old) = (lab.driver(), CephCsi::best(&lab));
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[5; 32]);
    let volume = old.volume("v", SIZE, &[], None);
    lab.fill(&volume.image, 24 * MIB);
    let (mut model, mut taken) = (contents(&lab, &volume.image), Vec::new());
    for name in ["first", "second", "ours"] {
        write_randomly(&lab, &volume.image, &mut model, &mut random);
        let id =
            if name == "ours" { driver.snapshot(name, &volume.id).unwrap() } else { old.snapshot(name, &volume).id };
        taken.push((id, model.clone()));
        lab.sh(&format!("rbd snap create --no-progress {}@at-{name}", lab.spec(&volume.image)));
    }
    let check = |base: usize, target: usize| {
        let extents = scan(&driver, Some(&taken[base].0), &taken[target].0, 0).unwrap();
        assert_rebuilds(taken[base].1.clone(), &extents, &taken[target].1);
        extents.iter().map(|(start, end)| end - start).sum::<usize>()
    };
    let changed = [check(0, 1), check(1, 2)];
    let is_exact = shell("grep -c rbd_diff_iterate3 $(ldd $(which rbd) | grep -o '/.*librbd\\S*') || true") != "0";
    let spec = lab.spec(&volume.image);
    let by_rbd = |base: &str, target: &str| -> usize {
        let diff = format!("rbd diff --format json --from-snap at-{base} {spec}@at-{target}");
        lab.sh(&format!("{diff} | jq 'map(.length) | add'")).parse().unwrap()
    };
    if is_exact {
        assert_eq!(changed, [by_rbd("first", "second"), by_rbd("second", "ours")]);
    }
    lab.sh(&format!("for name in first second ours; do rbd snap rm --no-progress {spec}@at-$name; done"));
    assert_refused(scan(&driver, Some(&taken[1].0), &taken[0].0, 0), Code::InvalidArgument, "later");

    lab.sh(&format!("rbd flatten --no-progress {}/csi-snap-{}", lab.pool, &taken[0].0[taken[0].0.len() - 36..]));
    driver.delete(&volume.id).unwrap();
    check(0, 1);
    check(1, 2);
}
