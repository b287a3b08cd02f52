//! Tells the operator, before a move changes anything, what can no longer be handed back to ceph-csi afterwards.

use super::{Mover, Outcome, Subject};
use crate::id::Reference;
use crate::operations::catalog::is_pool_of_handle;
use crate::operations::migration::target::Destination;

const NAMES_IN_WARNING: usize = 10;

pub const CONSEQUENCE: &str = "cannot be handed back to ceph-csi after this move, unless moved back first; \
                               ceph-csi looks only in the pool that a handle names";

/// Whether ceph-csi could find the image where it is, and could not find it at the destination.
pub(super) fn is_closed_by(subject: &Subject, destination: &Destination) -> bool {
    let handle = match subject {
        Subject::Volume(volume, _) => match &volume.id {
            Reference::CephCsi(handle) => handle,
            Reference::Own(_) => return false,
        },
        Subject::Snapshot(snapshot) => match &snapshot.summary.id {
            Some(Reference::CephCsi(handle)) => handle,
            _ => return false,
        },
        Subject::Tombstone(..) => return false,
    };
    is_pool_of_handle(&subject.image().pool, handle) && !is_pool_of_handle(&destination.pool, handle)
}

/// A dry run puts a note into its report instead.
pub(super) fn warn_if_closed(mover: &Mover<'_>, subjects: &[Subject]) {
    if mover.request.dry_run {
        return;
    }
    let mut names = Vec::new();
    for subject in subjects {
        // Without a destination, the subject's own move fails and says why.
        let destination = mover.request.destination_of(&mover.controller.backend, subject.image());
        if destination.is_ok_and(|destination| is_closed_by(subject, &destination)) {
            names.push(subject.report(Outcome::Possible).name);
        }
    }
    if names.is_empty() {
        return;
    }
    let more = names.len().saturating_sub(NAMES_IN_WARNING);
    names.truncate(NAMES_IN_WARNING);
    let others = if more > 0 { format!(" and {more} more") } else { String::new() };
    tracing::warn!("{}{others} {CONSEQUENCE}", names.join(", ").escape_debug());
}
