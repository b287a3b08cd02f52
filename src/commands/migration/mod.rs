//! `move`: takes a volume with its snapshots to another pool, data pool or cluster, under the same IDs.
//!
//! Under the move's lock in both pools, in this order:
//!
//! 1. Note the destination on the volume's image.
//! 2. Copy it to a new image, in passes, while it is in use (`copy`).
//! 3. When it is idle, keep the nodes out, copy the rest, and decide (`changeover`, `store::landing`).
//! 4. Move the source to the trash, where it stays for the volume's retention.
//!
//! Until the decision the source is the volume and needs no undoing, whatever becomes of the mover. A second run goes on
//! with the copy.

mod emptying;
mod out_of_scope;
mod way_back;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

pub use crate::operations::migration::target::MoveRequest;
pub use emptying::empty_pool;
use serde::Serialize;

use super::Scope;
use super::reports::catalogue::{Summary, timestamp};
use super::reports::snapshots::{ListedSnapshot, list_snapshots};
use super::selection::naming::adopted;
use crate::ceph::Pool;
use crate::cephcsi::entry_of;
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, error};
use crate::id::{ImageName, Reference};
use crate::limiter::Semaphore;
use crate::operations::catalog::{ensure_id_leads_to, ensure_same_image, session_of};
use crate::operations::cleanup::move_orphans;
use crate::operations::cleanup::purge::purge_now;
use crate::operations::migration::cutover::{Attempt, change_over};
use crate::operations::migration::passes::Migration;
use crate::operations::migration::target::{Destination, ensure_movable, place_of};
use crate::operations::{Controller, prepare_for_move};
use crate::progress::{self, poll};
use crate::resolve::lookup;
use crate::session::{Backend, Session};
use crate::store::locks::{CutoverLock, FlattenLock, MoveLock};
use crate::store::snapshot::chain;
use crate::store::{Home, MOVE_SNAPSHOT_PREFIX, VolumeImage, measure_all, occupants, remove_snapshots};
use crate::{fail_point, resolve};

/// How old the copy may get while the mover waits.
const PASS_INTERVAL: Duration = Duration::from_secs(30);
/// After a longer pass, another one makes the pause shorter.
const SHORT_PASS: Duration = Duration::from_secs(5);
const FIRST_PASSES: usize = 4;

#[derive(Clone, Copy, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Moved,
    /// It is in use. The copy stays for the next run.
    Copied,
    AlreadyThere,
    /// In a dry run.
    Possible,
    Cancelled,
    Refused,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    pub id: String,
    /// The claim, or else the name.
    pub name: String,
    pub from: String,
    pub to: Option<String>,
    pub outcome: Outcome,
    /// What it holds with its snapshots, in a dry run. Otherwise what this run has written.
    pub bytes: u64,
    /// How long no node could stage it.
    pub pause_seconds: Option<f64>,
    /// Why it has not been moved, or what is left to do.
    pub notes: Vec<String>,
}

/// An image that is to be moved: a volume's, a tombstone, or a snapshot of ceph-csi's.
enum Subject {
    Volume(Summary, VolumeImage),
    Tombstone(Summary, VolumeImage),
    Snapshot(Box<ListedSnapshot>),
}

struct Mover<'a> {
    controller: &'a Controller,
    request: &'a MoveRequest,
    copies: Arc<Semaphore>,
}

/// The volume's move comes last, after those of the snapshots that ceph-csi took of it.
pub fn move_volume(
    controller: &Controller,
    scope: &Scope,
    (volume, image): (Summary, VolumeImage),
    request: &MoveRequest,
) -> Result<Vec<Move>> {
    let (backend, mover) = (&controller.backend, Mover { controller, request, copies: Semaphore::new(1) });
    let mut subjects = Vec::new();
    if let Reference::CephCsi(_) = volume.id {
        let is_image =
            |snapshot: &ListedSnapshot| snapshot.is_of(&volume) && snapshot.holder.image_id != image.image_id;
        let scope = Scope { clusters: vec![image.pool.cluster().id().clone()], ..scope.clone() };
        subjects
            .extend(list_snapshots(backend, &scope, is_image, false)?.into_iter().map(Box::new).map(Subject::Snapshot));
    }
    let is_tombstone = image.state().is_retired() && !image.pool.has_trash_entry(&image.image_id)?;
    subjects.push(if is_tombstone { Subject::Tombstone(volume, image) } else { Subject::Volume(volume, image) });
    // One refusal leaves all as they are.
    for subject in &subjects {
        mover.check(subject)?;
    }
    way_back::warn_if_closed(&mover, &subjects);
    subjects.iter().map(|subject| mover.run(subject)).collect()
}

/// Gives up a move that has not been decided.
pub fn cancel_move(controller: &Controller, (volume, image): (Summary, VolumeImage), dry_run: bool) -> Result<Move> {
    let Some(home) = Home::awaiting(&image) else { bail!(NotFound, "{} is not being moved", volume.title()) };
    let mut report =
        Subject::Volume(volume, image.clone()).report(if dry_run { Outcome::Possible } else { Outcome::Cancelled });
    report.to = Some(home.to_string());
    if !dry_run {
        let _move_lock = MoveLock::take(&image.pool, &arriving_name(&image)?)?;
        let source = image.reread()?.ok_or_else(|| error!(Busy, "{image} has just been moved or deleted"))?;
        give_up(controller, &session_of(&controller.backend, &source, &Secrets::default())?, &source)?;
    }
    Ok(report)
}

impl Subject {
    fn image(&self) -> &VolumeImage {
        match self {
            Self::Volume(_, image) | Self::Tombstone(_, image) => image,
            Self::Snapshot(snapshot) => &snapshot.holder,
        }
    }

    fn report(&self, outcome: Outcome) -> Move {
        let (id, name) = match self {
            Self::Volume(volume, _) => (volume.id.to_string(), volume.title()),
            Self::Tombstone(volume, _) => (volume.id.to_string(), format!("{} (deleted)", volume.title())),
            Self::Snapshot(snapshot) => {
                let summary = &snapshot.summary;
                (
                    summary.id.as_ref().map(ToString::to_string).unwrap_or_default(),
                    format!("{} (snapshot)", summary.title()),
                )
            }
        };
        Move {
            id,
            name,
            from: place_of(self.image()),
            to: None,
            outcome,
            bytes: 0,
            pause_seconds: None,
            notes: Vec::new(),
        }
    }

    /// As it is now, and with a record.
    fn adopted(&self, backend: &Backend) -> Result<(Session, VolumeImage)> {
        let image = match self {
            Self::Volume(volume, image) => return adopted(backend, (volume, image.clone()), false),
            Self::Snapshot(snapshot) if snapshot.holder.record.is_none() => {
                let reference =
                    snapshot.summary.id.as_ref().ok_or_else(|| error!(Internal, "a snapshot has no handle"))?;
                let id = resolve::require_snapshot_id_or_adopt(backend, reference, &Secrets::default())?;
                let found =
                    resolve::require_snapshot(&lookup::connect(backend, &id.volume, &Secrets::default())?, &id)?;
                ensure_same_image(&snapshot.holder, &found.holder)?;
                found.holder
            }
            _ => self.image().clone(),
        };
        Ok((session_of(backend, &image, &Secrets::default())?, image))
    }
}

impl Mover<'_> {
    /// Changes nothing.
    fn check(&self, subject: &Subject) -> Result<Destination> {
        let (backend, image) = (&self.controller.backend, subject.image());
        if let Subject::Volume(volume, _) = subject {
            adopted(backend, (volume, image.clone()), true)?;
        } else {
            ensure_id_leads_to(backend, image, &Secrets::default())?;
        }
        let destination = self.request.destination_of(backend, image)?;
        if !destination.holds(image)? {
            ensure_movable(image)?;
            destination.ensure_fit_for(backend, &session_of(backend, image, &Secrets::default())?, image)?;
        }
        Ok(destination)
    }

    fn run(&self, subject: &Subject) -> Result<Move> {
        let (destination, image) = (self.check(subject)?, subject.image());
        let mut report = Move { to: Some(destination.to_string()), ..subject.report(Outcome::AlreadyThere) };
        if self.request.dry_run {
            if !destination.holds(image)? {
                report.outcome = Outcome::Possible;
                if way_back::is_closed_by(subject, &destination) {
                    report.notes.push(format!("it {}", way_back::CONSEQUENCE));
                }
                report.bytes = measure_all(&[image], &|| ())?.iter().map(|space| space.total).sum();
                report
                    .notes
                    .extend(occupants(image, &image.peek()?)?.map(|occupants| format!("it is in use by {occupants}")));
            }
            return Ok(report);
        }
        // An earlier run may have been killed at its end.
        self.remove_sources(image, &mut report)?;
        if destination.holds(image)? {
            return Ok(report);
        }
        let (session, source) = subject.adopted(&self.controller.backend)?;
        if let Some(moved) = self.copy_and_change_over(&session, source, &destination, &mut report)? {
            self.remove_sources(&moved, &mut report)?;
        }
        Ok(report)
    }

    /// Returns the new image, unless the volume is in use.
    fn copy_and_change_over(
        &self,
        session: &Session,
        found: VolumeImage,
        destination: &Destination,
        report: &mut Move,
    ) -> Result<Option<VolumeImage>> {
        let (arriving, target) = (arriving_name(&found)?, &destination.pool);
        let _here = MoveLock::take(&found.pool, &arriving)?;
        let mut source = found.reread()?.ok_or_else(|| error!(Busy, "{found} has just been moved or deleted"))?;
        if Home::awaiting(&source).is_some_and(|earlier| !earlier.is(target)) {
            give_up(self.controller, session, &source)?;
        }
        let _there = lock_other_pool(&source.pool, target, &arriving)?;
        // A flatten would take the parent from under the reads.
        let _flatten_lock =
            source.header.parent_pool.map(|_| FlattenLock::take(&source.pool, &source.image_id)).transpose()?;
        prepare_for_move(self.controller, session, &mut source)?;
        Home::set_awaiting(&source, Some(Home::of(target)))?;

        let mut copy = Migration::begin(source.clone(), destination, &arriving)?;
        let outcome = self.follow(&mut copy);
        report.bytes = copy.written;
        drop(copy);
        match outcome {
            Ok(Attempt::Moved(moved, pause)) => {
                (report.outcome, report.pause_seconds) = (Outcome::Moved, Some(pause.as_secs_f64()));
                Ok(Some(*moved))
            }
            Ok(Attempt::InUse(occupants)) => {
                report.outcome = Outcome::Copied;
                report
                    .notes
                    .push(format!("it is in use by {occupants}; run this again when it is idle, or with --wait"));
                Ok(None)
            }
            Err(_) if was_deleted(&source)? => {
                move_orphans::discard_target(target, &arriving)?;
                bail!(NotFound, "{source} was deleted while it was being moved")
            }
            Err(error) => Err(error),
        }
    }

    /// Keeps the copy up to date, until the changeover or for as long as it is asked to.
    fn follow(&self, copy: &mut Migration<'_>) -> Result<Attempt> {
        let retention = self.controller.settings.retention;
        loop {
            self.catch_up(copy)?;
            if !self.request.wait {
                return change_over(copy, retention);
            }
            let _cutover_lock = CutoverLock::take(&copy.source.pool, &copy.source.image_id)?;
            fail_point::named("move.waits");
            // A comparison in full must not keep a staging waiting.
            while copy.knows_what_has_changed() {
                progress::begin_stage("waiting until it is idle", 0);
                let opened = copy.source.peek()?;
                let is_idle = || occupants(&copy.source, &opened).map(|found| found.is_none().then_some(()));
                if poll(PASS_INTERVAL, is_idle)?.is_some() {
                    if let Some(moved @ Attempt::Moved(..)) = unless_busy(change_over(copy, retention))? {
                        return Ok(moved);
                    }
                } else if let Some(_permit) = self.copies.try_acquire() {
                    unless_busy(copy.pass())?;
                }
            }
        }
    }

    fn catch_up(&self, copy: &mut Migration<'_>) -> Result<()> {
        let _permit = self.copies.acquire_blocking(1);
        for _ in 1..FIRST_PASSES {
            let start = Instant::now();
            if unless_busy(copy.pass())?.is_some() && start.elapsed() < SHORT_PASS {
                return Ok(());
            }
        }
        copy.pass()
    }

    /// The volume is where it should be, so a failure here is only noted. A controller goes on with it.
    fn remove_sources(&self, volume: &VolumeImage, report: &mut Move) -> Result<()> {
        let Some(record) = volume.record.as_ref().filter(|_| volume.has_moved()) else { return Ok(()) };
        let (backend, id) = (&self.controller.backend, &record.id);
        let mut clusters = backend.config.mapped_clusters(&id.cluster)?;
        clusters.extend(backend.config.cluster(&id.cluster).map(|entry| entry.id.clone()));
        clusters.dedup();
        for cluster in clusters {
            let removed = backend.connect(&cluster, &Secrets::default()).and_then(|session| {
                let mut sources = lookup::seek(id, |sought| sought.departed_in(&session))?;
                // A backup of a source has the source's name and record too.
                sources.retain(|source| source.is_original() != Some(false));
                sources
                    .iter()
                    .try_for_each(|source| self.remove_source(&session.within(source.pool.namespace()), source, report))
            });
            report.notes.extend(removed.err().map(|error| format!("its old image may not be removed yet: {error}")));
        }
        Ok(())
    }

    fn remove_source(&self, session: &Session, source: &VolumeImage, report: &mut Move) -> Result<()> {
        remove_journal_entry(&self.controller.backend, session, source)?;
        let clones = chain::clones_in_the_way(source)?;
        move_orphans::finish_move_and_retire_source(session, source)?;
        if let Some(note) = retention_note(source) {
            report.notes.push(format!("its old image {note}"));
            return Ok(());
        }
        if !clones.is_empty() {
            let names: Vec<_> = clones.iter().map(|clone| format!("{}/{}", clone.pool, clone.name)).collect();
            report.notes.push(format!(
                "its old image stays in the trash until these clones are flattened or moved: {}",
                names.join(", ")
            ));
            return Ok(());
        }
        progress::begin_stage("freeing the old image", 0);
        unless_busy(purge_now(self.controller, session, &source.pool, Some(&source.image_id))).map(drop)
    }
}

/// For the source of a finished move, if its retention has not ended.
fn retention_note(source: &VolumeImage) -> Option<String> {
    let left = source.record.as_ref()?.retention_left();
    if source.departure().is_none() || left.is_zero() {
        return None;
    }
    Some(format!(
        "stays in the trash until {}, for the volume's retention; `rbd-csi rbd -- trash rm --force {}/{}` frees it now",
        timestamp(SystemTime::now() + left.min(Duration::from_secs(u32::MAX.into()))),
        source.pool,
        source.image_id
    ))
}

fn arriving_name(source: &VolumeImage) -> Result<ImageName> {
    Ok(source.name.arriving(source.own_record()?.id.token.generation))
}

fn lock_other_pool(source: &Pool, target: &Pool, arriving: &ImageName) -> Result<Option<MoveLock>> {
    (!source.is_same_as(target)?).then(|| MoveLock::take(target, arriving)).transpose()
}

/// Call it under the move's lock in the source's pool, with the source as read under that.
fn give_up(controller: &Controller, session: &Session, source: &VolumeImage) -> Result<()> {
    let arriving = arriving_name(source)?;
    if let Some(pool) = Home::awaiting(source).map(|home| home.open(session)).transpose()?.flatten() {
        let _there = lock_other_pool(&source.pool, &pool, &arriving)?;
        let copy = pool.image_id(&arriving)?;
        move_orphans::discard_target(&pool, &arriving)?;
        let session = session.in_cluster(pool.cluster().id())?;
        copy.map(|copy| unless_busy(purge_now(controller, &session, &pool, Some(&copy)))).transpose()?;
    }
    remove_snapshots(source, |snapshot| snapshot.name.starts_with(MOVE_SNAPSHOT_PREFIX))?;
    Home::set_awaiting(source, None)
}

/// ceph-csi's entry would lead to nothing.
fn remove_journal_entry(backend: &Backend, session: &Session, source: &VolumeImage) -> Result<()> {
    let under_its_name = VolumeImage { name: source.name.original(), ..source.clone() };
    let Some((_, entry)) = entry_of(&under_its_name)? else { return Ok(()) };
    // `hand-back` has written the entry anew for an image that is in this pool again.
    let successor = source.pool.image_id(&under_its_name.name)?.filter(|id| *id != source.image_id);
    if successor.is_some() && entry.image_id() == successor {
        return Ok(());
    }
    entry.remove(session, &backend.instance)
}

/// Only if its record says so. An image that is simply gone may have been removed after the decision.
fn was_deleted(source: &VolumeImage) -> Result<bool> {
    let now = VolumeImage::numbered(&source.pool, &source.image_id)?;
    let now = now
        .map_or_else(|| VolumeImage::read(&source.pool, &source.name, source.image_id.clone()), |now| Ok(Some(now)))?;
    let Some(now) = now.filter(|now| now.record.is_some() && now.departure().is_none()) else { return Ok(false) };
    Ok((now.state().is_retired() && source.state().is_live()) || now.pool.has_trash_entry(&now.image_id)?)
}

/// `None` if other work was in the way.
fn unless_busy<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == Kind::Busy => {
            tracing::debug!("{error}");
            std::thread::sleep(Duration::from_millis(500));
            Ok(None)
        }
        other => other.map(Some),
    }
}
