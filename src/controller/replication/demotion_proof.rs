//! Decides whether a volume that has been promoted at this site may be demoted again. It does no I/O.
//!
//! rbd-mirror stops at a demotion, and starts again only if it finds the image promoted. It looks every 30 s. If a site is
//! demoted before the other site has caught up with its promotion, its writes are never copied. Both sites then report that
//! they are demoted, and Ceph lets the other site be promoted without force, with its old data.

use serde::{Deserialize, Serialize};

use crate::ceph::{MirrorMode, SiteReport, SiteState};

/// rbd-mirror writes its reports every 30 s, and their content can be 30 s older still. So only the second report after
/// some moment is sure to describe a later moment. This is two intervals, less some tolerance.
const TWO_REPORTS_IN_SECONDS: i64 = 55;

/// What has been seen since the promotion. The times are those of reports, in seconds since 1970.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SincePromotion {
    /// The number of the promotion's mirror snapshot, or of a later mirror snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<u64>,
    /// With a journal, the newest report at the first look.
    #[serde(skip_serializing_if = "Option::is_none")]
    first_report_at: Option<i64>,
    /// The first report in which an attempt to demote has seen another primary.
    #[serde(skip_serializing_if = "Option::is_none")]
    other_primary_at: Option<i64>,
}

/// The other sites at one moment, as the primary sees them.
pub struct OtherSites {
    pub mode: MirrorMode,
    /// The mirror snapshots that some site still needs, oldest first. A site needs the last snapshot that it has copied.
    pub linked_snapshots: Vec<u64>,
    pub reports: Vec<SiteReport>,
}

impl SincePromotion {
    /// Whether every other site has copied something from after the promotion. The first call notes where to count from.
    pub fn have_all_caught_up(&mut self, sites: &OtherSites) -> bool {
        match sites.mode {
            MirrorMode::Snapshot => self.have_all_copied_a_snapshot(&sites.linked_snapshots),
            MirrorMode::Journal => self.have_all_replayed_the_journal(&sites.reports),
        }
    }

    fn have_all_copied_a_snapshot(&mut self, linked: &[u64]) -> bool {
        let (Some(oldest), Some(newest)) = (linked.first(), linked.last()) else {
            // The image has no peer.
            return true;
        };
        *oldest > *self.snapshot.get_or_insert(*newest)
    }

    fn have_all_replayed_the_journal(&mut self, reports: &[SiteReport]) -> bool {
        if reports.iter().any(|site| site.state == SiteState::Down) {
            return false;
        }
        let Some(newest) = reports.iter().map(|site| site.time).max() else { return false };
        let first = *self.first_report_at.get_or_insert(newest);
        reports.iter().all(|site| site.has_whole_journal() && is_two_reports_later(site, first))
    }

    /// Whether another site has been a primary since the first call that saw it as a primary. A demotion then chooses that
    /// site's data. A single report proves nothing, because the site may have been demoted since.
    pub fn is_other_site_still_primary(&mut self, sites: &OtherSites) -> bool {
        let Some(primary) = sites.reports.iter().find(|site| site.is_primary()) else {
            self.other_primary_at = None;
            return false;
        };
        is_two_reports_later(primary, *self.other_primary_at.get_or_insert(primary.time))
    }
}

fn is_two_reports_later(report: &SiteReport, earlier: i64) -> bool {
    report.time.saturating_sub(earlier) >= TWO_REPORTS_IN_SECONDS
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reporting(state: SiteState, description: &str, time: i64) -> OtherSites {
        let reports = vec![SiteReport { state, description: description.to_owned(), time }];
        OtherSites { mode: MirrorMode::Journal, linked_snapshots: Vec::new(), reports }
    }

    #[test]
    fn a_site_has_caught_up_when_it_no_longer_needs_the_snapshot_of_the_promotion() {
        let mut since = SincePromotion::default();
        for (linked, expected) in [(&[3, 4, 7][..], false), (&[7], false), (&[7, 9], false), (&[9], true), (&[], true)]
        {
            let sites =
                OtherSites { mode: MirrorMode::Snapshot, linked_snapshots: linked.to_vec(), reports: Vec::new() };
            assert_eq!(since.have_all_caught_up(&sites), expected, "{linked:?}");
        }
    }

    #[test]
    fn with_a_journal_a_site_has_caught_up_when_a_fresh_report_shows_no_backlog() {
        let mut since = SincePromotion::default();
        for (state, backlog, time, expected) in [
            (SiteState::Down, 0, 10, false),
            (SiteState::Replaying, 0, 100, false),
            (SiteState::Replaying, 0, 130, false),
            (SiteState::Replaying, 5, 160, false),
            (SiteState::Error, 0, 190, false),
            (SiteState::Replaying, 0, 220, true),
        ] {
            let sites = reporting(state, &format!(r#"replaying, {{"entries_behind_primary":{backlog}}}"#), time);
            assert_eq!(since.have_all_caught_up(&sites), expected, "at {time}");
        }
    }

    #[test]
    fn another_site_counts_as_a_primary_only_after_two_more_reports() {
        let (mut since, primary) = (SincePromotion::default(), "local image is primary");
        for (description, time, expected) in [
            ("stopped", 0, false),
            ("stopped", 60, false),
            (primary, 90, false),
            ("resync requested", 120, false),
            (primary, 150, false),
            (primary, 180, false),
            (primary, 210, true),
        ] {
            let sites = reporting(SiteState::Stopped, description, time);
            assert_eq!(since.is_other_site_still_primary(&sites), expected, "at {time}");
        }
    }
}
