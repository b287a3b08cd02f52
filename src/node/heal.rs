//! Gives an nbd device a new daemon when its own has died, as all do with the driver's container.
//!
//! The kernel holds the device's I/O meanwhile, and then repeats what was unanswered. That is safe
//! only on the same image, and only if no other node has written to it since.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::path::NodePath;
use super::site::Site;
use super::volume_mount::{Staging, stagings};
use crate::ceph::ImageId;
use crate::config::Secrets;
use crate::error::{Context, Kind, Result, bail, ensure, error};
use crate::host::mapping::{MapOptions, Mapping, Mounter, Recipe, Target, nbd_options};
use crate::host::mount::MountTable;
use crate::id::{ClusterId, ImageName, PoolName, PoolNumber};
use crate::legacy::{Stash, VolumeRef};
use crate::progress::{lock, poll, step};
use crate::volume::{Backend, Session, Stored, User};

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
        for staging in stagings()? {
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
        if let Some(recipe) = staging.mapping.recipe() {
            return recipe.owner == self.owner();
        }
        // The kubelet stages at …/kubernetes.io/csi/<driver>/<digest>/globalmount.
        let of_driver = staging
            .directory
            .ancestors()
            .nth(2)
            .filter(|path| path.parent().is_some_and(|parent| parent.ends_with("kubernetes.io/csi")));
        of_driver.is_none_or(|path| path.ends_with(&self.driver_name) || path.ends_with("pv"))
    }

    fn heal_in_background(&self, Staging { handle, directory, .. }: Staging) {
        let _span = tracing::info_span!("reattach", volume = %handle).entered();
        let site = Site::open(&NodePath::from_mount_table(directory), &handle);
        if let Err(error) = site.and_then(|site| self.heal(&site, &Secrets::default())) {
            tracing::error!("its rbd-nbd daemon has died and cannot be replaced: {error}");
            if !may_pass(error.kind) {
                thread::sleep(AFTER_REFUSAL);
            }
        }
    }

    /// Does nothing unless the site has a mounted nbd device with no daemon.
    pub fn heal(&self, site: &Site, secrets: &Secrets) -> Result<()> {
        let table = MountTable::read()?;
        for mapping in site.mappings()? {
            let mounts = table.of(&mapping.device);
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
            self.ensure_still_ours(&session, &stored, &recipe, mapping.recipe().is_some())?;
            let pool = PoolName::new(stored.pool.name())?;
            mapping.reattach(&Target { access: &session.access, pool, image: &stored.name, read_only }, &recipe)?;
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
            Err(error) if may_pass(error.kind) && !is_forced()? => {
                Err(error.about("rbd-nbd has died and must be replaced first"))
            }
            Err(error) => {
                tracing::warn!("what was not synced may be lost, since rbd-nbd cannot be replaced: {error}");
                Ok(())
            }
            healed => healed,
        }
    }

    pub fn image_of(&self, recipe: &Recipe, secrets: &Secrets) -> Result<(Session, Stored)> {
        let session = self.backend.connect(&ClusterId::new(&recipe.cluster)?, secrets)?;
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

    fn ensure_still_ours(&self, session: &Session, stored: &Stored, recipe: &Recipe, was_noted: bool) -> Result<()> {
        stored.ensure_not_deleted()?;
        let image = stored.peek()?;
        let mirror_daemons = session.mirror_daemons(stored, &image)?;
        if !recipe.alone {
            return Ok(());
        }
        step(format_args!("checking who uses {stored}"));
        let mut others = Vec::new();
        let is_alone = poll(DEAD_WATCH, || {
            if let Some(other) = stored.noted_nodes()?.into_iter().find(|node| was_noted && *node != self.node) {
                bail!(Precondition, "node {other} has staged {stored} since");
            }
            others = stored.users(&image)?;
            others.retain(|user| user.node.as_ref() != Some(&self.node));
            Ok((others.len() <= mirror_daemons).then_some(()))
        })?;
        ensure!(is_alone.is_some(), Precondition, "{stored} is now in use by {}", User::list(&others));
        Ok(())
    }
}

fn is_dead_nbd(mapping: &Mapping) -> Result<bool> {
    Ok(mapping.mounter == Mounter::Nbd && !mapping.is_served()?)
}

/// Whether a later try may go better with nobody's help.
fn may_pass(kind: Kind) -> bool {
    matches!(kind, Kind::Unavailable | Kind::Busy)
}
