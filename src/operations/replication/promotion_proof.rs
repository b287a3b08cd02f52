//! Decides whether a secondary copy may be promoted, and how long to wait for that. It does no I/O.
//!
//! csi-addons answers a refusal with a forced promotion, which gives up what has not arrived. So it is refused
//! only once the other site is known not to have demoted, or to be down.

use std::time::Duration;

use crate::ceph::{Demotion, MirrorMode, MirrorReports, SiteState};

/// A demotion needs a moment to arrive.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
/// A daemon reports every 30 s, and counts as down after as long.
const MOST_PATIENCE: Duration = Duration::from_secs(35);

/// A secondary copy at one moment.
pub struct Observation {
    pub demotion: Demotion,
    pub reports: MirrorReports,
}

/// What to do about a copy that could not be promoted in order.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Verdict {
    Wait,
    /// The other site has demoted, and its last writes are on their way.
    DemotionArriving,
    /// The other site does not report, but data still comes from it.
    StillCopying,
    NeedsForce,
}

/// Whether the copy has all that any site has written. With a journal, librbd checks that itself.
pub fn may_promote(mode: MirrorMode, now: &Observation) -> bool {
    // The other site may have been promoted again since the demotion that this copy has.
    if now.reports.show_an_unfollowed_primary() {
        return false;
    }
    mode == MirrorMode::Journal
        || now.demotion == Demotion::Complete
        || (now.demotion == Demotion::Own && !now.reports.may_hide_a_promotion())
}

/// Ceph cannot roll back a part of a demotion's writes.
pub fn may_force(demotion: Demotion) -> bool {
    demotion != Demotion::Arriving
}

/// `first` is from the start of the wait.
pub fn after_waiting(waited: Duration, first: &Observation, now: &Observation) -> Verdict {
    let is_silent = now.reports.remote.iter().all(|site| site.state == SiteState::Down);
    let is_advancing = matches!(now.demotion, Demotion::Absent(Some(_))) && now.demotion != first.demotion;
    if waited < LEAST_PATIENCE {
        Verdict::Wait
    } else if now.demotion == Demotion::Arriving || now.reports.tell_of_demotion() {
        Verdict::DemotionArriving
    } else if is_silent && is_advancing {
        Verdict::StillCopying
    } else if waited >= MOST_PATIENCE || now.reports.are_fresher_than(&first.reports) {
        Verdict::NeedsForce
    } else {
        Verdict::Wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ceph::SiteReport;

    /// A site that reports `Stopped` is the primary.
    fn seen(demotion: Demotion, other_site: SiteState, time: i64) -> Observation {
        let site = |state| SiteReport { state, description: String::new(), time };
        Observation {
            demotion,
            reports: MirrorReports { local: site(SiteState::Replaying), remote: vec![site(other_site)] },
        }
    }

    #[test]
    fn only_a_copy_that_has_every_write_is_promoted_in_order() {
        for (demotion, other_site, expected) in [
            (Demotion::Complete, SiteState::Unknown, true),
            (Demotion::Own, SiteState::Unknown, true),
            (Demotion::Own, SiteState::Stopped, false),
            (Demotion::Arriving, SiteState::Unknown, false),
            (Demotion::Absent(None), SiteState::Down, false),
        ] {
            let now = seen(demotion, other_site, 0);
            assert_eq!(may_promote(MirrorMode::Snapshot, &now), expected, "{demotion:?} {other_site:?}");
            assert!(may_promote(MirrorMode::Journal, &now));
            assert_eq!(may_force(demotion), demotion != Demotion::Arriving);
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
    fn force_is_asked_for_only_when_nothing_more_will_come() {
        let none = Demotion::Absent(None);
        for (seconds, now, expected) in [
            (4, seen(none, SiteState::Down, 0), Verdict::Wait),
            (5, seen(none, SiteState::Down, 0), Verdict::NeedsForce),
            (5, seen(none, SiteState::Stopped, 0), Verdict::Wait),
            (5, seen(none, SiteState::Stopped, 1), Verdict::NeedsForce),
            (35, seen(none, SiteState::Stopped, 0), Verdict::NeedsForce),
            (99, seen(none, SiteState::Unknown, 1), Verdict::DemotionArriving),
            (99, seen(Demotion::Arriving, SiteState::Down, 0), Verdict::DemotionArriving),
            (99, seen(Demotion::Absent(Some((1, 2))), SiteState::Down, 0), Verdict::StillCopying),
        ] {
            let verdict = after_waiting(Duration::from_secs(seconds), &seen(none, SiteState::Stopped, 0), &now);
            assert_eq!(verdict, expected, "after {seconds} s with {:?}", now.reports);
        }
    }
}
