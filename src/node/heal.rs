//! Gives an nbd device a new daemon when its own has died, as all do with the driver's container.
//!
//! The kernel holds the device's I/O meanwhile, and then repeats what was unanswered. That is safe
//! only on the same image, and only if no other node has written to it since.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::path::NodePath;
use super::presence;
use super::site::Site;
use super::volume_mount::{Staging, stagings};
use crate::ceph::{Image, ImageId};
use crate::config::Secrets;
use crate::error::{Context, Error, Kind, Result, ensure, error};
use crate::host::mapping::{MapOptions, Mapping, Mounter, Recipe, Target, nbd_options};
use crate::host::mount::MountTable;
use crate::id::{ClusterId, ImageName, PoolName, PoolNumber};
use crate::legacy::{Stash, VolumeRef};
use crate::progress::{lock, poll, step};
use crate::volume::{Backend, Fencing, Session, Stored, User};

const TICK: Duration = Duration::from_secs(2);
const AFTER_REFUSAL: Duration = Duration::from_secs(20);
/// Ceph counts the dead daemon as a user for 30 s.
const DEAD_WATCH: Duration = Duration::from_secs(45);

#[derive(Clone)]
pub struct Healer {
    backend: Arc<Backend>,
    driver_name: String,
    node: String,
    /// The devices that a thread is working on.
    busy: Arc<Mutex<HashSet<String>>>,
}

impl Healer {
    pub fn start(backend: Arc<Backend>, driver_name: &str, node: &str) -> Result<Self> {
        let healer = Self { backend, driver_name: driver_name.to_owned(), node: node.to_owned(), busy: Arc::default() };
        let timer = healer.clone();
        let tick = move || {
            loop {
                if let Err(error) = timer.look_around() {
                    tracing::warn!("cannot look for dead rbd-nbd daemons: {error}");
                }
                thread::sleep(TICK);
            }
        };
        thread::Builder::new().name("healer".to_owned()).spawn(tick).context("start watching rbd-nbd")?;
        Ok(healer)
    }

    pub fn owner(&self) -> String {
        format!("{}/{}", self.driver_name, self.backend.instance)
    }

    fn look_around(&self) -> Result<()> {
        if !Mapping::any_nbd_lacks_daemon()? {
            return Ok(());
        }
        for staging in stagings(&self.driver_name)? {
            let device = staging.mapping.device.to_string();
            if is_dead_nbd(&staging.mapping)? && self.is_mine(&staging) && lock(&self.busy).insert(device.clone()) {
                let (healer, name) = (self.clone(), device.clone());
                let started = thread::Builder::new().spawn(move || {
                    healer.heal_in_background(staging);
                    lock(&healer.busy).remove(&name);
                });
                started.inspect_err(|_| _ = lock(&self.busy).remove(&device)).context("start a thread")?;
            }
        }
        Ok(())
    }

    fn is_mine(&self, staging: &Staging) -> bool {
        staging.mapping.recipe().is_none_or(|recipe| recipe.owner == self.owner())
    }

    fn heal_in_background(&self, Staging { handle, directory, .. }: Staging) {
        let _span = tracing::info_span!("reattach", volume = %handle).entered();
        let site = Site::open(&NodePath::from_mount_table(directory), &handle);
        if let Err(error) = site.and_then(|site| self.heal(&site, &Secrets::default())) {
            tracing::error!("its rbd-nbd daemon has died and cannot be replaced: {error}");
            if !matches!(error.kind, Kind::Unavailable | Kind::Busy) {
                thread::sleep(AFTER_REFUSAL);
            }
        }
    }

    /// Does nothing unless the site has a mounted nbd device with no daemon.
    pub fn heal(&self, site: &Site, secrets: &Secrets) -> Result<()> {
        let table = MountTable::read()?;
        for mapping in site.mappings()? {
            let mounts = table.of(&mapping.front()?);
            let Some(mount) = mounts.first() else { continue };
            if !is_dead_nbd(&mapping)? {
                continue;
            }
            let read_only = mapping.device.is_read_only()?;
            let (session, stored, recipe) = match mapping.recipe() {
                Some(recipe) => self.image_of(&recipe, secrets).map(|(session, stored)| (session, stored, recipe))?,
                // Nothing says whether ceph-csi staged a raw block volume for several nodes.
                None => self.inherit(site, &mapping, !read_only && !mount.is_raw_block(), secrets)?,
            };
            ensure!(
                read_only || !recipe.has_cache(),
                Precondition,
                "it ran with rbd_cache, so writes that it had answered may be lost"
            );
            let pool = PoolName::new(stored.pool.name())?;
            let target = Target { access: &session.access, pool, image: &stored.name, read_only };
            // What is not noted at its staging is not noted now.
            let is_noted = mapping.recipe().is_some() && (recipe.alone || stored.record.is_some());
            self.ensure_still_ours(&stored, &recipe, is_noted)?;
            if is_noted {
                stored.in_turn(|_| self.reattach_and_note(&mapping, &target, &stored, &recipe))?;
            } else {
                mapping.reattach(&target, &recipe).map_err(Error::unsettled)?;
            }
            tracing::info!("reattached {} to {stored}", mapping.device);
        }
        Ok(())
    }

    /// An unmount with no daemon loses what was not yet written, so it must wait while there is hope.
    pub fn heal_before_unstage(&self, site: &Site) -> Result<()> {
        let is_forced = || {
            Result::<_>::Ok(site.mappings()?.iter().any(|mapping| mapping.label.is_some_and(|label| label.force_unmap)))
        };
        match self.heal(site, &Secrets::default()) {
            Err(error) if !self.is_final(error.kind) && !is_forced()? => {
                Err(error.about("rbd-nbd has died and must be replaced first, or unsynced writes are lost").unsettled())
            }
            Err(error) => {
                tracing::warn!("what was not synced may be lost, since rbd-nbd cannot be replaced: {error}");
                Ok(())
            }
            healed => healed,
        }
    }

    /// Whether no later try could go better.
    fn is_final(&self, kind: Kind) -> bool {
        matches!(kind, Kind::Precondition | Kind::NotFound)
            || (kind == Kind::Unauthenticated && !self.backend.config.has_credentials())
    }

    pub fn image_of(&self, recipe: &Recipe, secrets: &Secrets) -> Result<(Session, Stored)> {
        // A config that leads to the wrong cluster can be mended.
        let curable = |error: Error| if error.kind == Kind::Precondition { error.unsettled() } else { error };
        let session = self.backend.connect(&ClusterId::new(&recipe.cluster)?, secrets).map_err(curable)?;
        let (id, gone) = (ImageId::new(&recipe.image_id), || error!(NotFound, "its image has been deleted"));
        let pool = session.pool_numbered(PoolNumber(recipe.pool))?.ok_or_else(gone)?;
        let name = ImageName::new(&pool.image_name(&id)?.ok_or_else(gone)?)?;
        Stored::read(&pool, &name, id)?.map(|stored| (session, stored)).ok_or_else(gone)
    }

    /// ceph-csi's cookie is just the handle. The volume's own map options are in its PV, out of reach.
    fn inherit(
        &self,
        site: &Site,
        mapping: &Mapping,
        alone: bool,
        secrets: &Secrets,
    ) -> Result<(Session, Stored, Recipe)> {
        let stash =
            Stash::read(&site.directory)?.ok_or_else(|| error!(Precondition, "nothing says which image it served"))?;
        let (session, stored) = match VolumeRef::parse(site.handle.as_str())? {
            Some(volume) => self.backend.live_volume(&volume, Some(&stash.image), secrets)?,
            None => self.static_image(&stash, secrets)?,
        };
        ensure!(
            (stored.pool.name(), stored.name.as_str()) == (&stash.pool, &stash.image),
            Precondition,
            "it served {}/{}, but the handle now leads to {stored}",
            stash.pool,
            stash.image
        );
        let recipe = Recipe {
            owner: self.owner(),
            cluster: session.cluster.id().to_string(),
            pool: stored.pool.number().0,
            image_id: stored.image_id.to_string(),
            alone,
            fencing: None,
            options: nbd_options(&MapOptions::default()),
            log: mapping.log.clone(),
        };
        Ok((session, stored, recipe))
    }

    fn static_image(&self, stash: &Stash, secrets: &Secrets) -> Result<(Session, Stored)> {
        let config = &self.backend.config;
        let mut clusters = config.cluster_ids();
        clusters
            .retain(|id| config.cluster(id).map_or(true, |entry| entry.namespace.as_str() == stash.rados_namespace));
        let [cluster] = &clusters[..] else {
            let kind = if clusters.is_empty() { Kind::Unavailable } else { Kind::Precondition };
            return Err(error!(Precondition, "nothing says which cluster this static volume is in").with_kind(kind));
        };
        let session = self.backend.connect(cluster, secrets)?;
        session.image(&PoolName::new(&stash.pool)?, &ImageName::new(&stash.image)?).map(|stored| (session, stored))
    }

    fn reattach_and_note(
        &self,
        mapping: &Mapping,
        target: &Target<'_>,
        stored: &Stored,
        recipe: &Recipe,
    ) -> Result<()> {
        // Again, now that no other node can be half-way through its staging.
        let image = self.ensure_still_ours(stored, recipe, true)?;
        let before = image.watchers()?;
        mapping.reattach(target, recipe).map_err(Error::unsettled)?;
        let fencing = Fencing::named(recipe.fencing.as_ref());
        let noted = presence::new_daemon(stored, &image, &before)
            .and_then(|own| stored.note_clients(&self.node, &[own], &before, (fencing, recipe.alone)));
        // An unpublish could not fence a daemon that is not noted.
        if noted.is_err() {
            mapping.kill_daemon()?;
        }
        noted
    }

    fn ensure_still_ours(&self, stored: &Stored, recipe: &Recipe, is_noted: bool) -> Result<Image> {
        stored.ensure_not_deleted()?;
        let image = stored.peek()?;
        stored.ensure_usable_here(&image)?;
        step(format_args!("checking who uses {stored}"));
        let mut others = Vec::new();
        let is_clear = poll(DEAD_WATCH, || {
            let attendance = stored.attendance()?;
            stored.ensure_published(&attendance, &self.node, Fencing::named(recipe.fencing.as_ref()))?;
            if !recipe.alone {
                return Ok(Some(()));
            }
            // Another node's staging drops the note of a client that Ceph no longer sees.
            ensure!(
                !is_noted || attendance.clients.values().any(|client| client.node == self.node),
                Precondition,
                "another node has had {stored} since, or this one has been fenced"
            );
            others = stored.rivals(&image)?;
            others.retain(|user| user.node.as_ref() != Some(&self.node));
            Ok(others.is_empty().then_some(()))
        })?;
        ensure!(is_clear.is_some(), Precondition, "{stored} is now in use by {}", User::list(&others));
        Ok(image)
    }
}

fn is_dead_nbd(mapping: &Mapping) -> Result<bool> {
    Ok(mapping.mounter == Mounter::Nbd && !mapping.is_served()?)
}
