//! Decides whether a volume that has been promoted at this site may be demoted again. It does no I/O.
//!
//! rbd-mirror stops at a demotion, and starts again only if it finds the image promoted. It looks every 30 s. If a site
//! is demoted before the other site has caught up with its promotion, its writes are never copied. Both sites then
//! report that they are demoted, and Ceph lets the other site be promoted without force, with its old data.

use serde::{Deserialize, Serialize};

use crate::ceph::{MirrorMode, SiteReport};

/// rbd-mirror writes a report every 30 s. This is that interval, less some tolerance.
const REPORT_INTERVAL_IN_SECONDS: i64 = 25;
/// The first report may be old. The second report may repeat old content, as a daemon does when it wakes up from a
/// pause.
const REPORTS_FOR_PROOF: u8 = 3;

/// What this site has observed of the other sites since the promotion.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SincePromotion {
    /// The number of the promotion's mirror snapshot, or of a later mirror snapshot.
    snapshot: Option<u64>,
    /// Counts the reports that say that the other sites have replayed the whole journal.
    caught_up: ReportsInARow,
    /// Counts the reports that showed another primary during attempts to demote.
    other_primary: ReportsInARow,
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
struct ReportsInARow {
    count: u8,
    /// The time of the last report that was counted, in seconds since 1970.
    time: i64,
}

impl ReportsInARow {
    /// Counts one report. A `report_time` of `None` means that the report says something else, which resets the count.
    /// Returns true once enough reports in a row have agreed.
    fn add(&mut self, report_time: Option<i64>) -> bool {
        match report_time {
            None => *self = Self::default(),
            Some(time) if time.saturating_sub(self.time) >= REPORT_INTERVAL_IN_SECONDS => {
                *self = Self { count: self.count.saturating_add(1), time };
            }
            Some(_) => {}
        }
        self.count >= REPORTS_FOR_PROOF
    }
}

/// The other sites at one moment, as the primary sees them.
pub struct OtherSites {
    pub mode: MirrorMode,
    /// The mirror snapshots that some site still needs, oldest first. A site needs the last snapshot that it has
    /// copied.
    pub linked_snapshots: Vec<u64>,
    pub reports: Vec<SiteReport>,
}

impl SincePromotion {
    /// Returns true if every other site has copied something from after the promotion. Each call updates `self` with
    /// what `sites` shows.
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
        let promotion_snapshot = *self.snapshot.get_or_insert(*newest);
        *oldest > promotion_snapshot
    }

    fn have_all_replayed_the_journal(&mut self, reports: &[SiteReport]) -> bool {
        let mut time = None;
        if reports.iter().all(SiteReport::has_whole_journal) {
            time = reports.iter().map(|site| site.time).min();
        }
        self.caught_up.add(time)
    }

    /// Whether another site keeps reporting that it is a primary. A demotion then chooses that site's data. A single
    /// report proves nothing, because the site may have been demoted since.
    pub fn is_other_site_still_primary(&mut self, sites: &OtherSites) -> bool {
        let primary = sites.reports.iter().find(|site| site.is_primary());
        self.other_primary.add(primary.map(|site| site.time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ceph::SiteState;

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
    fn with_a_journal_a_site_has_caught_up_when_three_reports_in_a_row_show_no_backlog() {
        let mut since = SincePromotion::default();
        for (state, backlog, time, expected) in [
            (SiteState::Replaying, 0, 100, false),
            (SiteState::Replaying, 0, 100, false),
            // The daemon wakes up from a pause, and first repeats its old report.
            (SiteState::Replaying, 0, 200, false),
            (SiteState::Replaying, 5, 230, false),
            (SiteState::Replaying, 0, 260, false),
            (SiteState::Down, 0, 260, false),
            (SiteState::Replaying, 0, 400, false),
            (SiteState::Replaying, 0, 430, false),
            (SiteState::Replaying, 0, 460, true),
        ] {
            let sites = reporting(state, &format!(r#"replaying, {{"entries_behind_primary":{backlog}}}"#), time);
            assert_eq!(since.have_all_caught_up(&sites), expected, "at {time}");
        }
    }

    #[test]
    fn another_site_counts_as_a_primary_only_after_three_reports_in_a_row() {
        let mut since = SincePromotion::default();
        let primary = "local image is primary";
        for (description, time, expected) in [
            ("stopped", 30, false),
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
