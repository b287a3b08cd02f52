//! `hand-back`: makes our volumes and snapshots into ceph-csi's, and copies no data.
//!
//! What it leaves is what a takeover would have adopted, so this driver serves the new handles too. Each handle derives
//! from the ID that it replaces, and so a second run finishes the work of the first. For each image, under its name's lock:
//!
//! 1. Name what keeps it from going back, and then leave it alone (`obstacles`).
//! 2. Turn each of its snapshots into an image of its own (`snapshot`).
//! 3. Put its key where ceph-csi looks (`keys`).
//! 4. Rename it, and write the journal (`volume`). A tombstone goes to the trash instead. An image that ceph-csi
//!    made keeps its name, and needs the journal only after a move (`moved_back`).
//!
//! At the end the mgr is told to purge what waits in the trash for its clones, since ceph-csi would not.

mod keys;
mod moved_back;
mod obstacles;
mod snapshot;
mod volume;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::ceph::Pool;
use crate::config::Secrets;
use crate::error::{Error, Result, error};
use crate::finding::Finding;
use crate::host::mapping::Mounter;
use crate::id::{ClusterId, Handle, PoolName, Reference, Uuid};
use crate::operations::Controller;
use crate::operations::catalog::{CatalogEntry, Membership, cluster_name_of, open_pools, read_pool};
use crate::operations::cleanup::purge::is_due_for_purge;
use crate::params::Strings;
use crate::progress;
use crate::resolve::finishing;
use crate::session::{Backend, Session};
use crate::store::locks::LockedName;
use crate::store::volume::removal;
use crate::store::{Inventory, Phase, Record, SnapshotRecord, State, VolumeImage, snapshot_records};

pub struct HandBackRequest<'a> {
    /// Every cluster in the config, if it is empty.
    pub clusters: &'a [ClusterId],
    /// Every pool that the Ceph user may read, if it is empty.
    pub pools: &'a [PoolName],
    pub membership: &'a Membership,
    /// Only the images that have one of these handles, if any are given.
    pub only: Option<&'a BTreeSet<&'a str>>,
    pub dry_run: bool,
}

/// What ceph-csi needs in the object that replaces an object with an ID of this driver.
pub struct Replacement {
    pub handle: Handle,
    /// A volume's.
    pub attributes: Strings,
    pub is_done: bool,
}

#[derive(Default)]
pub struct Outcome {
    /// By the IDs that they replace. Those of earlier runs are here too.
    pub replacements: BTreeMap<String, Replacement>,
    pub findings: Vec<Finding>,
    /// The handles and IDs of all images that the command has examined.
    pub examined: BTreeSet<String>,
}

struct Run<'a> {
    backend: &'a Backend,
    session: Session,
    request: &'a HandBackRequest<'a>,
    default_mounter: Mounter,
    outcome: &'a mut Outcome,
}

pub fn hand_back(controller: &Controller, request: &HandBackRequest<'_>, secrets: &Secrets) -> Result<Outcome> {
    let backend = &controller.backend;
    let (mut outcome, mut work) = (Outcome::default(), Vec::new());
    let pools = open_pools(backend, request.clusters, request.pools, secrets)?;
    for (session, pool) in &pools {
        for CatalogEntry { name, image, .. } in read_pool(pool)?.into_iter().filter(|item| item.trash.is_none()) {
            match image {
                Ok(Some(image)) if is_own(backend, &image) => match finishing::is_copy(session, &image) {
                    Ok(false) => work.push((session, cluster_name_of(&image), image)),
                    Ok(true) => {}
                    Err(fault) => outcome.findings.push(Finding::blocker(&image, fault)),
                },
                Ok(_) => {}
                Err(fault) => outcome.findings.push(Finding::blocker(format!("image {pool}/{name}"), fault)),
            }
        }
    }
    let (mut chosen, mut cluster_names) = (Vec::new(), Vec::new());
    for (session, cluster_name, image) in work {
        let handles = match handles_of(&image) {
            Ok(handles) => handles,
            Err(fault) => {
                outcome.findings.push(Finding::blocker(&image, fault));
                continue;
            }
        };
        // An object that names the image proves that it is this cluster's, unless it carries another cluster's name.
        let is_named = request.only.is_some_and(|only| handles.iter().any(|handle| only.contains(handle.as_str())));
        let membership = if is_named { request.membership.or_unnamed() } else { request.membership.clone() };
        if membership.admits(cluster_name.as_deref()) {
            outcome.examined.extend(handles);
            chosen.push((session, image));
        }
        if !(is_named && membership.is_chosen()) {
            cluster_names.push(cluster_name);
        }
    }
    request.membership.ensure_clear(cluster_names.iter().map(Option::as_deref))?;
    progress::begin_stage("images", chosen.len() as u64);
    for (session, image) in chosen {
        progress::ensure_not_cancelled()?;
        progress::advance(1);
        let mut run = Run {
            backend,
            session: session.within(image.pool.namespace()),
            request,
            default_mounter: controller.settings.default_mounter,
            outcome: &mut outcome,
        };
        if let Err(refusal) = run.image(&image) {
            outcome.findings.push(Finding::blocker(&image, refusal));
        }
    }
    for (_, pool) in &pools {
        hand_over_trash(backend, pool, request, &mut outcome.findings)?;
    }
    Ok(outcome)
}

fn is_own(backend: &Backend, image: &VolumeImage) -> bool {
    let record =
        image.record.clone().filter(|_| image.is_where_its_id_leads()).or_else(|| volume::renamed_record(image));
    record.is_some_and(|record| record.instance == backend.instance.as_str())
}

/// Everything that an object can call the image or its snapshots, before or after an earlier run.
fn handles_of(image: &VolumeImage) -> Result<Vec<String>> {
    let Some(record) = image.record.clone().or_else(|| volume::renamed_record(image)) else { return Ok(Vec::new()) };
    let mut handles = vec![record.reference().to_string()];
    handles.extend(record.hand_back.and_then(|note| note.former_id));
    for snapshot in snapshot_records(image, "")? {
        handles.push(Reference::as_issued(snapshot.id, snapshot.handle.as_ref()).to_string());
    }
    Ok(handles)
}

/// Whether ceph-csi cannot serve the image as it is.
pub fn needs_hand_back(backend: &Backend, image: &VolumeImage, secrets: &Secrets) -> Result<bool> {
    let record = image.own_record()?;
    Ok(needs_handle(record)
        || keys::are_due(record)
        || is_tombstone(image)
        || !own_snapshots(image)?.is_empty()
        || moved_back::is_due(backend, image, secrets)?)
}

fn handle_for(pool: &Pool, id: &str) -> (Handle, Uuid) {
    let uuid = Uuid::derive(id);
    (Handle::new(pool.cluster().id(), pool.number(), &uuid), uuid)
}

/// Those that are RBD snapshots of their volume.
fn own_snapshots(image: &VolumeImage) -> Result<Vec<SnapshotRecord>> {
    Ok(snapshot_records(image, "")?.into_iter().filter(|snapshot| snapshot.handle.is_none()).collect())
}

fn is_tombstone(image: &VolumeImage) -> bool {
    image.name != image.name.original()
}

impl Run<'_> {
    fn image(&mut self, listed: &VolumeImage) -> Result<()> {
        if let Some(record) = volume::renamed_record(listed) {
            return volume::finish_renamed(self, listed, record);
        }
        let record = listed.own_record()?;
        moved_back::ensure_in_pool_of_handle(listed)?;
        self.note_earlier_run(listed, record)?;
        if !needs_hand_back(self.backend, listed, &self.session.secrets)? {
            return obstacles::warn_of_stagings(listed, &mut self.outcome.findings);
        }
        if !self.is_wanted(listed, record)? {
            let warning =
                "it stays this driver's, since none of the objects has its ID; without --objects it goes back";
            self.outcome.findings.push(Finding::warning(listed, warning));
            return Ok(());
        }
        let lock = (!self.request.dry_run).then(|| LockedName::take(&listed.pool, &listed.name)).transpose()?;
        let mut image = listed.reread()?.ok_or_else(|| error!(Busy, "it has just changed; run this again"))?;
        obstacles::check(self, &image)?;
        if let Some(lock) = &lock {
            removal::finish_rename(lock, &mut image)?;
            Inventory::read(&image, &image.peek()?)?.tidy(lock, &image)?;
        }
        for snapshot in own_snapshots(&image)?.into_iter().filter(|snapshot| snapshot.state == Phase::Live) {
            snapshot::hand_back(self, lock.as_ref(), &image, snapshot)?;
        }
        moved_back::restore_journal(self, lock.as_ref(), &image)?;
        match (image.state(), &lock) {
            (State::Live | State::Reverting, _) => volume::hand_back(self, lock.as_ref(), image),
            (_, Some(lock)) => self.trash(lock, image),
            (_, None) => Ok(()),
        }
    }

    fn is_wanted(&self, image: &VolumeImage, record: &Record) -> Result<bool> {
        let Some(only) = self.request.only else { return Ok(true) };
        // An earlier run has taken its snapshots, or has only its keys left to do.
        if own_snapshots(image)?.is_empty() && (is_tombstone(image) || record.hand_back.is_some()) {
            return Ok(true);
        }
        Ok(handles_of(image)?.iter().any(|handle| only.contains(handle.as_str())))
    }

    fn note_earlier_run(&mut self, image: &VolumeImage, record: &Record) -> Result<()> {
        let former = record.hand_back.as_ref().and_then(|note| note.former_id.clone());
        let snapshot = snapshot_records(image, "")?.into_iter().find_map(|snapshot| snapshot.handle);
        let replacement = match (record.handle.clone().filter(|_| record.state().is_live()), snapshot) {
            (Some(handle), _) => Some(Replacement {
                handle,
                attributes: volume::attributes(self, image, record, &image.name),
                is_done: true,
            }),
            (_, Some(handle)) => Some(Replacement { handle, attributes: Default::default(), is_done: true }),
            (None, None) => None,
        };
        self.outcome.replacements.extend(former.zip(replacement));
        Ok(())
    }

    fn trash(&self, lock: &LockedName, mut tombstone: VolumeImage) -> Result<()> {
        if Inventory::read(&tombstone, &tombstone.peek()?)?.is_empty() {
            crate::store::encryption::keys::remove(self.backend, &self.session, &mut tombstone)?;
            removal::move_to_trash(lock, &tombstone, false)?;
        }
        Ok(())
    }
}

/// The metadata key that names the namespace of a VolumeSnapshot.
const SNAPSHOT_NAMESPACE_KEY: &str = "csi.storage.k8s.io/volumesnapshot/namespace";

fn needs_handle(record: &Record) -> bool {
    record.handle.is_none() && !record.state().is_retired()
}

fn hand_over_trash(
    backend: &Backend,
    pool: &Pool,
    request: &HandBackRequest<'_>,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    for entry in pool.trash()? {
        let image = match VolumeImage::read(pool, &entry.name, entry.id.clone()) {
            Ok(Some(image)) => image,
            Ok(None) => continue,
            Err(fault) => {
                findings.push(Finding::blocker(format!("image {pool}/{} in the trash", entry.name), fault));
                continue;
            }
        };
        let is_own_source =
            |record: &Record| record.departure.is_some() && record.instance == backend.instance.as_str();
        if !(is_own(backend, &image) || image.record.as_ref().is_some_and(is_own_source))
            || request.membership.excludes(&image)
        {
            continue;
        }
        let spec = format!("{pool}/{}", entry.id);
        // The snapshot records of a moved volume's old image describe snapshots of its new image.
        if image.departure().is_none() && !own_snapshots(&image)?.is_empty() {
            let blocker = format!("it is in the trash with snapshots of this driver; run `rbd trash restore {spec}`");
            findings.push(Finding::blocker(&image, blocker));
            continue;
        }
        if image.state().is_live() {
            continue;
        }
        let reason = if !is_due_for_purge(&entry, &image) {
            "it has been deleted and is retained, which ceph-csi does not know of".to_owned()
        } else if !pool.has_snapshots(&entry.id)? {
            "it has been deleted, and this driver's controller is still freeing it".to_owned()
        } else if request.dry_run {
            continue;
        } else {
            let task = json!({"prefix": "rbd task add trash remove", "image_id_spec": spec});
            let Err(cause) = pool.cluster().manager_command(&task) else { continue };
            format!("it is kept for its clones, and the mgr will not purge it after them ({})", Error::from(cause))
        };
        // `rbd trash rm` would leave a volume's keys in the KMS. The old image of a moved volume has no keys.
        let cure = match &image.record {
            Some(record) if !image.is_away() => format!("rbd-csi purge {}", record.reference()),
            _ => format!("rbd-csi rbd -- trash rm --force {spec}"),
        };
        findings.push(Finding::warning(&image, format!("{reason}; if it stays, free it with `{cure}`")));
    }
    Ok(())
}
