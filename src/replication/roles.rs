//! Turns one volume's mirroring on and off, and changes its role. Each step can be repeated.

use std::time::Duration;

use rustix::io::Errno;

use super::Promotion;
use super::member::Member;
use crate::ceph::{Features, Image, MirrorMode, Mirroring, SiteState};
use crate::error::{Error, Kind, Result, bail, ensure};
use crate::progress::{poll, step};
use crate::volume::{ReplicationClass, ensure_unused};

/// A demotion needs a moment to arrive, and the refusal that would come instead makes the caller use force.
const DEMOTION_PATIENCE: Duration = Duration::from_secs(5);

impl Member<'_> {
    pub fn enable(&mut self, class: &ReplicationClass) -> Result<()> {
        if self.mirroring == Mirroring::Disabling {
            self.disable(class)?;
        }
        if self.mirroring != Mirroring::Off {
            return self.claim_for_mirroring();
        }
        let (stored, pool) = (&self.stored, &self.stored.pool);
        ensure!(
            pool.mirrors_single_images()?,
            Precondition,
            "pool {pool} is not set up for this; run `rbd mirror pool enable {pool} image`"
        );
        ensure!(
            class.mode == MirrorMode::Snapshot || stored.header.features.contains(Features::JOURNALING),
            Precondition,
            "{stored} lacks the feature journaling; use mirroringMode snapshot"
        );
        self.ensure_parent_is_mirrored(class)?;
        self.claim_for_mirroring()?;
        step(format_args!("enabling the mirroring of {}", self.stored));
        self.open()?.enable_mirroring(class.mode)?;
        self.mirroring = Mirroring::Primary;
        Ok(())
    }

    /// librbd accepts a clone of a deleted snapshot, which then never arrives.
    pub fn ensure_parent_is_mirrored(&self, class: &ReplicationClass) -> Result<()> {
        let stored = &self.stored;
        let Some((parent, is_deleted)) = stored.peek()?.parent_link()? else {
            return stored.ensure_not_being_flattened();
        };
        if class.flatten {
            ensure!(
                self.volumes.flatten(&self.session, stored)?,
                Precondition,
                "{stored} cannot be flattened: it lacks deep-flatten, or has clones made by hand"
            );
            bail!(Busy, "{stored} is being flattened, and can be mirrored after that; retry");
        }
        ensure!(
            !is_deleted && Image::peek(&parent.pool, &parent.id)?.mirroring()? == Mirroring::Primary,
            Precondition,
            "{stored} is a clone of {}/{}, which the other site does not get; set flattenMode to force",
            parent.pool,
            parent.name
        );
        Ok(())
    }

    pub fn disable(&mut self, class: &ReplicationClass) -> Result<()> {
        match self.mirroring {
            Mirroring::Off => return Ok(()),
            Mirroring::Secondary => {
                let local = self.stored.peek()?.mirror_reports()?.local;
                ensure!(
                    local.state == SiteState::Replaying,
                    Invalid,
                    "{} is a secondary copy that follows no primary ({local}); promote it, or resync it",
                    self.stored
                );
                return Ok(());
            }
            Mirroring::Primary => self.remove_schedule(class),
            Mirroring::Disabling => {}
        }
        self.note_shared_keys()?;
        step(format_args!("disabling the mirroring of {}", self.stored));
        let image = self.open()?;
        image.disable_mirroring(class.force).map_err(|cause| match cause.errno {
            Errno::BUSY => Error::from(cause).about("if it has mirrored clones, disable those first"),
            _ => cause.into(),
        })?;
        self.mirroring = image.mirroring()?;
        ensure!(self.mirroring == Mirroring::Off, Busy, "the mirroring of {} is being disabled; retry", self.stored);
        Ok(())
    }

    pub(super) fn ensure_mirrored(&self) -> Result<()> {
        ensure!(
            matches!(self.mirroring, Mirroring::Primary | Mirroring::Secondary),
            Invalid,
            "{} is not mirrored; enable its replication first",
            self.stored
        );
        Ok(())
    }

    pub fn promote(&mut self, class: &ReplicationClass, force: bool) -> Result<Promotion> {
        self.ensure_mirrored()?;
        if self.mirroring == Mirroring::Secondary {
            if force {
                step(format_args!("forcing the promotion of {} (if this lasts, restart rbd-mirror)", self.stored));
                self.open()?.promote(true)?;
                tracing::warn!("promoted {} by force; what the other site had not sent is not in it", self.stored);
            } else if let refusal @ Promotion::NeedsForce(_) = self.promote_in_order()? {
                return Ok(refusal);
            }
            self.mirroring = Mirroring::Primary;
            // The promotion may have rolled the record back with the data.
            self.stored = self.stored.reread()?.unwrap_or_else(|| self.stored.clone());
        }
        self.claim_for_mirroring()?;
        self.add_schedule(class).map(|()| Promotion::Done)
    }

    fn promote_in_order(&self) -> Result<Promotion> {
        step(format_args!("promoting {}", self.stored));
        let promoted = poll(DEMOTION_PATIENCE, || match self.open()?.promote(false) {
            Err(cause) if cause.errno == Errno::BUSY => Ok(None),
            other => other.map(Some).map_err(Error::from),
        })?;
        if promoted.is_some() {
            return Ok(Promotion::Done);
        }
        let reports = self.stored.peek()?.mirror_reports()?;
        ensure!(
            !reports.is_demotion_on_its_way(),
            Unavailable,
            "the other site has demoted {}, and its last writes are on their way; retry",
            self.stored
        );
        Ok(Promotion::NeedsForce(format!(
            "{} has not been demoted on the other site; demote it there, or use force",
            self.stored
        )))
    }

    /// What is written after a demotion reaches no other site.
    pub fn ensure_idle(&self) -> Result<()> {
        if self.mirroring == Mirroring::Primary { ensure_unused(&self.stored, &self.stored.peek()?) } else { Ok(()) }
    }

    pub fn demote(&mut self, force: bool) -> Result<()> {
        self.ensure_mirrored()?;
        if self.mirroring == Mirroring::Secondary {
            return Ok(());
        }
        self.stored.in_turn(|turn| {
            if !force {
                self.ensure_idle()?;
            }
            step(format_args!("demoting {}", self.stored));
            let image = self.open()?;
            turn.confirm()?;
            Ok(image.demote()?)
        })
    }

    /// Discards the copy only with `force`, and only if rbd-mirror has given up on it.
    pub fn resync(&mut self, force: bool) -> Result<bool> {
        self.ensure_mirrored()?;
        let stored = &self.stored;
        ensure!(self.mirroring == Mirroring::Secondary, Invalid, "{stored} is the primary; demote it first");
        let image = stored.peek()?;
        let reports = image.mirror_reports()?;
        let local = &reports.local;
        // A report from before the image is about the copy that the last resync has replaced.
        if local.state == SiteState::Error && local.time > image.creation_time()? {
            ensure!(
                force,
                Internal,
                "{stored} cannot follow the primary ({local}); a resync with force replaces it, and discards what only this site has"
            );
            ensure!(
                reports.remote.iter().all(|site| site.state != SiteState::Unknown),
                Unavailable,
                "no site has been promoted, so {stored} may be the only good copy; promote one first"
            );
            ensure_unused(stored, &image)?;
            self.open()?.request_resync()?;
            bail!(Unavailable, "{stored} is being replaced with the primary's data; retry");
        }
        let is_ready = !reports.remote.is_empty()
            && reports.remote.iter().chain([local]).all(|site| site.state == SiteState::Unknown);
        ensure!(
            is_ready || local.has_synced(),
            Internal,
            "{stored} has not synced with a primary yet ({local}); retry"
        );
        Ok(is_ready)
    }
}

/// Waiting comes before force, and force before a member that could never be promoted.
pub fn joint_promotion(outcomes: Vec<Result<Promotion>>) -> Result<Promotion> {
    let urgency = |outcome: &Result<Promotion>| match outcome {
        Err(error) if matches!(error.kind, Kind::Unavailable | Kind::Busy) => 3,
        Ok(Promotion::NeedsForce(_)) => 2,
        Err(_) => 1,
        Ok(Promotion::Done) => 0,
    };
    outcomes.into_iter().max_by_key(urgency).unwrap_or(Ok(Promotion::Done))
}
