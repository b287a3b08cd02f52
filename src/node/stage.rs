//! NodeStageVolume and NodeUnstageVolume. Staging goes in this order:
//!
//! 1. Map the image, then read its record again.
//! 2. Format it if it is new, and record that it is used.
//! 3. Mount it. From here on a retry needs no Ceph.
//! 4. Grow the filesystem to the image.
//!
//! A retry undoes what a killed call left short of the mount, and starts over.

use super::attach::{Attacher, FENCED, Use};
use super::format::ensure_filesystem;
use super::path::{MountPoint, NodePath};
use super::site::{Handle, Site};
use super::source::Source;
use super::volume_mount::VolumeMount;
use super::{Node, expand};
use crate::ceph::NameLock;
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, ensure};
use crate::host::Device;
use crate::host::filesystem::{self, Filesystem};
use crate::host::mount::{self, MountOptions, MountTable, Mounted};
use crate::volume::{AccessMode, AccessType, Capability, Contents, Context, Fencing};

pub struct StageRequest {
    pub handle: Handle,
    pub staging: NodePath,
    pub capability: Capability,
    pub context: Context,
    pub secrets: Secrets,
    pub fencing: Fencing,
}

impl Node {
    pub fn stage(&self, request: &StageRequest) -> Result<()> {
        request.capability.check_supported().map_err(|fault| fault.with_kind(Kind::Precondition))?;
        let site = Site::open(&request.staging, &request.handle)?;
        ensure!(
            site.exists(),
            Precondition,
            "the staging path {} does not exist; the caller must create it",
            request.staging
        );
        self.healer
            .heal(&site, &request.secrets)
            .map_err(|error| error.about("the rbd-nbd daemon has died and cannot be replaced"))?;
        if let Some(staged) = site.staged(&MountTable::read()?)? {
            self.check_same(&site, &staged, request)?;
            grow(&site);
            return Ok(());
        }
        let Err(error) = self.bring_up(&site, request) else {
            grow(&site);
            return Ok(());
        };
        // After most errors no unstage follows, so nothing may stay mapped.
        match site.clear() {
            Ok(()) => {
                if error.kind != Kind::Unavailable {
                    self.take_leave(&request.handle);
                }
                Err(error)
            }
            Err(cause) => {
                tracing::warn!("cannot undo the staging: {cause}");
                Err(error.unsettled())
            }
        }
    }

    fn check_same(&self, site: &Site, staged: &VolumeMount, request: &StageRequest) -> Result<()> {
        let is_forced = || {
            let source = Source::find(&self.backend, &request.handle, &request.context, &request.secrets)?;
            Attacher::new(site, &source, self).map(|attacher| attacher.is_forced_read_only(&source))
        };
        let direction = match (staged.is_read_only()?, request.capability.is_read_only()) {
            (false, true) => Some("for writing".to_owned()),
            (true, false) if !is_forced()? => Some("read-only".to_owned()),
            _ => None,
        };
        if let Some(how) = staged.differs_from(&request.capability.access).or(direction) {
            bail!(Conflict, "the volume is already staged here {how}; unstage it first");
        }
        staged.ensure_served()?;
        if self.fencing_for(request) == Fencing::Off {
            return Ok(());
        }
        self.probes.read(&staged.mapping.device).map_err(|error| match error.kind {
            Kind::Internal => error.with_kind(Kind::Precondition).about(FENCED),
            _ => error,
        })
    }

    fn fencing_for(&self, request: &StageRequest) -> Fencing {
        request.fencing.max(if self.settings.fencing { Fencing::Possible } else { Fencing::Off })
    }

    fn bring_up(&self, site: &Site, request: &StageRequest) -> Result<()> {
        let mut source = Source::find(&self.backend, &request.handle, &request.context, &request.secrets)?;
        // Only speed depends on it, so it must not keep a workload from its data.
        let nearby = self.location.crush_location(&source.session.access.cluster);
        if let Err(error) = nearby.and_then(|location| source.options.map.read_near(&location)) {
            tracing::warn!("staging without read affinity: {error}");
        }
        self.limits.remember(&request.handle, &source.session.access.credentials);
        source.fencing = self.fencing_for(request);
        self.departures.expect(&request.handle, &source.stored, source.fencing);
        let attacher = Attacher::new(site, &source, self)?;
        let usage = match request.capability.mode {
            _ if request.capability.is_read_only() || attacher.is_forced_read_only(&source) => Use::ReadOnly,
            AccessMode::Shared => Use::Shared,
            _ => Use::Alone,
        };
        let AccessType::Mount { filesystem, options } = &request.capability.access else {
            return stage_block(site, &attacher, &mut source, usage);
        };
        let mut staging = FilesystemStaging { site, attacher, source, wanted: *filesystem };
        if usage == Use::ReadOnly {
            staging.for_reading(&options.read_only())
        } else {
            staging.mount(Use::Alone, options).map(drop)
        }
    }

    pub fn unstage(&self, staging: &NodePath, handle: &Handle) -> Result<()> {
        let site = Site::open(staging, handle)?;
        self.healer.heal_before_unstage(&site)?;
        site.clear()?;
        self.limits.forget(handle);
        self.take_leave(handle);
        Ok(())
    }
}

/// A filesystem that will not grow must still give access to its files. NodeExpandVolume
/// reports the failure.
fn grow(site: &Site) {
    let staged = MountTable::read().and_then(|table| site.staged(&table));
    if let Err(error) = staged.and_then(|staged| staged.as_ref().map_or(Ok(()), expand::grow_filesystem)) {
        tracing::warn!("the filesystem stays smaller than its volume: {error}");
    }
}

fn stage_block(site: &Site, attacher: &Attacher<'_>, source: &mut Source, usage: Use) -> Result<()> {
    let device = attacher.attach(source, usage)?;
    // Nodes that share a new volume race to record this.
    if let Err(error) = source.stored.set_contents(Contents::Used) {
        source.confirm()?;
        if source.stored.contents().is_some_and(|contents| contents != Contents::Used) {
            return Err(error);
        }
    }
    MountPoint::File.create(&site.entry)?;
    mount::bind(&device.path(), &site.entry)
}

struct FilesystemStaging<'a> {
    site: &'a Site,
    attacher: Attacher<'a>,
    source: Source,
    wanted: Option<Filesystem>,
}

impl FilesystemStaging<'_> {
    /// Skipping the journal of a filesystem that was not unmounted would hide files that were
    /// synced, so the first reader replays it on a writable device.
    fn for_reading(&mut self, options: &MountOptions) -> Result<()> {
        if self.mount(Use::ReadOnly, options)? == Mounted::Yes {
            return Ok(());
        }
        const REASON: &str = "the filesystem's journal must be replayed before it can be read";
        ensure!(
            !self.attacher.is_forced_read_only(&self.source),
            Precondition,
            "{REASON}, which the read-only map option forbids"
        );
        self.site.clear()?;
        // Readers that start together take turns, and all but the first find it done.
        let turn = [NameLock::take(&self.source.stored.pool, &format!("replay@{}", self.source.stored.image_id))?];
        let replayed = NameLock::hold_during(&turn, || {
            if self.mount(Use::ReadOnly, options)? == Mounted::Yes {
                return Ok(Mounted::Yes);
            }
            self.mount(Use::Alone, options).map_err(|error| error.about(REASON))?;
            self.site.clear()?;
            self.mount(Use::ReadOnly, options)
        });
        ensure!(replayed? == Mounted::Yes, Busy, "{REASON}, and another node has just written to it");
        Ok(())
    }

    /// Only the kernel can replay an xfs log. The repair gives up what is left of it.
    fn try_replay(&self, device: &Device) -> Result<()> {
        let scratch = self.site.scratch();
        MountPoint::Directory.create(&scratch)?;
        match mount::mount(device, &scratch, Filesystem::Xfs, &MountOptions::default()) {
            Err(damage) if damage.kind == Kind::Precondition => tracing::warn!("{damage}"),
            mounted => _ = mounted?,
        }
        MountPoint::remove(&scratch)
    }

    fn mount(&mut self, usage: Use, options: &MountOptions) -> Result<Mounted> {
        let device = self.attacher.attach(&mut self.source, usage)?;
        let writes = !options.is_read_only();
        let superblock = ensure_filesystem(&mut self.source, &device, self.wanted, writes)?;
        if writes && !device.is_claimed() {
            if self.source.stored.begin_repair()? {
                if superblock.filesystem == Filesystem::Xfs {
                    self.try_replay(&device)?;
                }
                filesystem::force_repair(&device, superblock.filesystem)?;
                self.source.stored.end_repair()?;
            } else if superblock.needs_check {
                filesystem::check_ext4(&device, false)?;
            }
            filesystem::grow_unmounted(&device, &superblock)?;
        }
        MountPoint::Directory.create(&self.site.entry)?;
        mount::mount(&device, &self.site.entry, superblock.filesystem, options)
    }
}
