//! How far the other site has come, from the reports of the rbd-mirror daemons.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use super::member::Member;
use crate::ceph::{MirrorReports, Mirroring, SiteReport, SiteState};
use crate::error::{Result, bail, ensure};

/// From best to worst.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Health {
    Healthy,
    Unknown,
    Degraded,
    Error,
}

#[derive(Debug, PartialEq)]
pub struct SyncInfo {
    /// The other site has all that was written before this.
    pub time: SystemTime,
    pub duration: Duration,
    pub bytes: u64,
    pub health: Health,
    pub message: String,
}

/// The JSON that ends the description of a site that is replaying.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Figures {
    local_snapshot_timestamp: Option<u32>,
    last_snapshot_sync_seconds: u32,
    last_snapshot_bytes: u64,
    /// Only with a journal.
    entries_behind_primary: Option<u64>,
}

impl SiteReport {
    fn figures(&self) -> Figures {
        self.description.split_once(',').and_then(|(_, json)| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub(super) fn has_synced(&self) -> bool {
        let figures = self.figures();
        figures.local_snapshot_timestamp.is_some() || figures.entries_behind_primary.is_some()
    }

    fn health(&self) -> Health {
        match self.state {
            SiteState::Replaying | SiteState::Stopped => Health::Healthy,
            SiteState::Unknown | SiteState::Changing => Health::Unknown,
            SiteState::Down => Health::Degraded,
            SiteState::Error => Health::Error,
        }
    }
}

impl fmt::Display for SiteReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.state {
            SiteState::Down => f.write_str("no rbd-mirror reports on it"),
            _ => write!(f, "rbd-mirror: {}", self.description.split(", {").next().unwrap_or_default()),
        }
    }
}

impl MirrorReports {
    /// For a secondary: it is still being fed, by a site that no longer calls itself the primary.
    pub(super) fn is_demotion_on_its_way(&self) -> bool {
        matches!(self.local.state, SiteState::Replaying | SiteState::Changing)
            && !self.remote.is_empty()
            && self.remote.iter().all(|site| site.state == SiteState::Unknown)
    }
}

impl Member<'_> {
    pub fn sync_info(&self) -> Result<SyncInfo> {
        self.ensure_mirrored()?;
        let stored = &self.stored;
        ensure!(self.mirroring == Mirroring::Primary, Invalid, "{stored} is a secondary copy; ask the primary's site");
        SyncInfo::of(&stored.peek()?.mirror_reports()?).map_err(|error| error.about(stored))
    }
}

impl SyncInfo {
    fn of(MirrorReports { local, remote }: &MirrorReports) -> Result<Self> {
        let synced = remote
            .iter()
            .map(SiteReport::figures)
            .filter_map(|figures| Some((figures.local_snapshot_timestamp?, figures)));
        let Some((seconds, figures)) = synced.min_by_key(|(seconds, _)| *seconds) else {
            bail!(NotFound, "no other site reports a sync ({})", remote.first().cloned().unwrap_or_default());
        };
        let sites = [("this site", local)].into_iter().chain(remote.iter().map(|site| ("the other site", site)));
        let (name, worst) = sites.max_by_key(|(_, site)| site.health()).unwrap_or(("this site", local));
        Ok(Self {
            time: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()),
            duration: Duration::from_secs(figures.last_snapshot_sync_seconds.into()),
            bytes: figures.last_snapshot_bytes,
            health: worst.health(),
            message: format!("on {name}, {worst}"),
        })
    }

    /// A group is as far as its slowest member. An empty one lacks nothing.
    pub(super) fn of_group(members: Vec<Self>) -> Self {
        let worst = members.iter().max_by_key(|member| member.health);
        Self {
            time: members.iter().map(|member| member.time).min().unwrap_or_else(SystemTime::now),
            duration: members.iter().map(|member| member.duration).max().unwrap_or_default(),
            bytes: members.iter().fold(0, |sum, member| sum.saturating_add(member.bytes)),
            health: worst.map_or(Health::Healthy, |worst| worst.health),
            message: worst.map_or("the group is empty", |worst| &worst.message).to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;

    fn reports(local: SiteState, remote: SiteState, description: &str) -> MirrorReports {
        let site = |state| SiteReport { state, description: description.to_owned(), time: 0 };
        MirrorReports { local: site(local), remote: vec![site(remote)] }
    }

    #[test]
    fn the_figures_are_the_other_sites_and_the_health_is_the_worst() {
        let text = r#"replaying, {"bytes_per_second":0.0,"last_snapshot_bytes":4096,"last_snapshot_sync_seconds":3,"local_snapshot_timestamp":1700000000}"#;
        let info = |local, remote| SyncInfo::of(&reports(local, remote, text)).unwrap();
        let fine = info(SiteState::Stopped, SiteState::Replaying);
        assert_eq!((fine.bytes, fine.duration.as_secs(), fine.health), (4096, 3, Health::Healthy));
        assert_eq!(fine.time, SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000));
        assert_eq!(info(SiteState::Down, SiteState::Replaying).health, Health::Degraded);
        let group = SyncInfo::of_group(vec![fine, info(SiteState::Stopped, SiteState::Down)]);
        assert_eq!((group.bytes, group.health), (8192, Health::Degraded));
        for text in ["", "split-brain", "replaying, {", r#"replaying, {"local_snapshot_timestamp":-1}"#] {
            assert_eq!(
                SyncInfo::of(&reports(SiteState::Stopped, SiteState::Error, text)).unwrap_err().kind,
                Kind::NotFound
            );
        }
    }
}
