//! NodePublishVolume and NodeUnpublishVolume. Neither needs Ceph.

use std::path::Path;

use super::path::{MountPoint, NodePath};
use super::site::{Handle, Site};
use super::volume_mount::{VolumeMount, mounts_of};
use crate::error::{Kind, Result, bail, ensure, error};
use crate::host::mapping::view;
use crate::host::mount::{self, MountOptions, MountTable};
use crate::volume::{AccessMode, AccessType, Capability};

pub struct PublishRequest {
    pub handle: Handle,
    pub staging: NodePath,
    pub target: NodePath,
    pub capability: Capability,
    pub read_only: bool,
    /// The attributes say so.
    pub encrypted: bool,
}

impl PublishRequest {
    fn is_read_only(&self) -> bool {
        self.read_only || self.capability.is_read_only()
    }

    /// `None` for a raw block volume.
    fn mount_options(&self) -> Option<MountOptions> {
        let AccessType::Mount { options, .. } = &self.capability.access else { return None };
        Some(if self.is_read_only() { options.read_only() } else { options.clone() })
    }
}

pub fn publish(request: &PublishRequest) -> Result<()> {
    let PublishRequest { handle, staging, target, capability, .. } = request;
    capability.check_supported().map_err(|fault| fault.with_kind(Kind::Precondition))?;
    let site = Site::open(staging, handle)?;
    if site.exists() {
        MountPoint::remove(&site.scratch())?;
    }
    let table = MountTable::read()?;
    let staged = site
        .staged(&table)?
        .ok_or_else(|| error!(Precondition, "the volume is not staged at {staging}; stage it first"))?;
    let path = target
        .resolve_parent()?
        .ok_or_else(|| error!(Precondition, "the parent of {target} does not exist; the caller must create it"))?;
    staged.ensure_served()?;
    ensure!(
        !request.encrypted || staged.device != staged.mapping.device,
        Precondition,
        "the volume is to be encrypted, but is staged in the clear; unstage it"
    );

    if let Some(mount) = table.at(&path) {
        let published = VolumeMount::of(mount, handle)?.filter(|found| found.mapping.device == staged.mapping.device);
        return check_same(
            &published.ok_or_else(|| error!(Conflict, "something else is mounted at {target}"))?,
            &staged,
            request,
        );
    }
    if let Some(how) = staged.differs_from(&capability.access) {
        bail!(Precondition, "the volume is staged {how}; publish it with the capability that it was staged with");
    }
    ensure!(
        request.is_read_only() || !staged.is_read_only()?,
        Precondition,
        "the volume is staged read-only; publish it read-only"
    );
    if capability.mode == AccessMode::OneWorkload
        && let Some(other) =
            mounts_of(&table, &staged.device)?.iter().find(|mount| !table.are_same(mount, &staged.mount))
    {
        bail!(Precondition, "the volume is for one workload only, and is published at {}", other.path.display());
    }

    let bound = bind(&site, &staged, &path, request);
    if bound.is_err() {
        // The error that matters is the first.
        let _ = MountPoint::remove(&path);
    }
    bound
}

fn check_same(published: &VolumeMount, staged: &VolumeMount, request: &PublishRequest) -> Result<()> {
    let same_flags = match request.mount_options() {
        Some(options) => published.mount.options().own_flags() == options.bind_flags(&staged.mount.options()),
        None => true,
    };
    // ceph-csi publishes a raw block volume read-only by the mount's flag alone.
    let same =
        same_flags && (published.is_read_only()? || published.mount.options().is_read_only()) == request.is_read_only();
    if let Some(how) =
        published.differs_from(&request.capability.access).or((!same).then(|| "with other flags".to_owned()))
    {
        bail!(Conflict, "the volume is already published at {} {how}; unpublish it first", request.target);
    }
    Ok(())
}

fn bind(site: &Site, staged: &VolumeMount, target: &Path, request: &PublishRequest) -> Result<()> {
    let Some(options) = request.mount_options() else {
        MountPoint::File.create(target)?;
        let needs_view = request.is_read_only() && !staged.is_read_only()?;
        let source = if needs_view { view::find_or_create(&staged.device)?.path() } else { site.entry.clone() };
        return mount::bind(&source, target);
    };
    MountPoint::Directory.create(target)?;
    let flags = options.bind_flags(&staged.mount.options());
    if flags == staged.mount.options().own_flags() {
        return mount::bind(&site.entry, target);
    }
    let scratch = site.scratch();
    MountPoint::Directory.create(&scratch)?;
    mount::bind_with_flags(&site.entry, &scratch, target, flags).and(MountPoint::remove(&scratch))
}

pub fn unpublish(target: &NodePath, handle: &Handle) -> Result<()> {
    let Some(path) = target.resolve_parent()? else { return Ok(()) };
    let mounted = MountTable::read()?.at(&path).map(VolumeMount::of_any_mapping).transpose()?.flatten();
    ensure!(
        mounted.is_none_or(|mounted| mounted.mapping.label.is_none() || mounted.belongs_to(handle)),
        Precondition,
        "another volume is published at {target}"
    );
    MountPoint::remove(&path)
}
