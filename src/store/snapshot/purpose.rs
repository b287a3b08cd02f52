//! Why a snapshot was taken, and what follows from that. It does no I/O.

use serde::{Deserialize, Serialize};

/// Why a snapshot was taken. The purpose is stored as the boolean field `undo` of the snapshot's record.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(from = "bool", into = "bool")]
pub enum SnapshotPurpose {
    /// A caller has asked for the snapshot, and has been given its ID.
    #[default]
    Requested,
    /// The snapshot keeps the data from before a revert, so that the revert can be undone.
    UndoRevert,
}

impl SnapshotPurpose {
    /// Whether an object of the orchestrator stands for the snapshot. Only such a snapshot is listed by ListSnapshots,
    /// gets an object from `recover`, and can be handed back to ceph-csi.
    pub fn is_known_to_orchestrator(self) -> bool {
        match self {
            Self::Requested => true,
            Self::UndoRevert => false,
        }
    }

    /// Whether the snapshot is kept when its volume is deleted. That is right only for a snapshot that a caller will
    /// delete later.
    pub fn outlives_its_volume(self) -> bool {
        match self {
            Self::Requested => true,
            Self::UndoRevert => false,
        }
    }

    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl From<bool> for SnapshotPurpose {
    fn from(undo: bool) -> Self {
        if undo { Self::UndoRevert } else { Self::Requested }
    }
}

impl From<SnapshotPurpose> for bool {
    fn from(purpose: SnapshotPurpose) -> Self {
        match purpose {
            SnapshotPurpose::Requested => false,
            SnapshotPurpose::UndoRevert => true,
        }
    }
}
