//! Maps an image on this node. In turn with other nodes, and in this order:
//!
//! 1. Refuse if another writer has it, and fence those that have vanished.
//! 2. Map it.
//! 3. Note the new Ceph client on the image. No I/O comes before that, so every writer can be fenced.

use super::client_notes;
use super::route::choose_route;
use crate::ceph::{ClientId, Features, Watcher};
use crate::error::{Kind, Result, bail, ensure, error};
use crate::host::mapping::{DaemonSpec, Label, MapRequest, Mapping, Route, Target};
use crate::host::mount::MountTable;
use crate::id::PoolName;
use crate::node::Node;
use crate::node::staging::source::Source;
use crate::node::staging::staging_dir::StagingDir;
use crate::node::volume_mount::mounts_of;
use crate::store::locks::MappingLock;
use crate::store::nodes::{attachments, fencing};
use crate::store::{Attachments, LocalNode, NodeClient, VolumeImage, forbid_caching, is_among, outwait_silent_users};

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Use {
    /// Writes, and must be the image's only user.
    Alone,
    Shared,
    ReadOnly,
}

pub const FENCED: &str = "the old mapping fails, perhaps since it was fenced; end its workloads and unstage it";

pub struct Attacher<'a> {
    staging_dir: &'a StagingDir,
    pub node: &'a str,
    route: Route,
}

impl<'a> Attacher<'a> {
    pub fn new(staging_dir: &'a StagingDir, source: &mut Source, node: &'a Node) -> Result<Self> {
        let route = choose_route(staging_dir, source, node)?;
        Ok(Self { staging_dir, node: &node.location.node, route })
    }

    /// Whether the map options ask for a read-only device.
    pub fn is_forced_read_only(&self, source: &Source) -> bool {
        let options = &source.options.map;
        match self.route {
            Route::Krbd(_) | Route::Fuse => options.krbd.has("ro") || options.krbd.has("read_only"),
            Route::Nbd(_) => options.nbd.has("read-only"),
        }
    }

    /// Maps the image, unless this staging has it mapped already. It writes nothing to the device.
    pub fn attach(&self, source: &mut Source, usage: Use) -> Result<Mapping> {
        let mapping = match self.still_published(source, usage)? {
            Some(mapping) => {
                attachments::ensure_published(
                    &source.image,
                    &attachments::read(&source.image)?,
                    self.node,
                    &source.publication,
                )?;
                mapping.device.read_uncached().map_err(|error| error.with_kind(Kind::Precondition).about(FENCED))?;
                mapping
            }
            None => {
                self.staging_dir.clear()?;
                // A static volume's readers may lack the right to write, and need no note.
                if source.image.record.is_none() && usage == Use::ReadOnly {
                    self.map(source, usage)?
                } else {
                    let lock = MappingLock::take(&source.image.pool, &source.image.image_id)?;
                    self.map_and_note(&lock, source, usage)?
                }
            }
        };
        // Whoever maps by other means takes no turn, but is seen now.
        if usage == Use::Alone {
            source.ensure_no_other_user(1)?;
        }
        source.confirm().map(|()| mapping)
    }

    fn map_and_note(&self, lock: &MappingLock, source: &Source, usage: Use) -> Result<Mapping> {
        let Source { image, opened, publication, .. } = source;
        // A move or a revert may have had the turn before.
        image.reread()?.ok_or_else(|| error!(Busy, "{image} has just been moved or deleted; retry"))?.ensure_whole()?;
        if usage != Use::ReadOnly {
            outwait_silent_users(image, opened)?;
        }
        if usage == Use::Alone {
            source.ensure_no_other_user(0)?;
        }
        // Setting a watch is a write.
        image.pool.ensure_not_full(image.header.data_pool.filter(|_| usage != Use::ReadOnly))?;
        let (attachments, before) = (attachments::read(image)?, opened.watchers()?);
        attachments::ensure_published(image, &attachments, self.node, publication)?;
        if usage == Use::Shared
            && let Some((id, sole)) =
                attachments.clients.iter().find(|(id, client)| client.alone && is_among(**id, &before))
        {
            bail!(
                Precondition,
                "{image} is in use by client.{} at {} (node {}), as its only writer; unstage it there first",
                id.0,
                sole.address,
                sole.node
            );
        }
        let attachments = self.shut_out_own_dead_clients(lock, source, attachments, &before, usage)?;
        if usage != Use::ReadOnly {
            self.shut_out_the_vanished(lock, image, &attachments, &before, usage)?;
            source.ensure_lock_can_be_had(&before)?;
            // An earlier writer's blocklist entry may have expired, or may expire while this node writes.
            image.pool.renew_fences()?;
        }
        if self.takes_exclusive_lock(image, usage) {
            image.pool.ensure_lock_can_be_taken(&image.image_id)?;
        }
        if usage != Use::ReadOnly && !matches!(self.route, Route::Krbd(_)) {
            forbid_caching(image)?;
        }

        let mapping = self.map(source, usage)?;
        let own = match self.route {
            Route::Krbd(_) => {
                let clients = self.kernel_clients()?;
                opened.watchers()?.into_iter().filter(|watcher| clients.contains(&watcher.client)).collect()
            }
            _ => vec![client_notes::new_daemon(image, opened, &before)?],
        };
        ensure!(!own.is_empty(), Unavailable, "Ceph does not see this node's mapping of {image}; retry");
        let fenceable = !matches!(&self.route, Route::Krbd(route) if !route.own_client);
        let note = NodeClient {
            node: self.node.to_owned(),
            alone: usage == Use::Alone,
            reader: usage == Use::ReadOnly,
            fenceable,
            cluster: publication.cluster.clone(),
            ..NodeClient::default()
        };
        attachments::note_clients(image, &own, &note, |now| {
            attachments::ensure_published(image, now, self.node, publication)
        })
        .map(|()| mapping)
    }

    /// Only rbd-nbd opens an image read-only for a reader. With krbd, a reader sets its watch through a writable mapping.
    fn takes_exclusive_lock(&self, image: &VolumeImage, usage: Use) -> bool {
        let maps_for_writing = usage != Use::ReadOnly || !matches!(self.route, Route::Nbd(_));
        maps_for_writing && image.header.features.contains(Features::EXCLUSIVE_LOCK)
    }

    /// A client of this node has ended if this kernel no longer maps the volume, as after a reboot. Nobody needs to wait
    /// for such a client to reconnect. Returns the attachments as they are afterwards.
    fn shut_out_own_dead_clients(
        &self,
        _lock: &MappingLock,
        source: &Source,
        attachments: Attachments,
        watchers: &[Watcher],
        usage: Use,
    ) -> Result<Attachments> {
        let image = &source.image;
        let this_node = LocalNode { name: self.node, image };
        let is_dead = |id, client: &NodeClient| {
            let is_own = if client.fenceable { this_node.provably_owns(client) } else { this_node.owns(client) };
            // Two clusters behind one NAT gateway have the same IP address.
            is_own && !client.cluster.is_provably_not(&source.publication.cluster) && !is_among(id, watchers)
        };
        if usage == Use::ReadOnly && !self.takes_exclusive_lock(image, usage) {
            return Ok(attachments);
        }
        if !attachments.clients.iter().any(|(id, client)| is_dead(*id, client)) {
            return Ok(attachments);
        }
        if client_notes::is_mapped_here(&self.staging_dir.handle)? {
            return Ok(attachments);
        }
        // A shared kernel client may be serving this node's other volumes.
        attachments::forget_clients(image, |id, client| is_dead(id, client) && !client.fenceable)?;
        fencing::fence(image, &attachments, |id, client| is_dead(id, client) && client.fenceable)?;
        attachments::read(image)
    }

    /// Fences the conflicting clients that Ceph has lost sight of, before this node maps the image for writing.
    fn shut_out_the_vanished(
        &self,
        _lock: &MappingLock,
        image: &VolumeImage,
        attachments: &Attachments,
        watchers: &[Watcher],
        usage: Use,
    ) -> Result<()> {
        let is_rival = |client: &NodeClient| client.alone || usage == Use::Alone;
        let has_rival = |node: &str| attachments.clients.values().any(|client| client.node == node && is_rival(client));
        let has_namesake = LocalNode { name: self.node, image }.has_namesake_in(attachments);
        fencing::ensure_all_noted(image, attachments, |node| {
            (node != self.node || has_namesake) && (usage == Use::Alone || has_rival(node))
        })?;
        fencing::fence_vanished(image, attachments, watchers, is_rival)
    }

    fn kernel_clients(&self) -> Result<Vec<ClientId>> {
        self.staging_dir
            .mappings()?
            .iter()
            .filter_map(|mapping| client_notes::kernel_client(mapping).transpose())
            .collect()
    }

    /// The device of a staging that has lost its mount while workloads go on using it.
    fn still_published(&self, source: &Source, usage: Use) -> Result<Option<Mapping>> {
        let table = MountTable::read()?;
        for mapping in self.staging_dir.mappings()? {
            let in_use = !mounts_of(&table, &mapping.device)?.is_empty();
            // ceph-csi's mappings are known only by names, which another cluster may have too.
            let is_other =
                |name, own: &str| mapping.device.attribute(name).map(|shown| shown.is_some_and(|shown| shown != own));
            let is_same = !is_other("device/image_id", source.image.image_id.as_str())?
                && !is_other("device/cluster_fsid", &source.session.cluster.fsid()?.to_string())?;
            if in_use && is_same && mapping.is_served()? && mapping.device.is_read_only()? == (usage == Use::ReadOnly) {
                return Ok(Some(mapping));
            }
        }
        Ok(None)
    }

    fn map(&self, source: &Source, usage: Use) -> Result<Mapping> {
        let Source { session, image, options, .. } = source;
        let force_unmap = match self.route {
            Route::Krbd(_) => options.unmap.force_krbd,
            Route::Nbd(_) => options.unmap.force_nbd,
            Route::Fuse => false,
        };
        let target = Target {
            access: &session.access,
            pool: PoolName::new(image.pool.name())?,
            image: &image.name,
            read_only: usage == Use::ReadOnly,
        };
        let request = MapRequest {
            target,
            label: self.staging_dir.label(force_unmap),
            options: &options.map,
            directory: &self.staging_dir.directory,
        };
        let mapping = match &self.route {
            Route::Nbd(daemon_spec) => Mapping::create(
                &Route::Nbd(DaemonSpec { alone: usage == Use::Alone, ..daemon_spec.clone() }),
                &request,
            )?,
            route => Mapping::create(route, &request)?,
        };
        if let Route::Krbd(_) = self.route {
            let mapped = mapping.device.attribute("device/image_id")?;
            ensure!(
                mapped.as_deref() == Some(image.image_id.as_str()),
                Busy,
                "{image} was replaced while it was being mapped"
            );
            // krbd sets no watch for a read-only device, so a delete could not see it. A writable
            // one for the data will not do: readers would take turns holding the image's lock.
            if usage == Use::ReadOnly && image.record.is_some() {
                let label = Label { watch_only: true, ..request.label };
                let target = Target { read_only: false, ..request.target };
                Mapping::create(&self.route, &MapRequest { label, target, ..request })?;
            }
        }
        Ok(mapping)
    }
}
