//! Says which fields of the record, and which metadata keys, go along when one image is made from another.
//! It does no I/O.
//!
//! A new field of the record does not compile until it has a row in [`carry_record`].

use self::Rule::{Keep, New};
use crate::params::OWNER_KEYS;
use crate::store::volume::record::{RECORD_KEY, Record};

/// A way in which a new record is made from an earlier record.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Journey {
    /// CreateVolume makes a new volume from a snapshot or from another volume, as a clone or as a copy.
    Clone,
    /// A copy of a volume's image is imported as a new volume. An import under the old ID keeps the whole record.
    Import,
    /// The volume goes on in another image.
    Move,
    /// The volume gets the data of one of its snapshots.
    Revert,
    /// The volume gets the name and the handle that ceph-csi would have given it.
    HandBackVolume,
    /// One snapshot of the volume becomes an image of its own, as ceph-csi would have made it.
    HandBackSnapshot,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Rule {
    /// The earlier value goes along.
    Keep,
    /// The operation decides the value. If the operation sets nothing, the value is the default.
    New,
}

/// One rule for each journey, in the order of [`Journey`].
type Rules = [Rule; 6];

impl Journey {
    fn choose<T>(self, earlier: T, new: T, rules: Rules) -> T {
        let [clone, import, moved, revert, hand_back_volume, hand_back_snapshot] = rules;
        let rule = match self {
            Self::Clone => clone,
            Self::Import => import,
            Self::Move => moved,
            Self::Revert => revert,
            Self::HandBackVolume => hand_back_volume,
            Self::HandBackSnapshot => hand_back_snapshot,
        };
        match rule {
            Keep => earlier,
            New => new,
        }
    }
}

/// Builds a whole record from a table, so that the compiler asks for every field.
macro_rules! by_table {
    ($earlier:ident, $new:ident, $journey:ident; $($field:ident: $rules:expr,)+) => {
        Record { $($field: $journey.choose($earlier.$field, $new.$field, $rules),)+ }
    };
}

/// Returns the record after the journey. `new` has the values that the operation has decided.
#[rustfmt::skip]
pub fn carry_record(earlier: &Record, journey: Journey, new: Record) -> Record {
    let earlier = earlier.clone();
    by_table! { earlier, new, journey;
        //                                             Hand back
        //                  Clone Import Move  Revert Volume Snapshot
        version:           [New,  New,   Keep, Keep,  Keep,  New],
        image:             [New,  New,   New,  Keep,  New,   New],
        id:                [New,  New,   Keep, Keep,  New,   New],
        handle:            [New,  New,   Keep, Keep,  New,   New],
        request_name:      [New,  New,   Keep, Keep,  New,   New],
        instance:          [New,  New,   Keep, Keep,  Keep,  New],
        state:             [New,  New,   New,  Keep,  Keep,  New],
        // A clone and a reverted volume get the contents that the snapshot's record states.
        contents:          [New,  New,   Keep, New,   New,   New],
        // An import merges the earlier parameters with those on its command line.
        parameters:        [New,  New,   Keep, Keep,  Keep,  New],
        source:            [New,  New,   Keep, Keep,  Keep,  New],
        copied:            [New,  New,   Keep, Keep,  Keep,  New],
        // An import drops the topology again if the copy is in another pool.
        topology:          [New,  Keep,  Keep, Keep,  Keep,  New],
        limits:            [New,  Keep,  Keep, Keep,  Keep,  New],
        access:            [New,  New,   Keep, Keep,  Keep,  Keep],
        retained_until:    [New,  New,   Keep, Keep,  Keep,  New],
        // Another volume must have keys of its own, because deleting a volume removes its keys.
        encryption:        [New,  New,   Keep, New,   Keep,  New],
        replication_owner: [New,  New,   Keep, Keep,  Keep,  New],
        owner:             [New,  New,   Keep, Keep,  Keep,  New],
        // ceph-csi stages a volume without telling the record.
        unstaged:          [New,  New,   Keep, Keep,  New,   New],
        reverted:          [New,  New,   Keep, Keep,  Keep,  New],
        // The target of a move also holds the data that a trimmed clone has read from its parent.
        trimmed:           [New,  New,   New,  Keep,  Keep,  New],
        hand_back:         [New,  New,   Keep, Keep,  New,   New],
        // The commit sets the ID of the original image.
        image_id:          [New,  New,   New,  New,   New,   New],
        location:          [New,  New,   New,  Keep,  New,   New],
        migration_target:  [New,  New,   New,  New,   New,   New],
        migration_source:  [New,  New,   New,  New,   New,   New],
        revert:            [New,  New,   Keep, New,   Keep,  New],
        // The fields of later releases stay with their volume.
        unknown:           [New,  New,   Keep, Keep,  Keep,  New],
    }
}

/// What happens to the metadata keys that start with one prefix. With `New`, the operation removes the key or writes a
/// new value. The other journeys make no new image, so they leave the metadata as it is.
struct MetadataRules {
    on_clone: Rule,
    on_move: Rule,
    on_hand_back_snapshot: Rule,
    /// Whether the driver sends a change of the key to the other sites of a mirrored volume at once.
    is_sent_to_mirrors: bool,
}

/// The first row that fits a key counts, and a key that has no row goes along. RBD itself neither clones nor mirrors a
/// key that starts with `.rbd`.
#[rustfmt::skip]
const METADATA: &[(&str, [Rule; 3], bool)] = &[
    //                                                 Hand back   Sent to
    //                                     Clone Move  a snapshot  mirrors
    (RECORD_KEY,                          [New,  New,  New],       true),
    // The records of snapshots, and markers that name the image which they are about.
    ("rbd-csi/",                          [New,  Keep, New],       true),
    // What is true of one image at one site, such as its attachments.
    (".rbd-csi/",                         [Keep, New,  Keep],      false),
    (".rbd_mirror",                       [Keep, New,  Keep],      false),
    // The limits, as librbd reads them.
    ("conf_rbd_qos_",                     [New,  Keep, New],       true),
    // What ceph-csi records about encryption and limits.
    ("rbd.csi.ceph.com/",                 [New,  Keep, New],       false),
    ("csi.ceph.com/mounter",              [Keep, Keep, New],       true),
    // The names of the orchestrator's objects.
    (OWNER_KEYS[0],                       [New,  Keep, New],       true),
    (OWNER_KEYS[1],                       [New,  Keep, New],       true),
    (OWNER_KEYS[2],                       [New,  Keep, New],       true),
    ("csi.storage.k8s.io/volumesnapshot", [New,  Keep, New],       true),
    ("csi.storage.k8s.io/",               [Keep, Keep, New],       true),
    ("csi.",                              [Keep, Keep, Keep],      true),
];

fn rules_for(key: &str) -> Option<MetadataRules> {
    for &(prefix, [on_clone, on_move, on_hand_back_snapshot], is_sent_to_mirrors) in METADATA {
        if key.starts_with(prefix) {
            return Some(MetadataRules { on_clone, on_move, on_hand_back_snapshot, is_sent_to_mirrors });
        }
    }
    None
}

/// Whether the new image gets this metadata key of the earlier image as it is.
pub fn is_metadata_carried(key: &str, journey: Journey) -> bool {
    let Some(rules) = rules_for(key) else { return true };
    let rule = match journey {
        Journey::Clone => rules.on_clone,
        Journey::Move => rules.on_move,
        Journey::HandBackSnapshot => rules.on_hand_back_snapshot,
        Journey::Import | Journey::Revert | Journey::HandBackVolume => Keep,
    };
    rule == Keep
}

/// Whether the driver writes this key, and sends a change of it to the other sites of a mirrored volume at once.
pub fn is_metadata_sent_to_mirrors(key: &str) -> bool {
    rules_for(key).is_some_and(|rules| rules.is_sent_to_mirrors)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::id::ImageName;
    use crate::kms::Encryption;

    fn encrypted_volume() -> Record {
        let mut record: Record =
            serde_json::from_str(include_str!("../../../tests/golden/volume-record.json")).unwrap();
        record.encryption = Some(Encryption::default());
        record.unknown.insert("later".to_owned(), 1.into());
        record
    }

    #[test]
    fn a_new_volume_gets_neither_the_keys_nor_the_unknown_fields_of_its_source() {
        let source = encrypted_volume();
        for journey in [Journey::Clone, Journey::Import, Journey::HandBackSnapshot] {
            let record = carry_record(&source, journey, source.blank_for(&ImageName::new("new").unwrap()));
            assert_eq!((record.image.as_str(), record.encryption, record.unknown.len()), ("new", None, 0));
        }
    }

    #[test]
    fn a_moved_volume_keeps_its_record() {
        let source = encrypted_volume();
        let new = source.blank_for(&ImageName::new(&source.image).unwrap());
        assert_eq!(carry_record(&source, Journey::Move, new), source);
    }

    #[test]
    fn a_move_takes_the_records_of_snapshots_along_and_leaves_the_attachments() {
        assert!(is_metadata_carried("rbd-csi/snapshot/1", Journey::Move));
        assert!(is_metadata_carried("a key of the user's", Journey::Move));
        assert!(!is_metadata_carried(".rbd-csi/nodes", Journey::Move));
        assert!(!is_metadata_carried("rbd-csi/snapshot/1", Journey::Clone));
    }
}
