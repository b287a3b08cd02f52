//! Decides whether a secondary copy may be promoted, and how long to wait for that. It does no I/O.
//!
//! csi-addons answers a refusal with a forced promotion, which discards the writes that have not arrived. A promotion
//! is therefore refused only when the other site is known to be down, or known not to have demoted the volume.

use std::time::Duration;

use crate::ceph::{Demotion, MirrorMode, MirrorReports, SiteState};

/// The shortest wait, because a demotion needs a moment to arrive.
const MIN_WAIT: Duration = Duration::from_secs(5);
/// The longest wait. An rbd-mirror daemon reports every 30 s, and counts as down after 30 s without a report.
const MAX_WAIT: Duration = Duration::from_secs(35);

/// The state of a secondary copy at one moment.
pub struct Observation {
    pub demotion: Demotion,
    pub reports: MirrorReports,
}

/// What to do about a copy that could not be promoted without force.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum WaitDecision {
    Wait,
    /// The other site has demoted, and its last writes are on their way.
    DemotionArriving,
    /// The other site does not report, but data still comes from it.
    StillCopying,
    NeedsForce,
}

/// Returns true if the copy has all data that any site has written. With journal mirroring, librbd itself checks that
/// the demotion has arrived.
pub fn may_promote(mode: MirrorMode, now: &Observation) -> bool {
    // The other site may have been promoted again since the demotion that this copy has.
    if now.reports.show_an_unfollowed_primary() {
        return false;
    }
    mode == MirrorMode::Journal
        || now.demotion == Demotion::Complete
        || (now.demotion == Demotion::Own && !now.reports.may_hide_a_promotion())
}

/// Returns false while a demotion is arriving, because Ceph cannot roll back a part of a demotion's writes.
pub fn may_force(demotion: Demotion) -> bool {
    demotion != Demotion::Copying
}

/// Decides whether to keep waiting for the demotion. `first` is the observation from the start of the wait.
pub fn after_waiting(waited: Duration, first: &Observation, now: &Observation) -> WaitDecision {
    let is_silent = now.reports.remote.iter().all(|site| site.state == SiteState::Down);
    let is_advancing = matches!(now.demotion, Demotion::Absent(Some(_))) && now.demotion != first.demotion;
    if waited < MIN_WAIT {
        WaitDecision::Wait
    } else if now.demotion == Demotion::Copying || now.reports.suggest_demotion() {
        WaitDecision::DemotionArriving
    } else if is_silent && is_advancing {
        WaitDecision::StillCopying
    } else if waited >= MAX_WAIT || now.reports.are_newer_than(&first.reports) {
        WaitDecision::NeedsForce
    } else {
        WaitDecision::Wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ceph::SiteReport;

    /// Builds an observation. A site that reports `Stopped` is the primary.
    fn seen(demotion: Demotion, other_site: SiteState, time: i64) -> Observation {
        let site = |state| SiteReport { state, description: String::new(), time };
        Observation {
            demotion,
            reports: MirrorReports { local: site(SiteState::Replaying), remote: vec![site(other_site)] },
        }
    }

    #[test]
    fn only_a_copy_that_has_every_write_is_promoted_without_force() {
        for (demotion, other_site, expected) in [
            (Demotion::Complete, SiteState::Unknown, true),
            (Demotion::Own, SiteState::Unknown, true),
            (Demotion::Own, SiteState::Stopped, false),
            (Demotion::Copying, SiteState::Unknown, false),
            (Demotion::Absent(None), SiteState::Down, false),
        ] {
            let now = seen(demotion, other_site, 0);
            assert_eq!(may_promote(MirrorMode::Snapshot, &now), expected, "{demotion:?} {other_site:?}");
            assert!(may_promote(MirrorMode::Journal, &now));
            assert_eq!(may_force(demotion), demotion != Demotion::Copying);
        }
    }

    #[test]
    fn an_old_demotion_does_not_count_if_no_daemon_follows_the_present_primary() {
        for (this_site, expected) in [(SiteState::Unknown, true), (SiteState::Down, false), (SiteState::Error, false)] {
            let mut now = seen(Demotion::Complete, SiteState::Stopped, 0);
            now.reports.remote[0].description = "local image is primary".to_owned();
            now.reports.local.state = this_site;
            for mode in [MirrorMode::Snapshot, MirrorMode::Journal] {
                assert_eq!(may_promote(mode, &now), expected, "{this_site:?} {mode:?}");
            }
        }
    }

    #[test]
    fn a_promotion_needs_force_only_when_no_more_data_will_arrive() {
        let none = Demotion::Absent(None);
        for (seconds, now, expected) in [
            (4, seen(none, SiteState::Down, 0), WaitDecision::Wait),
            (5, seen(none, SiteState::Down, 0), WaitDecision::NeedsForce),
            (5, seen(none, SiteState::Stopped, 0), WaitDecision::Wait),
            (5, seen(none, SiteState::Stopped, 1), WaitDecision::NeedsForce),
            (35, seen(none, SiteState::Stopped, 0), WaitDecision::NeedsForce),
            (99, seen(none, SiteState::Unknown, 1), WaitDecision::DemotionArriving),
            (99, seen(Demotion::Copying, SiteState::Down, 0), WaitDecision::DemotionArriving),
            (99, seen(Demotion::Absent(Some((1, 2))), SiteState::Down, 0), WaitDecision::StillCopying),
        ] {
            let verdict = after_waiting(Duration::from_secs(seconds), &seen(none, SiteState::Stopped, 0), &now);
            assert_eq!(verdict, expected, "after {seconds} s with {:?}", now.reports);
        }
    }
}
