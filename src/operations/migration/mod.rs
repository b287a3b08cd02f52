//! Moves a volume with its snapshots to another pool, data pool or cluster, under the same IDs.
//!
//! A move holds its lock in both pools, and takes these steps in order:
//!
//! 1. Record the destination on the source image.
//! 2. Copy the source to a new target image, in passes, while the volume is in use (`passes`).
//! 3. When the volume is idle, keep the nodes out, copy the rest and decide (`cutover`, `store::migration::cutover`).
//! 4. Move the source to the trash, where it stays for the volume's retention (`source`).
//!
//! Until the decision, the source is the volume and nothing needs to be undone. A move that is killed or cancelled
//! before the decision leaves its target for a second run to resume. After the decision, a move ignores cancellation.

mod batch;
mod cutover;
mod mover;
mod passes;
mod report;
mod source;
mod subject;
mod target;

pub use batch::move_many;
pub use mover::{abandon_move, unless_busy};
pub use report::{MoveOutcome, MoveReport, SourceNote};
pub use source::{remove_journal_entry, source_retention_left};
pub use subject::MoveSubject;
pub use target::{MoveRequest, location_of};

use self::mover::Mover;
use crate::config::Secrets;
use crate::error::Result;
use crate::operations::Controller;
use crate::operations::catalog::FoundVolume;

/// A move that has run without an error may still have left a volume where it was, because the volume was in use.
#[must_use = "check each report's outcome, because a volume that is in use has only been copied"]
pub struct MoveResults {
    /// One report for each subject of the plan, in the same order.
    pub reports: Vec<MoveReport>,
}

/// The move of one volume, which has passed its checks and has changed nothing yet.
pub struct MovePlan<'a> {
    mover: Mover<'a>,
    subjects: Vec<MoveSubject>,
}

/// Finds the images that must move with a volume, and checks each image. One refusal leaves all images as they are.
///
/// A caller that has only an ID gets `volume` from `catalog::find_by_id`. The volume need not have been adopted.
pub fn plan_move<'a>(
    controller: &'a Controller,
    volume: &FoundVolume,
    request: &'a MoveRequest,
    secrets: &'a Secrets,
) -> Result<MovePlan<'a>> {
    let mover = Mover::new(controller, request, secrets, 1);
    let subjects = subject::subjects_of(controller, volume, secrets)?;
    for subject in &subjects {
        mover.check(subject)?;
    }
    Ok(MovePlan { mover, subjects })
}

impl MovePlan<'_> {
    /// The snapshots that ceph-csi took of the volume, oldest first, and then the volume.
    pub fn subjects(&self) -> &[MoveSubject] {
        &self.subjects
    }

    /// Moves the subjects in order.
    pub fn run(self) -> Result<MoveResults> {
        let mut reports = Vec::new();
        for subject in &self.subjects {
            reports.push(self.mover.run(subject)?);
        }
        Ok(MoveResults { reports })
    }
}
