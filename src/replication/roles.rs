//! Turns one volume's mirroring on and off, demotes it and resyncs it. Each step can be repeated.

use rustix::io::Errno;

use super::member::Member;
use crate::ceph::{Features, Image, MirrorMode, Mirroring, SiteState, SnapshotKind};
use crate::error::{Error, Result, bail, ensure};
use crate::progress::step;
use crate::volume::{ReplicationClass, ensure_unused};

impl Member<'_> {
    pub fn enable(&mut self, class: &ReplicationClass) -> Result<()> {
        if self.mirroring == Mirroring::Disabling {
            self.disable(class)?;
        }
        if self.mirroring != Mirroring::Off {
            // Nothing may stand in the way of a failover, which begins with this call.
            let fits = self.mirroring == Mirroring::Secondary || self.stored.peek()?.mirror_mode()? == class.mode;
            ensure!(fits, Precondition, "{} is mirrored with another mirroringMode; disable that first", self.stored);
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
        self.ensure_parent_is_no_obstacle(class)?;
        self.ensure_trimmed()?;
        self.claim_for_mirroring()?;
        step(format_args!("enabling the mirroring of {}", self.stored));
        self.open()?.enable_mirroring(class.mode)?;
        self.mirroring = Mirroring::Primary;
        Ok(())
    }

    /// rbd-mirror reads a snapshot's data by the number of a later one, and takes zeros if that
    /// has been removed and not yet trimmed.
    fn ensure_trimmed(&self) -> Result<()> {
        let stored = &self.stored;
        let snapshots = stored.peek()?.snapshots()?;
        let Some(oldest) = snapshots.iter().find(|snapshot| snapshot.kind == SnapshotKind::User) else { return Ok(()) };
        ensure!(
            !stored.pool.is_trimming_after(&stored.image_id, stored.header.data_pool, oldest)?,
            Busy,
            "Ceph is still trimming snapshots, and until then would mirror {stored} wrongly; retry"
        );
        Ok(())
    }

    /// librbd accepts a clone of a deleted snapshot, which then never arrives. With mirror snapshots,
    /// the other site loses what a write has copied up from the parent.
    pub fn ensure_parent_is_no_obstacle(&self, class: &ReplicationClass) -> Result<()> {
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
            class.mode == MirrorMode::Journal,
            Precondition,
            "{stored} is a clone, which snapshot mirroring would corrupt; set flattenMode to force"
        );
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
                reports.remote.iter().any(|site| site.state == SiteState::Stopped),
                Unavailable,
                "no other site reports being the primary, so {stored} may be the only good copy; retry once one does"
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
