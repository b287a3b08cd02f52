//! Makes a copy the primary. A refusal makes the caller use force, so it is given only once the
//! other site is known not to have demoted, or to be down.

use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::member::Member;
use crate::ceph::{Demotion, Features, MirrorMode, MirrorReports, Mirroring, SiteState};
use crate::error::{Kind, Result, bail, ensure};
use crate::progress::step;

/// A demotion needs a moment to arrive.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
/// A daemon reports every 30 s, and counts as down after as long.
const MOST_PATIENCE: Duration = Duration::from_secs(35);
const PAUSE: Duration = Duration::from_millis(500);

/// The caller forces a promotion that is refused in this one way, so it is no error among others.
#[must_use]
pub enum Promotion {
    Done,
    NeedsForce(String),
}

impl Member<'_> {
    /// `asked` is when the call began, so that the members of a group share one wait.
    pub fn promote(&mut self, force: bool, asked: Instant) -> Result<Promotion> {
        self.ensure_mirrored()?;
        if self.mirroring == Mirroring::Primary && self.stored.header.features.contains(Features::NON_PRIMARY) {
            // librbd clears that last. Only another promotion does it for one that was cut short.
            self.demote(true)?;
            self.open()?.promote(false)?;
        }
        if self.mirroring == Mirroring::Secondary {
            if force {
                self.promote_by_force()?;
            } else if let refusal @ Promotion::NeedsForce(_) = self.promote_in_order(asked)? {
                return Ok(refusal);
            }
            self.mirroring = Mirroring::Primary;
            // The promotion may have rolled the record back with the data.
            self.stored = self.stored.reread()?.unwrap_or_else(|| self.stored.clone());
        }
        self.claim_for_mirroring().map(|()| Promotion::Done)
    }

    fn promote_by_force(&self) -> Result<()> {
        let stored = &self.stored;
        ensure!(
            stored.peek()?.demotion()? != Demotion::Arriving,
            Unavailable,
            "{stored} has only part of the other site's last writes; wait for the rest, or if that site is lost, \
             take the torn image with `rbd mirror image promote --force`"
        );
        step(format_args!("forcing the promotion of {stored} (if this lasts, restart rbd-mirror)"));
        self.open()?.promote(true)?;
        tracing::warn!("promoted {stored} by force; what the other site had not sent is not in it");
        Ok(())
    }

    fn promote_in_order(&self, asked: Instant) -> Result<Promotion> {
        let stored = &self.stored;
        let (first, at_first) = stored.peek().and_then(|image| Ok((image.mirror_reports()?, image.demotion()?)))?;
        loop {
            let image = stored.peek()?;
            step(format_args!("waiting for the other site's demotion of {stored}"));
            let (demotion, reports) = (image.demotion()?, image.mirror_reports()?);
            let is_latest =
                demotion == Demotion::Complete || (demotion == Demotion::Own && !reports.may_hide_a_promotion());
            if is_latest || image.mirror_mode()? == MirrorMode::Journal {
                match self.open()?.promote(false) {
                    Err(cause) if cause.errno == Errno::BUSY => {}
                    promoted => return Ok(promoted.map(|()| Promotion::Done)?),
                }
            }
            let waited = asked.elapsed();
            if waited >= LEAST_PATIENCE {
                if demotion == Demotion::Arriving || reports.tell_of_demotion() {
                    bail!(
                        Unavailable,
                        "the other site has demoted {stored}, and its last writes are on their way ({}); retry",
                        reports.local
                    );
                }
                let is_silent = reports.remote.iter().all(|site| site.state == SiteState::Down);
                let is_advancing = matches!(demotion, Demotion::Absent(Some(_))) && demotion != at_first;
                ensure!(
                    !(is_silent && is_advancing),
                    Unavailable,
                    "{stored} is still being copied from a site that does not report; retry"
                );
                if waited >= MOST_PATIENCE || reports.are_fresher_than(&first) {
                    return Ok(Promotion::NeedsForce(format!(
                        "{stored} has not been demoted on the other site; demote it there, or use force"
                    )));
                }
            }
            std::thread::sleep(PAUSE);
        }
    }
}

impl MirrorReports {
    /// No other site calls itself the primary, and this copy can still follow.
    fn tell_of_demotion(&self) -> bool {
        self.local.state != SiteState::Error
            && !self.remote.is_empty()
            && self.remote.iter().all(|site| site.state == SiteState::Unknown)
    }

    /// Another site is the primary, or could have been without this one hearing of it.
    fn may_hide_a_promotion(&self) -> bool {
        self.remote.iter().any(|site| {
            site.state == SiteState::Stopped || (site.state != SiteState::Down && self.local.state == SiteState::Down)
        })
    }

    /// Every other site has spoken since, or is down.
    fn are_fresher_than(&self, earlier: &Self) -> bool {
        let then = earlier.remote.iter().map(|site| site.time).max().unwrap_or(0);
        self.remote.iter().all(|site| site.state == SiteState::Down || site.time > then)
    }
}

impl Promotion {
    /// Waiting comes before force, and force before a member that could never be promoted.
    pub(super) fn of_group(outcomes: Vec<Result<Self>>) -> Result<Self> {
        let urgency = |outcome: &Result<Self>| match outcome {
            Err(error) if matches!(error.kind, Kind::Unavailable | Kind::Busy) => 3,
            Ok(Self::NeedsForce(_)) => 2,
            Err(_) => 1,
            Ok(Self::Done) => 0,
        };
        outcomes.into_iter().max_by_key(urgency).unwrap_or(Ok(Self::Done))
    }
}
