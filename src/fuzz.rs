//! Gives one input to every parser. No parser may panic, and an ID that is parsed must print as the same text.

use crate::host::filesystem::{Filesystem, MkfsOptions, Superblock};
use crate::host::luks;
use crate::host::mapping::{DaemonSpec, Label, MapOptions, UnmapOptions};
use crate::host::mount::{MountOptions, MountTable};
use crate::id::{GroupId, GroupSnapshotId, ImageName, SnapshotRef, VolumeRef};
use crate::monitoring::ListenAddress;
use crate::node::NodePath;
use crate::operations::PageRequest;
use crate::params::MutableParameters;
use crate::params::{GroupClass, ReplicationClass, SnapshotClass, StorageClass, Strings, VolumeContext};
use crate::store::Record;

#[cfg(all(feature = "fuzz", not(test)))]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| parse_all(bytes));

fn parse_all(bytes: &[u8]) {
    crate::ceph::fuzz(bytes);
    crate::config::fuzz(bytes);
    let _ = MountTable::parse(bytes);
    let luks1_start = b"LUKS\xba\xbe\0\x01".to_vec();
    let luks2_start = [&b"LUKS\xba\xbe\0\x02"[..], &[0; 4088]].concat();
    for start in [luks1_start, luks2_start] {
        let _ = luks::LuksHeaderInfo::parse(&[&start[..], bytes].concat());
    }
    // These offsets let a short input reach the fields of an XFS superblock and of an ext4 superblock.
    for offset in [0, 1024] {
        let _ = Superblock::parse(&[&vec![0; offset], bytes, &[0; 2048]].concat());
    }
    crate::kms::fuzz(bytes);
    if let Ok(image) = ImageName::new("image") {
        let _ = Record::decode(bytes, &image);
    }

    let Ok(text) = str::from_utf8(bytes) else { return };
    assert_prints_as(VolumeRef::parse(text), text);
    assert_prints_as(SnapshotRef::parse(text), text);
    assert_prints_as(GroupSnapshotId::parse(text), text);
    assert_prints_as(GroupId::parse(text), text);

    // No map option may contain a separator, which would let it inject another option.
    if let Ok(options) = MapOptions::parse(text) {
        for list in [options.krbd, options.nbd] {
            for word in list.words_without(&[]) {
                assert!(!word.contains([' ', ',', '\n', '\0']));
            }
        }
    }
    if let Ok(options) = MkfsOptions::parse(text) {
        let _ = options.check(Filesystem::Ext4);
        let _ = options.check(Filesystem::Xfs);
    }
    let _ = UnmapOptions::parse(text);
    let _ = MountOptions::parse(&[text]);
    let _ = Label::parse(text);
    let _ = DaemonSpec::in_cookie(text);
    let _ = crate::duration::duration(text);
    let _ = ListenAddress::parse(text);
    let _ = PageRequest::new(1, text);
    let _ = NodePath::new("path", text);
    let _ = crate::grpc::parse_timeout(text);
    let _ = crate::ceph::parse_network(text);

    let pairs = text.split('&').filter_map(|pair| pair.split_once('='));
    let strings: Strings = pairs.take(8).map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
    if let Ok(class) = StorageClass::parse(&strings) {
        let _ = class.limits.throttle(u64::MAX);
    }
    let _ = ReplicationClass::parse(&strings);
    let _ = GroupClass::parse(&strings);
    let _ = MutableParameters::parse(&strings);
    let _ = SnapshotClass::for_snapshot(&strings);
    let _ = VolumeContext::parse(text, strings);
}

/// Asserts that an ID, if one was parsed from `text`, prints as the same text.
fn assert_prints_as(parsed: crate::error::Result<Option<impl ToString>>, text: &str) {
    if let Ok(Some(id)) = parsed {
        assert_eq!(id.to_string(), text);
    }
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
