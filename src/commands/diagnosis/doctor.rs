//! `doctor`: checks the config, the clusters, the pools and each image for problems. The command changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::{machine, orphans};
use crate::ceph::{Pool, TrashEntry};
use crate::commands::Scope;
use crate::commands::kubernetes::persistent_volumes::PersistentVolume;
use crate::commands::reports::catalogue::VolumeSummary;
use crate::config::{ConfigState, Secrets};
use crate::error::Result;
use crate::finding::Finding;
use crate::host::mapping::Mounter;
use crate::id::{ClusterId, Uuid, is_image_name};
use crate::operations::ChainLimits;
use crate::operations::catalog::{CatalogEntry, cluster_name_of, read_pool};
use crate::operations::import::describe_import_problem;
use crate::resolve::read_only::{self, AttemptedMoves, Unresolved};
use crate::session::{Backend, Session};
use crate::store::locks::{LockedName, MoveLock};
use crate::store::migration::cutover;
use crate::store::snapshot::chain;
use crate::store::volume::repair;
use crate::store::{
    ImageUser, MAX_ANCESTORS, SnapshotInventory, SnapshotState, State, VolumeImage, ancestors, pending_key_removals,
    snapshot_records, users_of,
};

/// How long an image may stay in the trash after its retention has ended, before `doctor` reports it.
/// This is longer than the interval of a controller's cleanup, and longer than the purge of most images.
const OVERDUE: Duration = Duration::from_secs(15 * 60);

#[derive(Default, Serialize)]
pub struct Diagnosis {
    pub clusters: usize,
    pub images: usize,
    pub findings: Vec<Finding>,
    #[serde(skip)]
    pub volumes: Vec<VolumeSummary>,
    /// The IDs whose record is on a moved, renamed or copied image.
    /// Each maps to the `import` command that connects the ID to that image.
    #[serde(skip)]
    displaced: BTreeMap<String, String>,
}

struct Doctor<'a> {
    backend: &'a Backend,
    scope: &'a Scope,
    chain: ChainLimits,
    diagnosis: Diagnosis,
}

pub fn doctor(
    backend: &Backend,
    scope: &Scope,
    chain: ChainLimits,
    mounter: Mounter,
    pvs: Option<Vec<PersistentVolume<'_>>>,
) -> Diagnosis {
    let mut doctor = Doctor {
        backend,
        scope,
        chain,
        diagnosis: Diagnosis { findings: machine::check(mounter), ..Diagnosis::default() },
    };
    let config = &backend.config;
    let state = config.state();
    if state != ConfigState::Ok {
        let faults = config.faults().iter().map(|fault| format!(": {fault}")).collect::<String>();
        doctor.report(Finding::blocker(
            config.path().display(),
            format!("it is {state}{faults}; write it as docs/configuration.md shows"),
        ));
    }
    for misspelling in config.misspelt_keys() {
        doctor.report(Finding::blocker(config.path().display(), misspelling));
    }
    for cluster in scope.clusters(backend).unwrap_or_default() {
        doctor.diagnosis.clusters += 1;
        doctor.attempt(format!("cluster {cluster}"), |doctor| doctor.check_cluster(&cluster));
    }
    doctor.check_duplicate_ids();
    if let Some(pvs) = pvs {
        let found = orphans::compare(backend, scope, pvs, &doctor.diagnosis.volumes, &doctor.diagnosis.displaced);
        doctor.diagnosis.findings.extend(found);
    }
    doctor.diagnosis.findings.sort();
    doctor.diagnosis
}

impl Doctor<'_> {
    fn report(&mut self, finding: Finding) {
        self.diagnosis.findings.push(finding);
    }

    /// Reports each volume ID that more than one image has.
    fn check_duplicate_ids(&mut self) {
        let mut images = BTreeMap::<_, BTreeSet<_>>::new();
        for volume in self.diagnosis.volumes.iter().filter(|volume| !volume.deleted) {
            images.entry((volume.id.to_string(), volume.cluster_id.clone())).or_default().insert(volume.spec());
        }
        for ((id, _), images) in images.into_iter().filter(|(_, images)| images.len() > 1) {
            let advice = format!("the images {images:?} all pass for it; rename those that are backups");
            self.report(Finding::blocker(format!("volume {id}"), advice));
        }
    }

    /// Runs a check. If the check itself fails, its error is reported as a blocker.
    fn attempt(&mut self, subject: String, check: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = check(self) {
            self.report(Finding::blocker(subject, error));
        }
    }

    fn check_cluster(&mut self, id: &ClusterId) -> Result<()> {
        let session = self.backend.connect(id, &Secrets::default())?;
        let subject = format!("cluster {id}");
        if session.access.cluster.fsid.is_none() {
            let advice = format!(
                "its config entry has no fsid, so wrong monitors would go unnoticed; add \"fsid\": \"{}\"",
                session.cluster.fsid()?
            );
            self.report(Finding::warning(&subject, advice));
        }
        if !session.cluster.may_blocklist()? {
            let advice = "the user may not blocklist, so it can neither fence nor take over a dead node's lock; give it the cap mon 'profile rbd'";
            self.report(Finding::blocker(&subject, advice));
        }

        let statuses = session.cluster.pool_statuses()?;
        let pools = self.scope.pools_in(&session)?;
        if pools.is_empty() {
            self.report(Finding::blocker(&subject, "the user can read no pool; give it the cap osd 'profile rbd'"));
        }
        let namespace = &session.access.cluster.namespace;
        let in_namespace: Vec<_> = pools.iter().filter(|pool| pool.namespace() == namespace).collect();
        if !in_namespace.is_empty() && !in_namespace.iter().any(|pool| pool.namespace_exists().unwrap_or(true)) {
            let advice = format!(
                "its radosNamespace \"{namespace}\" is in no pool; mend the config, or use `rbd-csi rbd -- namespace create POOL/{namespace}`"
            );
            self.report(Finding::blocker(&subject, advice));
        }
        for pool in pools {
            let subject = format!("pool {pool}");
            if statuses.iter().any(|status| status.number() == pool.number() && status.is_full()) {
                self.report(Finding::blocker(&subject, "it is full or at its quota; delete volumes, or give it room"));
            } else if !pool.may_write()? {
                self.report(Finding::blocker(&subject, "the user may only read it; give it the cap osd 'profile rbd'"));
            }
            self.attempt(subject, |doctor| doctor.check_pool(&session, &pool));
        }
        Ok(())
    }

    fn check_pool(&mut self, session: &Session, pool: &Pool) -> Result<()> {
        for removal in pending_key_removals(pool)? {
            let names: Vec<_> = removal.encryption.all_keys().map(|key| key.name.as_str()).collect();
            let advice = format!(
                "the KMS has refused to remove the keys {names:?}, which nothing needs; renew the token, and the controller removes them"
            );
            self.report(Finding::warning(format!("volume {}", removal.volume), advice));
        }
        for item in self.scope.track(pool, read_pool(pool)?) {
            self.attempt(format!("image {pool}/{}", item.name), |doctor| doctor.check_entry(session, pool, &item));
        }
        Ok(())
    }

    fn check_entry(&mut self, session: &Session, pool: &Pool, item: &CatalogEntry) -> Result<()> {
        let membership = &self.scope.membership;
        let image = match &item.image {
            Ok(image) => image.as_ref(),
            Err(_) => None,
        };
        if image.is_some_and(|image| membership.excludes(image)) {
            return Ok(());
        }
        self.diagnosis.images += 1;
        if let Some(volume) = VolumeSummary::of_entry(self.backend, session, item)? {
            self.diagnosis.volumes.push(volume);
        }

        let first = self.diagnosis.findings.len();
        if let Some(image) = image
            && item.trash.is_none()
        {
            self.check_displaced(image)?;
            self.check_copy(session, image);
        }
        let problems = self.problems_of_entry(pool, item)?;
        // An image that a call is working on looks unfinished, and following the advice would destroy that image.
        if item.trash.is_none() && !problems.is_empty() && LockedName::is_held(pool, &item.name)? {
            return Ok(());
        }
        let subject = format!("image {pool}/{}", item.name);
        for problem in problems {
            self.report(Finding::warning(&subject, problem));
        }

        // Without --clustername, each finding says which Kubernetes cluster the image belongs to.
        if !membership.is_chosen()
            && let Some(image) = image
            && let Some(name) = cluster_name_of(image)
        {
            for finding in &mut self.diagnosis.findings[first..] {
                finding.message += &format!(" (cluster {name:?})");
            }
        }
        Ok(())
    }

    /// Returns the warnings about one image of a pool or its trash. Blockers are reported directly.
    fn problems_of_entry(&mut self, pool: &Pool, item: &CatalogEntry) -> Result<Vec<String>> {
        let image = item.image.clone()?;
        if let Some(entry) = &item.trash {
            return Ok(Vec::from_iter(stuck_trash(pool, entry, image.as_ref())?));
        }
        if let Some(image) = &image {
            if image.name.is_migration_target()
                || image.migration_target().is_some()
                || image.migration_source().is_some()
            {
                return Ok(Vec::from_iter(unfinished_move(image)?));
            }
            if image.record.is_some() || is_image_name(&item.name) {
                return self.problems_of_image(image);
            }
            self.unfinished_import(image)?;
        }
        Ok(Vec::from_iter(missing_record(pool, item)?))
    }

    /// Reports an image that is a copy of a volume, and is in a place where the volume's ID can find it.
    /// Such a copy becomes the volume when the original is gone, which the admin may not want.
    fn check_copy(&mut self, session: &Session, image: &VolumeImage) {
        let Some(record) = &image.record else { return };
        if !image.is_where_its_id_leads() {
            return;
        }
        match read_only::is_copy(session, image, &AttemptedMoves::default()) {
            Ok(false) => {}
            Ok(true) => self.report(Finding::warning(
                image,
                format!(
                    "it is a copy of the volume {}, and takes that volume's place if the original is ever deleted; \
                     give it another name",
                    record.reference()
                ),
            )),
            Err(Unresolved::MoveUnfinished(unfinished)) => self.report(Finding::warning(image, unfinished.to_error())),
            Err(Unresolved::Failed(refusal)) => self.report(Finding::blocker(image, refusal)),
        }
    }

    /// Checks for an image that its volume's ID no longer finds, as happens after `rbd migration` or `rbd rename`.
    fn check_displaced(&mut self, image: &VolumeImage) -> Result<()> {
        let foreign_record = image.foreign_record()?;
        let record = match (&image.record, foreign_record) {
            (Some(own), _) if !image.is_where_its_id_leads() => own.clone(),
            (_, Some(foreign)) if image.header.parent_pool.is_none() => foreign,
            _ => return Ok(()),
        };
        if !record.state().is_live() {
            return Ok(());
        }

        let volume = record.reference();
        let cluster = image.pool.cluster().id();
        let remedy =
            format!("`rbd-csi import {}/{} --cluster {cluster} --id {}`", image.pool.name(), image.name, record.id);
        let is_lost = || {
            let found =
                read_only::find_managed_volume(self.backend, &volume, &Secrets::default(), &AttemptedMoves::default());
            matches!(found, Ok(None))
        };
        if image.record.is_some() && !image.pool.is_mirrored(&image.image_id)? && is_lost() {
            self.report(Finding::warning(
                image,
                format!(
                    "the volume {volume} is not found, and this image has its record; {remedy} makes it that volume"
                ),
            ));
        }
        self.diagnosis.displaced.insert(volume.to_string(), remedy);
        Ok(())
    }

    /// Returns the warnings about one of the driver's images. Blockers are reported directly.
    fn problems_of_image(&mut self, image: &VolumeImage) -> Result<Vec<String>> {
        let mut problems = Vec::new();
        let id = image.record.as_ref().map(|record| record.reference().to_string()).unwrap_or_default();
        let state = image.state();
        match state {
            State::Filling => problems.push(format!(
                "its copy from a snapshot is unfinished; the next retry of its create goes on with it. \
                 If its claim is gone, remove it with `{}`",
                rbd_command(&image.pool, format_args!("rm {}/{}", image.pool, image.name))
            )),
            State::Deleted if image.own_record()?.retained_until.is_some() => problems.push(format!(
                "its delete or undelete was cut short; call DeleteVolume or `rbd-csi undelete` for {id}"
            )),
            State::Deleted => problems.push(format!("its delete was cut short; call DeleteVolume for {id} again")),
            _ => {}
        }
        if state.is_live() {
            self.unfinished_import(image)?;
        }
        if let Some(revert) = image.record.as_ref().and_then(|record| record.revert.as_ref()) {
            problems.push(format!(
                "its revert to {} was cut short, so it cannot be staged; run `rbd-csi revert` again",
                revert.to
            ));
        }
        if image.header.in_group
            && let Some(group) = image.open_without_watch()?.group()?
            && Uuid::at_end_of(&group).is_none()
        {
            problems.push(format!(
                "the RBD group {group:?} keeps it from being deleted; when the group no longer needs it, use `{}`",
                rbd_command(&image.pool, "group image remove")
            ));
        }
        if repair::requested(image).is_some() {
            problems
                .push(format!("its next staging repairs it by force; `rbd-csi repair --cancel {id}` withdraws that"));
        }
        if image.header.bad_object_map {
            let rebuild = rbd_command(&image.pool, format_args!("object-map rebuild {}/{}", image.pool, image.name));
            problems.push(format!("its object map is invalid; run `{rebuild}`"));
        }
        let is_plain = image.header.parent_pool.is_none() && !image.pool.has_snapshots(&image.image_id)?;
        for record in snapshot_records(image, "")?.iter().filter(|record| record.state == SnapshotState::Pending) {
            problems.push(format!(
                "its snapshot {:?} is unfinished; it goes with a retry of its create, or with the volume",
                record.request_name
            ));
        }
        if is_plain && !state.is_retired() {
            return Ok(problems);
        }

        let opened = image.open_without_watch()?;
        let inventory = SnapshotInventory::read(image, &opened)?;
        let count = opened.snapshots()?.len();
        let depth = ancestors(&opened)?.len();
        if state.is_retired() && inventory.is_empty() {
            problems.push(format!("it is deleted and has no snapshot left; call DeleteVolume for {id} again"));
        } else if image.record.is_some() && !inventory.foreign_names().is_empty() {
            let names = inventory.foreign_names();
            let remove = rbd_command(&image.pool, format_args!("snap rm {}/{}@NAME", image.pool, image.name));
            problems.push(format!(
                "the snapshots {names:?} are not the driver's, and keep it from being deleted; \
                 when they are no longer needed, remove each with `{remove}`"
            ));
        }
        if count >= self.chain.hard_snapshots {
            problems.push(format!("it has {count} snapshots, and krbd maps 510; delete some, or flatten its clones"));
        }
        let advice = format!(
            "it has {depth} ancestors, and krbd maps {MAX_ANCESTORS}; run `rbd-csi flatten {}/{}`",
            image.pool, image.name
        );
        if depth > MAX_ANCESTORS {
            self.report(Finding::blocker(image, advice));
        } else if depth > self.chain.hard_depth {
            problems.push(advice);
        }
        Ok(problems)
    }

    fn unfinished_import(&mut self, image: &VolumeImage) -> Result<()> {
        if let Some(trouble) = describe_import_problem(image)? {
            let advice = format!("{trouble}; run `rbd-csi import {}/{}`", image.pool.name(), image.name);
            self.report(Finding::blocker(image, advice));
        }
        Ok(())
    }
}

/// Returns advice for the source or the target of a move, unless a process is still working on that move.
fn unfinished_move(image: &VolumeImage) -> Result<Option<String>> {
    if MoveLock::is_held(&image.pool, &image.name)? {
        return Ok(None);
    }
    let id = image.record.as_ref().map(|record| record.reference().to_string()).unwrap_or_default();
    if cutover::is_in_progress(image) {
        return Ok(Some(format!(
            "its move is unfinished; the next call on the volume finishes the move, and so does that `rbd-csi move {id}` again"
        )));
    }
    Ok(Some(match image.migration_source() {
        Some(source_state) => format!(
            "its volume has been moved to {}; a controller removes it, and so does that `rbd-csi move {id}` again",
            source_state.to.location
        ),
        None => format!("it is the copy of an unfinished move; run `rbd-csi move {id}` again, or with --cancel"),
    }))
}

/// The command line that runs Ceph's `rbd` against the pool's cluster, from the controller's container.
fn rbd_command(pool: &Pool, arguments: impl std::fmt::Display) -> String {
    format!("rbd-csi rbd --cluster {} -- {arguments}", pool.cluster().id())
}

/// Returns advice for an image that has no record, if its name looks as if the driver had chosen it.
fn missing_record(pool: &Pool, item: &CatalogEntry) -> Result<Option<String>> {
    if !item.name.looks_derived() {
        return Ok(None);
    }
    let has_data = match item.image.clone()? {
        Some(image) => image.open_without_watch()?.has_data(false)?,
        None => false,
    };
    Ok(Some(if has_data {
        "it holds data but has lost its record; give it that back with `rbd-csi import --id`".to_owned()
    } else {
        // A clone that has lost its record looks the same, and may be a volume that nobody has written to yet.
        let remove = rbd_command(pool, format_args!("rm {pool}/{}", item.name));
        format!("its creation is unfinished; if no PV names it and no claim waits for it, remove it with `{remove}`")
    }))
}

/// Returns advice for an image in the trash that should have been purged by now, or should not be in the trash at all.
fn stuck_trash(pool: &Pool, entry: &TrashEntry, image: Option<&VolumeImage>) -> Result<Option<String>> {
    // This is `None` while the image is still retained.
    let waited = SystemTime::now().duration_since(entry.kept_until).ok();
    // `rbd trash rm` would leave the keys of an encrypted volume in the KMS.
    let remedy = if let Some(image) = image
        && !image.is_volume_elsewhere()
        && let Some(record) = &image.record
    {
        format!("rbd-csi purge {}", record.reference())
    } else {
        rbd_command(pool, format_args!("trash rm {pool}/{}", entry.id))
    };
    let mut overdue = None;
    if waited.is_some_and(|waited| waited > OVERDUE) {
        overdue =
            Some(format!("it is still in the trash; see that a controller runs with --credentials, or run `{remedy}`"));
    }

    let Some(image) = image else { return Ok(overdue) };
    match image.state() {
        State::Live | State::Reverting => {
            let restore = rbd_command(pool, format_args!("trash restore {pool}/{}", entry.id));
            return Ok(Some(format!("somebody has put this live volume in the trash; run `{restore}`")));
        }
        state if state.allows_purge() && waited.is_some() && chain::clones_of_all_snapshots(image)?.is_empty() => {}
        _ => return Ok(None),
    }
    let opened = image.open_without_watch()?;
    let mut users = users_of(image, &opened)?;
    let inventory = SnapshotInventory::read(image, &opened)?;
    // A running purge has the image open too, so an unknown client counts only when the purge is overdue.
    users.retain(|user| overdue.is_some() || user.watcher.is_kernel || user.node.is_some());
    if !users.is_empty() {
        return Ok(Some(format!("its purge waits for {}; unmap it there", ImageUser::list(&users))));
    }

    let snapshots = inventory.foreign_names();
    if !snapshots.is_empty() {
        let arguments =
            format!("snap purge --pool {} --namespace '{}' --image-id {}", pool.name(), pool.namespace(), entry.id);
        let purge = rbd_command(pool, arguments);
        return Ok(Some(format!(
            "its purge waits for the snapshots {snapshots:?}; if they are no longer needed, run `{purge}`"
        )));
    }
    Ok(overdue)
}
