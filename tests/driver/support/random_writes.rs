//! Makes random writes to an image, and keeps a copy of the expected bytes in memory.

use std::fs;

use proptest::prelude::Rng;
use proptest::test_runner::TestRng;

use super::Lab;

/// Makes random writes and discards through `rbd import-diff`, and applies the same changes to `model`.
pub fn write_randomly(lab: &Lab, id: &str, model: &mut [u8], random: &mut TestRng) {
    let mut diff = b"rbd diff v1\n".to_vec();
    for _ in 0..12 {
        let choice = random.next_u64() as usize;
        let (unit, most) = if choice.is_multiple_of(4) { (4 << 20, 1) } else { (512, 600) };
        let offset = random.next_u64() as usize % (model.len() / unit) * unit;
        let length = ((1 + random.next_u64() as usize % most) * unit).min(model.len() - offset);
        let (is_discard, bytes) = (choice.is_multiple_of(3), &mut model[offset..offset + length]);
        bytes.fill(if is_discard { 0 } else { choice as u8 | 1 });
        diff.extend(
            [&[if is_discard { b'z' } else { b'w' }][..], &offset.to_le_bytes(), &length.to_le_bytes()].concat(),
        );
        diff.extend(if is_discard { &[][..] } else { bytes });
    }
    diff.push(b'e');
    fs::write(lab.path("diff"), diff).unwrap();
    lab.sh(&format!(
        "rbd import-diff --no-progress --rbd-concurrent-management-ops 1 {:?} {}",
        lab.path("diff"),
        lab.spec(id)
    ));
}

pub fn contents(lab: &Lab, id: &str) -> Vec<u8> {
    lab.sh(&format!("rbd export --no-progress {} - >{:?}", lab.spec(id), lab.path("dump")));
    fs::read(lab.path("dump")).unwrap()
}
