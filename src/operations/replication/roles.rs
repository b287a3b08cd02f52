//! Turns one volume's mirroring on and off, demotes it and resyncs it. Each step can be repeated.

use rustix::io::Errno;

use super::member::Member;
use super::new_primary;
use super::records::{forget_what_was_sent, noting_all_as_sent, send_records};
use super::schedule::remove_schedule;
use crate::ceph::{Features, Image, MirrorMode, Mirroring, PoolMirrorMode, SiteReport, SiteState, SnapshotKind};
use crate::error::{Error, Result, bail, ensure};
use crate::operations::chain_limits::queue_flatten;
use crate::params::ReplicationClass;
use crate::progress::step;
use crate::store::ensure_unused;
use crate::store::locks::MappingLock;
use crate::store::snapshot::chain;
use crate::store::volume::torn_copy;

pub fn enable(member: &mut Member<'_>, class: &ReplicationClass) -> Result<()> {
    if member.mirroring == Mirroring::Disabling {
        disable(member, class)?;
    }
    if member.mirroring != Mirroring::Off {
        // Nothing may stand in the way of a failover, which begins with this call.
        let fits = member.mirroring == Mirroring::Secondary || member.image.peek()?.mirror_mode()? == class.mode;
        ensure!(fits, Precondition, "{} is mirrored with another mirroringMode; disable that first", member.image);
        return member.claim_for_mirroring();
    }
    let (image, pool) = (&member.image, &member.image.pool);
    let state = match pool.mirror_mode()? {
        Some(PoolMirrorMode::Image) => None,
        Some(PoolMirrorMode::InitOnly) => {
            Some("has the mirror mode init-only, in which only its namespaces are mirrored")
        }
        _ => Some("is not set up for this"),
    };
    if let Some(state) = state {
        bail!(Precondition, "pool {pool} {state}; run `rbd mirror pool enable {pool} image`");
    }
    ensure!(
        class.mode == MirrorMode::Snapshot || image.header.features.contains(Features::JOURNALING),
        Precondition,
        "{image} lacks the feature journaling; use mirroringMode snapshot"
    );
    torn_copy::ensure_not_torn(image)?;
    ensure_parent_is_no_obstacle(member, class)?;
    ensure_trimmed(member)?;
    // An interrupted disable, or an export of a mirrored image, can have left the marker of a promotion.
    new_primary::unmark(image)?;
    member.claim_for_mirroring()?;
    step(format_args!("enabling the mirroring of {}", member.image));
    noting_all_as_sent(member, || Ok(member.open()?.enable_mirroring(class.mode)?))?;
    member.mirroring = Mirroring::Primary;
    Ok(())
}

/// rbd-mirror reads a snapshot's data by the number of a later one, and takes zeros if that
/// has been removed and not yet trimmed.
fn ensure_trimmed(member: &Member<'_>) -> Result<()> {
    let image = &member.image;
    let snapshots = image.peek()?.snapshots()?;
    let Some(oldest) = snapshots.iter().find(|snapshot| snapshot.kind == SnapshotKind::User) else { return Ok(()) };
    ensure!(
        !image.pool.is_trimming_after(&image.image_id, image.header.data_pool, oldest)?,
        Busy,
        "Ceph is still trimming snapshots, and until then would mirror {image} wrongly; retry"
    );
    Ok(())
}

/// librbd accepts a clone of a deleted snapshot, which then never arrives. With mirror snapshots,
/// the other site loses what a write has copied up from the parent.
pub fn ensure_parent_is_no_obstacle(member: &Member<'_>, class: &ReplicationClass) -> Result<()> {
    let image = &member.image;
    let Some((parent, is_deleted)) = image.peek()?.parent_link()? else {
        return chain::ensure_not_being_flattened(image);
    };
    if class.flatten {
        ensure!(
            queue_flatten(member.controller, &member.session, image)?,
            Precondition,
            "{image} cannot be flattened: it lacks deep-flatten, or has clones made by hand"
        );
        bail!(Busy, "{image} is being flattened, and can be mirrored after that; retry");
    }
    ensure!(
        class.mode == MirrorMode::Journal,
        Precondition,
        "{image} is a clone, which snapshot mirroring would corrupt; set flattenMode to force"
    );
    ensure!(
        !is_deleted && Image::peek(&parent.pool, &parent.id)?.mirroring()? == Mirroring::Primary,
        Precondition,
        "{image} is a clone of {}/{}, which the other site does not get; set flattenMode to force",
        parent.pool,
        parent.name
    );
    Ok(())
}

pub fn disable(member: &mut Member<'_>, class: &ReplicationClass) -> Result<()> {
    match member.mirroring {
        Mirroring::Off => return Ok(()),
        Mirroring::Secondary => {
            let local = member.image.peek()?.mirror_reports()?.local;
            ensure!(
                local.state == SiteState::Replaying,
                Invalid,
                "{} is a secondary copy that follows no primary ({local}); promote it, or resync it",
                member.image
            );
            return Ok(());
        }
        Mirroring::Primary => remove_schedule(member, class),
        Mirroring::Disabling => {}
    }
    member.note_shared_keys()?;
    forget_what_was_sent(member)?;
    step(format_args!("disabling the mirroring of {}", member.image));
    let opened = member.open()?;
    opened.disable_mirroring(class.force).map_err(|cause| match cause.errno {
        Errno::BUSY => Error::from(cause).about("if it has mirrored clones, disable those first"),
        _ => cause.into(),
    })?;
    member.mirroring = opened.mirroring()?;
    ensure!(member.mirroring == Mirroring::Off, Busy, "the mirroring of {} is being disabled; retry", member.image);
    new_primary::unmark(&member.image)
}

pub fn ensure_mirrored(member: &Member<'_>) -> Result<()> {
    ensure!(
        matches!(member.mirroring, Mirroring::Primary | Mirroring::Secondary),
        Invalid,
        "{} is not mirrored; enable its replication first",
        member.image
    );
    Ok(())
}

/// A demotion without force must bring every write to the other site. Nothing that is written afterwards gets there.
pub fn ensure_may_be_demoted(member: &Member<'_>) -> Result<()> {
    if member.mirroring != Mirroring::Primary {
        return Ok(());
    }
    ensure_unused(&member.image, &member.image.peek()?)?;
    new_primary::ensure_demotion_strands_no_writes(&member.image)
}

pub fn demote(member: &mut Member<'_>, force: bool) -> Result<()> {
    ensure_mirrored(member)?;
    if member.mirroring == Mirroring::Secondary {
        return Ok(());
    }
    let _mapping_lock = MappingLock::take(&member.image.pool, &member.image.image_id)?;
    if !force {
        ensure_may_be_demoted(member)?;
    }
    // The demotion's own mirror snapshot carries them otherwise.
    if member.image.peek()?.mirror_mode()? == MirrorMode::Journal {
        send_records(member)?;
    }
    step(format_args!("demoting {}", member.image));
    Ok(member.open()?.demote()?)
}

/// Discards the copy only with `force`, and only if rbd-mirror has given up on it.
pub fn resync(member: &mut Member<'_>, force: bool) -> Result<bool> {
    ensure_mirrored(member)?;
    let image = &member.image;
    ensure!(member.mirroring == Mirroring::Secondary, Invalid, "{image} is the primary; demote it first");
    let opened = image.peek()?;
    let reports = opened.mirror_reports()?;
    let local = &reports.local;
    // A report from before the image is about the copy that the last resync has replaced.
    if local.state == SiteState::Error && local.time > opened.creation_time()? {
        ensure!(
            force,
            Internal,
            "{image} cannot follow the primary ({local}); a resync with force replaces it, and discards what only this site has"
        );
        ensure!(
            reports.remote.iter().any(SiteReport::is_primary),
            Unavailable,
            "no other site reports being the primary, so {image} may be the only good copy; retry once one does"
        );
        ensure_unused(image, &opened)?;
        member.open()?.request_resync()?;
        bail!(Unavailable, "{image} is being replaced with the primary's data; retry");
    }
    let is_ready =
        !reports.remote.is_empty() && reports.remote.iter().chain([local]).all(|site| site.state == SiteState::Unknown);
    ensure!(is_ready || local.has_synced(), Internal, "{image} has not synced with a primary yet ({local}); retry");
    Ok(is_ready)
}
