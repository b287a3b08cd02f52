//! Moves many images to the same destination, as when a pool is emptied.

use super::mover::Mover;
use super::report::MoveReport;
use super::subject::MoveSubject;
use super::target::MoveRequest;
use crate::config::Secrets;
use crate::error::Result;
use crate::operations::Controller;
use crate::store::nodes::attachments;
use crate::{parallel, progress};

const COPIES_AT_ONCE: usize = 4;
/// How many moves may wait for their volumes.
/// Each move has a thread, which checks five times a second whether the volume is idle.
const WAITING_AT_ONCE: usize = 256;

/// Moves the subjects, several at a time, and returns one result for each subject, in the order of `subjects`.
/// A subject that fails does not stop the other subjects. The caller must check the outcome in each report, because a
/// volume that is in use has only been copied.
pub fn move_many(
    controller: &Controller,
    subjects: &[MoveSubject],
    request: &MoveRequest,
    secrets: &Secrets,
) -> Vec<Result<MoveReport>> {
    // Idle volumes must not queue behind volumes that are in use.
    let mut queue = Vec::from_iter(subjects.iter().enumerate());
    queue.sort_by_cached_key(|(_, subject)| has_recorded_clients(subject));

    progress::begin_stage("moving volumes", subjects.len() as u64);
    let mover = Mover::new(controller, request, secrets, COPIES_AT_ONCE);
    let threads = if request.wait { WAITING_AT_ONCE } else { COPIES_AT_ONCE };
    let mut results = parallel::map(queue, threads, |(index, subject)| {
        let result = progress::without_stages(|| mover.run(subject));
        progress::advance(1);
        (index, result)
    });

    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

fn has_recorded_clients(subject: &MoveSubject) -> bool {
    attachments::from_header(subject.image()).is_ok_and(|found| !found.clients.is_empty())
}
