//! How far the other site has come, from the reports of the rbd-mirror daemons.

use std::time::{Duration, SystemTime};

use super::member::Member;
use super::roles::ensure_mirrored;
use crate::ceph::{MirrorReports, Mirroring, SiteReport, SiteState};
use crate::error::{Result, ensure};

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
    pub time: Option<SystemTime>,
    pub duration: Duration,
    pub bytes: u64,
    pub health: Health,
    pub message: String,
    /// There is something to tell even without a time.
    is_news: bool,
}

fn health_of(site: &SiteReport) -> Health {
    match site.state {
        SiteState::Replaying | SiteState::Stopped => Health::Healthy,
        SiteState::Unknown | SiteState::Changing => Health::Unknown,
        SiteState::Down => Health::Degraded,
        SiteState::Error => Health::Error,
    }
}

pub fn sync_info(member: &Member<'_>) -> Result<SyncInfo> {
    ensure_mirrored(member)?;
    let image = &member.image;
    ensure!(member.mirroring == Mirroring::Primary, Invalid, "{image} is a secondary copy; ask the primary's site");
    let opened = image.peek()?;
    let mut info = SyncInfo::of(&opened.mirror_reports()?);
    // The driver never enables such mirroring, but ceph-csi and the rbd program do.
    if opened.is_snapshot_mirrored_clone()? {
        info.health = info.health.max(Health::Degraded);
        info.is_news = true;
        info.message = format!(
            "{image} is a mirrored clone, whose copy on the other site Ceph may have corrupted; disable its replication, \
             and enable it with flattenMode force; {}",
            info.message
        );
    }
    Ok(info)
}

impl SyncInfo {
    fn of(MirrorReports { local, remote }: &MirrorReports) -> Self {
        let figures = remote
            .iter()
            .map(SiteReport::figures)
            .min_by_key(|figures| figures.local_snapshot_timestamp)
            .unwrap_or_default();
        let sites = [("this site", local)].into_iter().chain(remote.iter().map(|site| ("the other site", site)));
        let (name, worst) = sites.max_by_key(|(_, site)| health_of(site)).unwrap_or(("this site", local));
        Self {
            time: figures
                .local_snapshot_timestamp
                .map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())),
            duration: Duration::from_secs(figures.last_snapshot_sync_seconds.into()),
            bytes: figures.last_snapshot_bytes,
            health: health_of(worst),
            message: format!("on {name}, {worst}"),
            is_news: local.state == SiteState::Error
                || remote.iter().any(|site| health_of(site) >= Health::Degraded || site.has_synced()),
        }
    }

    /// The caller keeps showing the last state when it is told "not found", so trouble must not be.
    pub fn if_known(self) -> Result<Self> {
        ensure!(self.time.is_some() || self.is_news, NotFound, "no other site reports a sync yet; {}", self.message);
        Ok(self)
    }

    /// A group is as far as its slowest member. An empty one lacks nothing.
    pub fn of_group(members: Vec<Self>) -> Self {
        let worst = members.iter().max_by_key(|member| member.health);
        Self {
            time: members.iter().map(|member| member.time).min().unwrap_or_else(|| Some(SystemTime::now())),
            is_news: members.iter().all(|member| member.is_news)
                || worst.is_some_and(|worst| worst.is_news && worst.health >= Health::Degraded),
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
        let info = |local, remote| SyncInfo::of(&reports(local, remote, text));
        let fine = info(SiteState::Stopped, SiteState::Replaying);
        assert_eq!((fine.bytes, fine.duration.as_secs(), fine.health), (4096, 3, Health::Healthy));
        assert_eq!(fine.time, Some(SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000)));
        assert_eq!(info(SiteState::Down, SiteState::Replaying).health, Health::Degraded);
        let group = SyncInfo::of_group(vec![fine, info(SiteState::Stopped, SiteState::Down)]);
        assert_eq!((group.bytes, group.health), (8192, Health::Degraded));
        for text in ["", "split-brain", "replaying, {", r#"replaying, {"local_snapshot_timestamp":-1}"#] {
            let answer = |remote| SyncInfo::of(&reports(SiteState::Stopped, remote, text)).if_known();
            assert_eq!(answer(SiteState::Changing).unwrap_err().kind(), Kind::NotFound);
            assert_eq!(answer(SiteState::Error).map(|info| (info.time, info.health)), Ok((None, Health::Error)));
        }
    }
}
