//! What the rbd-mirror daemons of all sites say about an image.

use std::fmt;

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum SiteState {
    /// No daemon looks after the image.
    #[default]
    Down,
    /// No site is the primary, or the daemon has not looked yet.
    Unknown,
    Error,
    /// Starting, copying for the first time, or stopping.
    Changing,
    Replaying,
    Stopped,
}

/// A daemon's last report, which may be 30 s old.
#[derive(Clone, Debug, Default)]
pub struct SiteReport {
    pub state: SiteState,
    pub description: String,
    /// In seconds since 1970.
    pub time: i64,
}

#[derive(Debug, Default)]
pub struct MirrorReports {
    pub local: SiteReport,
    pub remote: Vec<SiteReport>,
}

/// The JSON that ends the description of a site that is replaying.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Figures {
    pub local_snapshot_timestamp: Option<u32>,
    pub last_snapshot_sync_seconds: u32,
    pub last_snapshot_bytes: u64,
    /// Only with a journal.
    entries_behind_primary: Option<u64>,
}

impl SiteReport {
    pub fn figures(&self) -> Figures {
        self.description.split_once(',').and_then(|(_, json)| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn has_synced(&self) -> bool {
        let figures = self.figures();
        figures.local_snapshot_timestamp.is_some() || figures.entries_behind_primary.is_some()
    }

    pub fn has_whole_journal(&self) -> bool {
        self.state == SiteState::Replaying && self.figures().entries_behind_primary == Some(0)
    }

    /// The state alone does not tell. A daemon also stops for a resync, after a demotion, and when an admin asks it to.
    pub fn is_primary(&self) -> bool {
        self.state == SiteState::Stopped && self.description.contains("local image is primary")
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
    /// No other site calls itself the primary, and this copy can still follow.
    pub fn tell_of_demotion(&self) -> bool {
        self.local.state != SiteState::Error
            && !self.remote.is_empty()
            && self.remote.iter().all(|site| site.state == SiteState::Unknown)
    }

    /// Another site is the primary, or could have been without this one hearing of it.
    pub fn may_hide_a_promotion(&self) -> bool {
        self.remote.iter().any(|site| {
            site.state == SiteState::Stopped || (site.state != SiteState::Down && self.local.state == SiteState::Down)
        })
    }

    /// Another site calls itself the primary, and this site's daemon cannot copy what that site writes.
    pub fn show_an_unfollowed_primary(&self) -> bool {
        matches!(self.local.state, SiteState::Down | SiteState::Error) && self.remote.iter().any(SiteReport::is_primary)
    }

    /// Every other site has spoken since, or is down.
    pub fn are_fresher_than(&self, earlier: &Self) -> bool {
        let then = earlier.remote.iter().map(|site| site.time).max().unwrap_or(0);
        self.remote.iter().all(|site| site.state == SiteState::Down || site.time > then)
    }
}
