//! Gets a source's image mapped: chooses the mounter, and checks the result.

use super::site::Site;
use super::source::Source;
use super::unlock::unlock;
use super::volume_mount::mounts_of;
use super::{Node, limits, presence};
use crate::ceph::{ClientId, Features, NameLock};
use crate::error::{Kind, Result, bail, ensure};
use crate::host::mapping::{
    KernelRoute, Label, MapRequest, Mapping, Mounter, Protocol, Recipe, Route, Target, krbd_features, nbd_options,
};
use crate::host::mount::MountTable;
use crate::host::{self, Device};
use crate::id::PoolName;
use crate::progress::step;
use crate::volume::{Backend, Fencing, is_among};

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Use {
    /// Writes, and must be the image's only user.
    Alone,
    Shared,
    ReadOnly,
}

pub const FENCED: &str = "the old mapping fails, perhaps since it was fenced; end its workloads and unstage it";

pub struct Attacher<'a> {
    site: &'a Site,
    backend: &'a Backend,
    node: &'a str,
    route: Route,
}

impl<'a> Attacher<'a> {
    pub fn new(site: &'a Site, source: &Source, node: &'a Node) -> Result<Self> {
        let route = match source.options.mounter.unwrap_or(node.settings.default_mounter) {
            Mounter::Nbd => nbd_route(site, source, node)?,
            Mounter::Fuse => Route::Fuse,
            Mounter::Krbd => match krbd_obstacle(source.stored.header.features)? {
                None => Route::Krbd(kernel_route(source)?),
                Some(obstacle) if source.options.try_other_mounters => {
                    tracing::info!("using rbd-nbd, since {obstacle}");
                    nbd_route(site, source, node)?
                }
                Some(obstacle) => {
                    bail!(Precondition, "{obstacle}; choose another mounter, or set tryOtherMounters to true")
                }
            },
        };
        Ok(Self { site, backend: &node.backend, node: &node.location.node, route })
    }

    /// Whether the map options ask for a read-only device.
    pub fn is_forced_read_only(&self, source: &Source) -> bool {
        let options = &source.options.map;
        match self.route {
            Route::Krbd(_) | Route::Fuse => options.krbd.has("ro") || options.krbd.has("read_only"),
            Route::Nbd(_) => options.nbd.has("read-only"),
        }
    }

    pub fn attach(&self, source: &mut Source, usage: Use) -> Result<Device> {
        let mapping = match self.still_published(source, usage)? {
            Some(mapping) => {
                source.stored.ensure_published(&source.stored.attendance()?, self.node, source.fencing)?;
                mapping.device.read_uncached().map_err(|error| error.with_kind(Kind::Precondition).about(FENCED))?;
                mapping
            }
            None => {
                self.site.clear()?;
                // A static volume's readers may lack the right to write, and need no note.
                if source.stored.record.is_none() && usage != Use::Alone {
                    self.map(source, usage)?
                } else {
                    source.stored.in_turn(|turn| self.map_and_note(source, usage, turn))?
                }
            }
        };
        // Whoever maps by other means takes no turn, but is seen now.
        if usage == Use::Alone {
            source.ensure_no_other_user(1)?;
        }
        source.confirm()?;
        let device = unlock(self.backend, source, &mapping.device, &self.site.label(false))?;
        limits::apply(&source.stored, &mapping).map(|()| device)
    }

    fn map_and_note(&self, source: &Source, usage: Use, turn: &NameLock) -> Result<Mapping> {
        let Source { stored, image, fencing, .. } = source;
        if usage == Use::Alone {
            source.ensure_no_other_user(0)?;
        }
        // Setting a watch is a write.
        stored.pool.ensure_not_full(stored.header.data_pool.filter(|_| usage != Use::ReadOnly))?;
        let (attendance, before) = (stored.attendance()?, image.watchers()?);
        stored.ensure_published(&attendance, self.node, *fencing)?;
        if usage == Use::Shared
            && let Some((id, sole)) =
                attendance.clients.iter().find(|(id, client)| client.alone && is_among(**id, &before))
        {
            bail!(
                Precondition,
                "{stored} is in use by client.{} at {} (node {}), as its only writer; unstage it there first",
                id.0,
                sole.address,
                sole.node
            );
        }
        if usage != Use::ReadOnly {
            // Ceph has lost sight of these, but they may only be cut off.
            stored.fence(&attendance, |id, client| (client.alone || usage == Use::Alone) && !is_among(id, &before))?;
        }
        if usage != Use::ReadOnly {
            source.ensure_lock_can_be_had(&before)?;
        }

        let mapping = self.map(source, usage)?;
        let own = match self.route {
            Route::Krbd(_) => {
                let clients = self.kernel_clients()?;
                image.watchers()?.into_iter().filter(|watcher| clients.contains(&watcher.client)).collect()
            }
            _ => vec![presence::new_daemon(stored, image, &before)?],
        };
        ensure!(!own.is_empty(), Unavailable, "Ceph does not see this node's mapping of {stored}; retry");
        turn.confirm()?;
        stored.note_clients(self.node, &own, &before, (*fencing, usage == Use::Alone)).map(|()| mapping)
    }

    fn kernel_clients(&self) -> Result<Vec<ClientId>> {
        let mut clients = Vec::new();
        for mapping in self.site.mappings()? {
            let name = mapping.device.attribute("device/client_id")?.unwrap_or_default();
            clients.extend(name.trim_start_matches("client").parse().map(ClientId));
        }
        Ok(clients)
    }

    /// The device of a staging that has lost its mount while workloads go on using it.
    fn still_published(&self, source: &Source, usage: Use) -> Result<Option<Mapping>> {
        let table = MountTable::read()?;
        for mapping in self.site.mappings()? {
            let in_use = !mounts_of(&table, &mapping.device)?.is_empty();
            // ceph-csi's mappings are known only by names, which another cluster may have too.
            let is_other =
                |name, own: &str| mapping.device.attribute(name).map(|shown| shown.is_some_and(|shown| shown != own));
            let is_same = !is_other("device/image_id", source.stored.image_id.as_str())?
                && !is_other("device/cluster_fsid", &source.session.cluster.fsid()?.to_string())?;
            if in_use && is_same && mapping.is_served()? && mapping.device.is_read_only()? == (usage == Use::ReadOnly) {
                return Ok(Some(mapping));
            }
        }
        Ok(None)
    }

    fn map(&self, source: &Source, usage: Use) -> Result<Mapping> {
        let Source { session, stored, options, .. } = source;
        let force_unmap = match self.route {
            Route::Krbd(_) => options.unmap.force_krbd,
            Route::Nbd(_) => options.unmap.force_nbd,
            Route::Fuse => false,
        };
        let target = Target {
            access: &session.access,
            pool: PoolName::new(stored.pool.name())?,
            image: &stored.name,
            read_only: usage == Use::ReadOnly,
        };
        let request = MapRequest {
            target,
            label: self.site.label(force_unmap),
            options: &options.map,
            directory: &self.site.directory,
        };
        let mapping = match &self.route {
            Route::Nbd(recipe) => {
                Mapping::create(&Route::Nbd(Recipe { alone: usage == Use::Alone, ..recipe.clone() }), &request)?
            }
            route => Mapping::create(route, &request)?,
        };
        if let Route::Krbd(_) = self.route {
            let mapped = mapping.device.attribute("device/image_id")?;
            ensure!(
                mapped.as_deref() == Some(stored.image_id.as_str()),
                Busy,
                "{stored} was replaced while it was being mapped"
            );
            // krbd sets no watch for a read-only device, so a delete could not see it. A writable
            // one for the data will not do: readers would take turns holding the image's lock.
            if usage == Use::ReadOnly && stored.record.is_some() {
                let label = Label { watch_only: true, ..request.label };
                let target = Target { read_only: false, ..request.target };
                Mapping::create(&self.route, &MapRequest { label, target, ..request })?;
            }
        }
        Ok(mapping)
    }
}

fn nbd_route(site: &Site, source: &Source, node: &Node) -> Result<Route> {
    let Source { session, stored, options, .. } = source;
    node.backend.config.access_with(session.cluster.id(), None).map_err(|cause| {
        let reason =
            "rbd-nbd needs --credentials on the node, or the volume would fail when the driver's container restarts";
        cause.with_kind(Kind::Precondition).about(reason)
    })?;
    Ok(Route::Nbd(Recipe {
        owner: node.healer.owner(),
        cluster: session.cluster.id().to_string(),
        pool: stored.pool.number().0,
        image_id: stored.image_id.to_string(),
        alone: false,
        fencing: source.fencing.name().map(str::to_owned),
        options: nbd_options(&options.map),
        log: options.log.for_volume(&site.handle.file_name()),
    }))
}

fn krbd_obstacle(features: Features) -> Result<Option<String>> {
    let Some(supported) = krbd_features()? else { return Ok(Some("this node's kernel has no rbd module".to_owned())) };
    let missing = features.without(Features(supported));
    Ok((missing != Features::default()).then(|| format!("this node's krbd lacks the image features {missing}")))
}

/// msgr1 works on every kernel, so it is used unless something speaks for msgr2.
fn kernel_route(source: &Source) -> Result<KernelRoute> {
    step("asking the monitors for their addresses");
    let cluster = &source.session.cluster;
    let map = cluster.monitor_map()?;
    let protocol = match source.options.map.krbd.value("ms_mode") {
        Some("legacy") => Protocol::Msgr1,
        Some(_) => Protocol::Msgr2,
        None if cluster.setting("ms_client_mode")?.trim() == "secure" => Protocol::Msgr2Secure,
        None if map.msgr2.is_empty() => Protocol::Msgr1,
        None if map.msgr1.len() >= map.msgr2.len()
            && source.session.access.cluster.monitors.offer_msgr1(&map.msgr1) =>
        {
            Protocol::Msgr1
        }
        None => Protocol::Msgr2,
    };
    let (monitors, name) = if protocol == Protocol::Msgr1 { (map.msgr1, "msgr1") } else { (map.msgr2, "msgr2") };
    ensure!(
        !monitors.is_empty(),
        Precondition,
        "no monitor of cluster \"{}\" speaks {name}; change ms_mode in mapOptions",
        cluster.id()
    );
    let (may_be_fenced, shares) = (source.fencing != Fencing::Off, source.options.map.krbd.has("share"));
    ensure!(
        !(may_be_fenced && shares),
        Precondition,
        "with the map option share, fencing one volume would stop all; remove it"
    );
    // A kill during a map or unmap can leave the lock behind, and whoever wants it next blocklists its client.
    let takes_lock = source.stored.header.features.contains(Features::EXCLUSIVE_LOCK);
    let own_client = may_be_fenced || (takes_lock && !shares);
    ensure!(
        source.session.access.cluster.net_namespace.is_some() || host::network_outlives_container(),
        Precondition,
        "krbd would use this container's network, and its volumes would hang when that ends; run the node plugin with the host's network and process IDs, or set rbd.netNamespaceFilePath"
    );
    Ok(KernelRoute { own_client, fsid: cluster.fsid()?, monitors, protocol })
}
