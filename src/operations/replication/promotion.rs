//! PromoteVolume for one copy: waits for the other site's demotion, or goes without it by force.

use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::member::Member;
use super::new_primary;
use super::promotion_proof::{Observation, Verdict, after_waiting, may_force, may_promote};
use super::roles::{self, ensure_mirrored};
use crate::ceph::{Features, Image, Mirroring};
use crate::error::{Kind, Result, bail, ensure};
use crate::progress::step;

const PAUSE: Duration = Duration::from_millis(500);

/// The caller forces a promotion that is refused in this one way, so it is no error among others.
#[must_use]
pub enum Promotion {
    Done,
    NeedsForce(String),
}

/// `asked` is when the call began, so that the members of a group share one wait.
pub fn promote(member: &mut Member<'_>, force: bool, asked: Instant) -> Result<Promotion> {
    ensure_mirrored(member)?;
    if member.mirroring == Mirroring::Primary && member.image.header.features.contains(Features::NON_PRIMARY) {
        // librbd clears that last. Only another promotion does it for one that was cut short.
        new_primary::mark(&member.image)?;
        roles::demote(member, true)?;
        member.open()?.promote(false)?;
    }
    if member.mirroring == Mirroring::Secondary {
        new_primary::mark(&member.image)?;
        if force {
            promote_by_force(member)?;
        } else if let refusal @ Promotion::NeedsForce(_) = promote_in_order(member, asked)? {
            return Ok(refusal);
        }
        member.mirroring = Mirroring::Primary;
        // The promotion may have rolled the record back with the data.
        member.image = member.image.reread()?.unwrap_or_else(|| member.image.clone());
    }
    new_primary::unmark_if_caught_up(&member.image)?;
    member.claim_for_mirroring().map(|()| Promotion::Done)
}

fn promote_by_force(member: &Member<'_>) -> Result<()> {
    let image = &member.image;
    ensure!(
        may_force(image.peek()?.demotion()?),
        Unavailable,
        "{image} has only part of the other site's last writes; wait for the rest, or if that site is lost, \
         take the torn image with `rbd mirror image promote --force`"
    );
    step(format_args!("forcing the promotion of {image} (if this lasts, restart rbd-mirror)"));
    member.open()?.promote(true)?;
    tracing::warn!("promoted {image} by force; what the other site had not sent is not in it");
    Ok(())
}

fn promote_in_order(member: &Member<'_>, asked: Instant) -> Result<Promotion> {
    let image = &member.image;
    let observe = |opened: &Image| {
        Result::<_>::Ok(Observation { demotion: opened.demotion()?, reports: opened.mirror_reports()? })
    };
    let first = observe(&image.peek()?)?;
    loop {
        let opened = image.peek()?;
        step(format_args!("waiting for the other site's demotion of {image}"));
        let now = observe(&opened)?;
        if may_promote(opened.mirror_mode()?, &now) {
            match member.open()?.promote(false) {
                Err(cause) if cause.errno == Errno::BUSY => {}
                Err(cause) if cause.errno == Errno::ROFS => {
                    bail!(Unavailable, "rbd-mirror has not let go of {image} yet; retry")
                }
                promoted => return Ok(promoted.map(|()| Promotion::Done)?),
            }
        }
        match after_waiting(asked.elapsed(), &first, &now) {
            Verdict::Wait => std::thread::sleep(PAUSE),
            Verdict::DemotionArriving => bail!(
                Unavailable,
                "the other site has demoted {image}, and its last writes are on their way ({}); retry",
                now.reports.local
            ),
            Verdict::StillCopying => {
                bail!(Unavailable, "{image} is still being copied from a site that does not report; retry")
            }
            Verdict::NeedsForce => {
                let reason = format!("{image} has not been demoted on the other site; demote it there, or use force");
                return Ok(Promotion::NeedsForce(reason));
            }
        }
    }
}

impl Promotion {
    /// Waiting comes before force, and force before a member that could never be promoted.
    pub fn of_group(outcomes: Vec<Result<Self>>) -> Result<Self> {
        let urgency = |outcome: &Result<Self>| match outcome {
            Err(error) if matches!(error.kind(), Kind::Unavailable | Kind::Busy) => 3,
            Ok(Self::NeedsForce(_)) => 2,
            Err(_) => 1,
            Ok(Self::Done) => 0,
        };
        outcomes.into_iter().max_by_key(urgency).unwrap_or(Ok(Self::Done))
    }
}
