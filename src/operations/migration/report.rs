//! What the move of one image has done. The adapters turn a report into text.

use std::time::Duration;

use crate::error::Error;
use crate::store::VolumeImage;

pub struct MoveReport {
    /// The destination, as `CLUSTER:POOL[+DATA_POOL]`.
    pub destination: String,
    pub outcome: MoveOutcome,
    /// How many bytes this run has written. In a dry run, how many bytes the image holds with its snapshots.
    pub bytes: u64,
    pub notes: Vec<SourceNote>,
}

pub enum MoveOutcome {
    /// No node could stage the volume during `pause`.
    Moved {
        pause: Duration,
    },
    /// The volume is in use by `occupants`. The target stays for the next run.
    Copied {
        occupants: String,
    },
    AlreadyThere,
    /// A dry run has found no obstacle, except that the volume may be in use.
    Possible {
        occupants: Option<String>,
    },
}

/// Says why the source of a finished move still takes up space.
pub enum SourceNote {
    /// The source stays in the trash for the volume's retention.
    Retained { source: Box<VolumeImage>, time_left: Duration },
    /// The source stays in the trash for these clones, each named `POOL/IMAGE`.
    HasClones(Vec<String>),
    /// A controller will try again in the background.
    RemovalFailed(Error),
}
