//! Decides whether a volume that has been promoted at this site may be demoted again. It does no I/O.
//!
//! rbd-mirror starts to follow an image only while that image is the primary, and looks for a primary every 30 s. If a site
//! is demoted before the other site follows it, its writes are never copied. Both sites then report that they are demoted,
//! and Ceph lets the other site be promoted without force, with its old data.

use crate::ceph::{MirrorReports, SiteState};

/// rbd-mirror writes a report every 30 s, and a report can describe the time of the report before it. So a report that is
/// two intervals newer than another report describes a moment after the other report was read.
const TWO_REPORTS_IN_SECONDS: i64 = 55;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum DemotionVerdict {
    /// The other sites follow this site, so they will get all of its writes.
    OthersFollow,
    /// Another site is a primary too. The demotion chooses that site's data.
    OtherIsPrimary,
    /// Another site calls itself the primary in a report of this time. It may have been demoted since.
    OtherMayBePrimary {
        report_time: i64,
    },
    NobodyFollows,
}

/// `first_report_time` is the `report_time` from the first attempt to demote, if that attempt has given a time.
pub fn judge(reports: &MirrorReports, first_report_time: Option<i64>) -> DemotionVerdict {
    if reports.do_all_others_follow() {
        return DemotionVerdict::OthersFollow;
    }
    let Some(other_primary) = reports.remote.iter().find(|site| site.state == SiteState::Stopped) else {
        return DemotionVerdict::NobodyFollows;
    };
    let first_report_time = first_report_time.unwrap_or(other_primary.time);
    if other_primary.time.saturating_sub(first_report_time) >= TWO_REPORTS_IN_SECONDS {
        return DemotionVerdict::OtherIsPrimary;
    }
    DemotionVerdict::OtherMayBePrimary { report_time: first_report_time }
}

#[cfg(test)]
mod tests {
    use super::DemotionVerdict::*;
    use super::*;
    use crate::ceph::SiteReport;

    #[test]
    fn a_promoted_site_is_demoted_only_if_the_others_follow_it_or_replace_it() {
        let site = |state, figures: &str| SiteReport { state, description: format!("state, {figures}"), time: 100 };
        let following = site(SiteState::Replaying, r#"{"local_snapshot_timestamp":1}"#);
        let primary = site(SiteState::Stopped, "");
        for (remote, first_report_time, expected) in [
            (vec![following.clone()], None, OthersFollow),
            (vec![], None, NobodyFollows),
            (vec![site(SiteState::Replaying, "{}")], None, NobodyFollows),
            (vec![site(SiteState::Unknown, "")], Some(0), NobodyFollows),
            (vec![site(SiteState::Error, "")], Some(0), NobodyFollows),
            (vec![following, site(SiteState::Down, "")], None, NobodyFollows),
            (vec![primary.clone()], None, OtherMayBePrimary { report_time: 100 }),
            (vec![primary.clone()], Some(70), OtherMayBePrimary { report_time: 70 }),
            (vec![primary], Some(40), OtherIsPrimary),
        ] {
            let reports = MirrorReports { local: SiteReport::default(), remote };
            assert_eq!(judge(&reports, first_report_time), expected, "{reports:?} {first_report_time:?}");
        }
    }
}
