//! Gives one input to every parser. None may panic, and what has a spelling must keep it.

use crate::host::filesystem::{Filesystem, MkfsOptions, Superblock};
use crate::host::luks;
use crate::host::mapping::{DaemonSpec, Label, MapOptions, UnmapOptions};
use crate::host::mount::{MountOptions, MountTable};
use crate::id::{GroupId, GroupSnapshotId, ImageName, SnapshotRef, VolumeRef};
use crate::monitoring::ListenAddress;
use crate::node::NodePath;
use crate::operations::PageRequest;
use crate::params::{Class, Context, GroupClass, Limits, ReplicationClass, SnapshotClass, Strings};
use crate::store::Record;

#[cfg(all(feature = "fuzz", not(test)))]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| parse_all(bytes));

fn parse_all(bytes: &[u8]) {
    crate::ceph::fuzz(bytes);
    crate::config::fuzz(bytes);
    let _ = MountTable::parse(bytes);
    let _ = [&b"LUKS\xba\xbe\0\x01"[..], &[&b"LUKS\xba\xbe\0\x02"[..], &[0; 4088]].concat()]
        .map(|start| luks::Header::parse(&[start, bytes].concat()));
    // Placed so that a short input reaches the fields of either superblock.
    let _ = [0, 1024].map(|start| Superblock::parse(&[&vec![0; start], bytes, &[0; 2048]].concat()));
    crate::kms::fuzz(bytes);
    let _ = ImageName::new("image").map(|image| Record::decode(bytes, &image));

    let Ok(text) = str::from_utf8(bytes) else { return };
    let spellings = [
        VolumeRef::parse(text).map(|id| id.map(|id| id.to_string())),
        SnapshotRef::parse(text).map(|id| id.map(|id| id.to_string())),
        GroupSnapshotId::parse(text).map(|id| id.map(|id| id.to_string())),
        GroupId::parse(text).map(|id| id.map(|id| id.to_string())),
    ];
    assert!(spellings.iter().flatten().flatten().all(|spelling| spelling == text));
    // No option may smuggle in another.
    let words = MapOptions::parse(text).map(|options| [options.krbd, options.nbd].map(|list| list.words_without(&[])));
    assert!(words.iter().flatten().flatten().all(|word| !word.contains([' ', ',', '\n', '\0'])));

    let _ = (UnmapOptions::parse(text), MountOptions::parse(&[text]), Label::parse(text), DaemonSpec::in_cookie(text));
    let _ = MkfsOptions::parse(text).map(|options| [Filesystem::Ext4, Filesystem::Xfs].map(|kind| options.check(kind)));
    let _ = (
        crate::duration::duration(text),
        ListenAddress::parse(text),
        PageRequest::new(1, text),
        NodePath::new("path", text),
    );
    let _ = (crate::grpc::parse_timeout(text), crate::ceph::parse_network(text));

    let pairs = text.split('&').filter_map(|pair| pair.split_once('='));
    let strings: Strings = pairs.take(8).map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
    let _ = Class::parse(&strings).map(|class| class.limits.throttle(u64::MAX));
    let _ = (ReplicationClass::parse(&strings), GroupClass::parse(&strings));
    let _ = (Limits::parse(&strings), SnapshotClass::for_snapshot(&strings), Context::parse(text, strings));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, ..crate::testing::seeded() })]

        #[test]
        fn no_parser_panics_on_a_damaged_example(
            seed in select(include_str!("../tests/golden/fuzz-seeds.txt").lines().collect::<Vec<_>>()),
            edits in prop::collection::vec((any::<Index>(), 0..4_usize, "[ -~é\u{a0}\0]{0,3}"), 0..4),
        ) {
            let mut bytes = seed.as_bytes().to_vec();
            for (place, removed, inserted) in edits {
                let start = place.index(bytes.len() + 1);
                bytes.splice(start..bytes.len().min(start + removed), inserted.bytes());
            }
            super::parse_all(&bytes);
        }
    }
}
