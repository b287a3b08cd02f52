//! `doctor`: looks for trouble from the config down to each image. It changes nothing.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::catalogue::{Item, Summary, items};
use super::persistent_volumes::PersistentVolume;
use super::{Scope, machine};
use crate::ceph::{Pool, TrashEntry};
use crate::config::{ConfigState, Secrets};
use crate::error::Result;
use crate::finding::Finding;
use crate::host::mapping::Mounter;
use crate::id::ClusterId;
use crate::legacy;
use crate::snapshot::{Inventory, Phase};
use crate::volume::{Backend, ChainLimits, MAX_ANCESTORS, Session, State, Stored, User, ancestors};

/// Longer than a controller's round, and than the purge of most images.
const OVERDUE: Duration = Duration::from_secs(15 * 60);

#[derive(Default, Serialize)]
pub struct Diagnosis {
    pub clusters: usize,
    pub images: usize,
    pub findings: Vec<Finding>,
    #[serde(skip)]
    volumes: Vec<Summary>,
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
    (chain, mounter): (ChainLimits, Mounter),
    pvs: Option<Vec<PersistentVolume<'_>>>,
) -> Diagnosis {
    let mut doctor = Doctor {
        backend,
        scope,
        chain,
        diagnosis: Diagnosis { findings: machine::check(mounter), ..Diagnosis::default() },
    };
    let (config, state) = (&backend.config, backend.config.state());
    if state != ConfigState::Ok {
        let faults = config.faults().iter().map(|fault| format!(": {fault}")).collect::<String>();
        doctor.report(Finding::blocker(
            config.path().display(),
            format!("it is {state}{faults}; write it as docs/configuration.md shows"),
        ));
    }
    for cluster in scope.clusters(backend).unwrap_or_default() {
        doctor.diagnosis.clusters += 1;
        doctor.attempt(format!("cluster {cluster}"), |doctor| doctor.cluster(&cluster));
    }
    if let Some(pvs) = pvs {
        doctor.orphans(pvs);
    }
    doctor.diagnosis.findings.sort();
    doctor.diagnosis
}

impl Doctor<'_> {
    fn report(&mut self, finding: Finding) {
        self.diagnosis.findings.push(finding);
    }

    /// A check that cannot be made is a finding too.
    fn attempt(&mut self, subject: String, check: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = check(self) {
            self.report(Finding::blocker(subject, error));
        }
    }

    fn cluster(&mut self, id: &ClusterId) -> Result<()> {
        let (session, subject) = (self.backend.connect(id, &Secrets::default())?, format!("cluster {id}"));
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
        let (statuses, pools) = (session.cluster.pool_statuses()?, self.scope.pools_in(&session)?);
        if pools.is_empty() {
            self.report(Finding::blocker(&subject, "the user can read no pool; give it the cap osd 'profile rbd'"));
        }
        for pool in pools {
            let subject = format!("pool {pool}");
            if statuses.iter().any(|status| status.number() == pool.number() && status.is_full()) {
                self.report(Finding::blocker(&subject, "it is full or at its quota; delete volumes, or give it room"));
            } else if !pool.may_write()? {
                self.report(Finding::blocker(&subject, "the user may only read it; give it the cap osd 'profile rbd'"));
            }
            self.attempt(subject, |doctor| doctor.pool(&session, &pool));
        }
        Ok(())
    }

    fn pool(&mut self, session: &Session, pool: &Pool) -> Result<()> {
        for item in self.scope.track(pool, items(self.scope, pool)?) {
            self.diagnosis.images += 1;
            let subject = format!("image {pool}/{}", item.name);
            self.attempt(subject.clone(), |doctor| {
                doctor.diagnosis.volumes.extend(item.volume(doctor.backend, session)?.map(|(summary, _)| summary));
                let problems = match (&item.trash, item.stored.clone()?) {
                    (Some(entry), stored) => stuck_trash(entry, stored.as_ref())?.into_iter().collect(),
                    (None, Some(stored)) if stored.record.is_some() || legacy::is_image_name(&item.name) => {
                        doctor.image(&stored)?
                    }
                    (None, _) => unrecorded(&item)?.into_iter().collect(),
                };
                problems.into_iter().for_each(|problem| doctor.report(Finding::warning(&subject, problem)));
                Ok(())
            });
        }
        Ok(())
    }

    fn image(&mut self, stored: &Stored) -> Result<Vec<String>> {
        let mut problems = Vec::new();
        let (id, state) =
            (stored.record.as_ref().map(|record| record.reference().to_string()).unwrap_or_default(), stored.state());
        match state {
            Some(State::Copying) => problems.push(
                "its copy from a snapshot is unfinished; if no create is under way, remove it with `rbd rm`".to_owned(),
            ),
            Some(State::Deleted) if stored.own_record()?.retained_until.is_some() => problems.push(format!(
                "its delete or undelete was cut short; call DeleteVolume or `rbd-csi undelete` for {id}"
            )),
            Some(State::Deleted) => {
                problems.push(format!("its delete was cut short; call DeleteVolume for {id} again"))
            }
            _ => {}
        }
        if stored.requested_repair().is_some() {
            problems
                .push(format!("its next staging repairs it by force; `rbd-csi repair --cancel {id}` withdraws that"));
        }
        if stored.header.bad_object_map {
            problems.push(format!(
                "its object map is invalid; run `rbd object-map rebuild {}/{}`",
                stored.pool, stored.name
            ));
        }
        let is_plain = stored.header.parent_pool.is_none() && !stored.pool.has_snapshots(&stored.image_id)?;
        for record in stored.snapshot_records("")?.iter().filter(|record| record.state == Phase::Pending) {
            problems.push(format!(
                "its snapshot {:?} is unfinished; it goes with a retry of its create, or with the volume",
                record.request_name
            ));
        }
        if is_plain && state != Some(State::Discarded) {
            return Ok(problems);
        }

        let image = stored.peek()?;
        let (inventory, count, depth) =
            (Inventory::read(stored, &image)?, image.snapshots()?.len(), ancestors(&image)?.len());
        if state == Some(State::Discarded) && inventory.is_empty() {
            problems.push(format!("it is deleted and has no snapshot left; call DeleteVolume for {id} again"));
        } else if stored.record.is_some() && !inventory.foreign_names().is_empty() {
            let names = inventory.foreign_names();
            problems.push(format!("the snapshots {names:?} are not the driver's, and keep it from being deleted; `rbd snap rm` them when done"));
        }
        if count >= self.chain.hard_snapshots {
            problems.push(format!("it has {count} snapshots, and krbd maps 510; delete some, or flatten its clones"));
        }
        let advice =
            format!("it has {depth} ancestors, and krbd maps {MAX_ANCESTORS}; `rbd flatten` it, its own clones first");
        if depth > MAX_ANCESTORS {
            self.report(Finding::blocker(stored, advice));
        } else if depth > self.chain.hard_depth {
            problems.push(advice);
        }
        Ok(problems)
    }

    fn orphans(&mut self, pvs: Vec<PersistentVolume<'_>>) {
        let mut named = BTreeSet::new();
        for pv in self.scope.track("PVs", pvs) {
            self.attempt(format!("PV {}", pv.name), |doctor| {
                match pv.image(doctor.backend)? {
                    Some(stored) => _ = named.insert((stored.pool.to_string(), stored.name.to_string())),
                    None => doctor.report(Finding::blocker(
                        format!("PV {}", pv.name),
                        "its image is gone; try `rbd-csi undelete` with its handle, or else delete the PV",
                    )),
                }
                Ok(())
            });
            named.insert((String::new(), pv.source.volume_handle.clone()));
        }
        for volume in
            std::mem::take(&mut self.diagnosis.volumes).iter().filter(|volume| volume.own_instance && !volume.deleted)
        {
            let pool = [volume.pool.as_str(), &volume.rados_namespace].join("/").trim_end_matches('/').to_owned();
            if !named.contains(&(pool.clone(), volume.image.clone()))
                && !named.contains(&(String::new(), volume.id.to_string()))
            {
                let advice = format!(
                    "no PV names it; `rbd-csi recover --id {}` prints one, which can then be kept or deleted",
                    volume.id
                );
                self.report(Finding::warning(format!("image {pool}/{}", volume.image), advice));
            }
        }
    }
}

fn unrecorded(item: &Item) -> Result<Option<String>> {
    if !item.name.looks_derived() {
        return Ok(None);
    }
    let has_data = item.stored.clone()?.map(|stored| Result::<_>::Ok(stored.peek()?.has_data(false)?)).transpose()?;
    Ok(Some(if has_data == Some(true) {
        "it holds data but has lost its record; give it that back with `rbd-csi import --id`".to_owned()
    } else {
        "its creation is unfinished; if no create is under way, remove it with `rbd rm`".to_owned()
    }))
}

fn stuck_trash(entry: &TrashEntry, stored: Option<&Stored>) -> Result<Option<String>> {
    let waited = SystemTime::now().duration_since(entry.kept_until).ok();
    let overdue = waited.filter(|waited| *waited > OVERDUE).map(|_| {
        format!(
            "it is still in the trash; see that a controller runs with --credentials, or use `rbd trash rm` on {}",
            entry.id
        )
    });
    let Some(stored) = stored else { return Ok(overdue) };
    match stored.state() {
        Some(State::Live) => {
            return Ok(Some(format!(
                "somebody has put this live volume in the trash; `rbd trash restore` {}",
                entry.id
            )));
        }
        Some(State::Deleted | State::Discarded) if waited.is_some() && stored.clones_in_the_way()?.is_empty() => {}
        _ => return Ok(None),
    }
    let image = stored.peek()?;
    let (mut users, inventory) = (stored.users(&image)?, Inventory::read(stored, &image)?);
    // A purge that is under way has the image open too.
    users.retain(|user| overdue.is_some() || user.watcher.is_kernel || user.node.is_some());
    Ok(if !users.is_empty() {
        Some(format!("its purge waits for {}; unmap it there", User::list(&users)))
    } else if !inventory.foreign_names().is_empty() {
        Some(format!(
            "its purge waits for the snapshots {:?}; use `rbd snap purge --image-id {}`",
            inventory.foreign_names(),
            entry.id
        ))
    } else {
        overdue
    })
}
