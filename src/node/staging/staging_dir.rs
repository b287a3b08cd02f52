//! One volume's place in a staging directory. As with ceph-csi, it is mounted at
//! `<staging path>/<handle>`.

use std::fs::{File, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::inherited;
use crate::cephcsi::Stash;
use crate::error::{Context, Result, bail, ensure};
use crate::host::mapping::{self, Label, Mapping, Tag, view};
use crate::host::mount::{self, Mount, MountTable};
use crate::host::{filesystem, luks, release};
use crate::node::handle::Handle;
use crate::node::path::{MountPoint, NodePath};
use crate::node::volume_mount::{VolumeMount, mounts_of};
use crate::progress::{poll, step};

pub struct StagingDir {
    pub handle: Handle,
    pub directory: PathBuf,
    /// Where the volume is mounted.
    pub entry: PathBuf,
    tag: Tag,
    /// Keeps out another driver process. `None` if the directory does not exist.
    lock: Option<File>,
}

impl StagingDir {
    pub fn open(staging: &NodePath, handle: &Handle) -> Result<Self> {
        let lock = staging.resolve()?.as_deref().map(lock_directory).transpose()?;
        let directory = staging.resolve_as_far_as_it_exists()?;
        let entry = directory.join(handle.file_name());
        // A volume that is mounted here may have been staged by way of another bind mount.
        let mounted = MountTable::read()?.at(&entry).map(|mount| VolumeMount::of(mount, handle)).transpose()?.flatten();
        let label = mounted.and_then(|mounted| mounted.mapping.label);
        let tag = label.map_or_else(|| Tag::of(entry.as_os_str().as_bytes()), |label| label.staging);
        Ok(Self { handle: handle.clone(), directory, entry, tag, lock })
    }

    pub fn exists(&self) -> bool {
        self.lock.is_some()
    }

    /// Where a bind mount gets its flags before it is shown to anybody.
    pub fn scratch(&self) -> PathBuf {
        self.directory.join(format!(".bind-{}", self.tag))
    }

    /// An empty file that exists while a publish is staging the volume anew.
    pub fn restage_marker(&self) -> PathBuf {
        self.directory.join(format!(".restage-{}", self.tag))
    }

    pub fn label(&self, force_unmap: bool) -> Label {
        Label { volume: self.handle.tag(), staging: self.tag, force_unmap, watch_only: false }
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        let (mut own, others): (Vec<_>, _) = Mapping::all()?
            .into_iter()
            .partition(|mapping| mapping.label.is_some_and(|label| label.staging == self.tag));
        own.extend(inherited::mappings_at(&self.entry, &self.handle, others)?);
        Ok(own)
    }

    /// The volume's mount, if it is staged here. Anything else mounted in its place is an error.
    pub fn staged(&self, table: &MountTable) -> Result<Option<VolumeMount>> {
        let Some(mount) = table.at(&self.entry) else { return Ok(None) };
        match VolumeMount::of(mount, &self.handle)? {
            Some(staged) => Ok(Some(staged)),
            None => bail!(Precondition, "what is mounted at {} is not this volume; unstage it", self.entry.display()),
        }
    }

    /// Undoes a staging, from whatever step it has reached. Needs neither config nor Ceph.
    pub fn clear(&self) -> Result<()> {
        if self.exists() {
            MountPoint::remove(&self.scratch())?;
        }
        let mut mappings = Vec::new();
        for mapping in self.mappings_to_remove()? {
            let is_disconnected = mapping.disconnect_if_dead()?;
            self.release(&mapping)?;
            view::remove_all(&mapping.front()?)?;
            mappings.push((mapping, is_disconnected));
        }
        if self.exists() {
            MountPoint::remove(&self.entry)?;
        }
        for (mapping, is_disconnected) in mappings {
            // Some swap files are searched for only once the filesystem has outlived its last mount.
            if filesystem::is_active_on(&mapping.front()?) {
                self.release(&mapping)?;
            }
            mapping.lock()?;
            if !is_disconnected {
                mapping.remove()?;
            }
        }
        if self.exists() {
            mapping::stop_daemons(&self.directory, self.tag)?;
            Stash::remove(&self.directory)?;
        }
        Ok(())
    }

    /// Undoes what workloads have left on the volume. It comes before the unmount, which a frozen filesystem would outlive.
    fn release(&self, mapping: &Mapping) -> Result<()> {
        let device = mapping.front()?;
        if MountTable::read()?.of(&device).iter().any(|mount| mount.path == self.entry) {
            mount::unmount_nested(&self.entry)?;
        }
        match release(&device) {
            Err(error) if mapping.is_forced() => tracing::warn!("unmapping by force: {error}"),
            released => released?,
        }
        Ok(())
    }

    fn mappings_to_remove(&self) -> Result<Vec<Mapping>> {
        let table = MountTable::read()?;
        let staging = table.at(&self.entry);
        let is_part_of_staging = |mount: &Mount| staging.is_some_and(|staging| table.is_part_of(mount, staging));
        let other_mount = |mapping: &Mapping| {
            let mounts = mounts_of(&table, &mapping.device)?;
            Result::<_>::Ok(mounts.into_iter().find(|mount| !is_part_of_staging(mount)))
        };
        let mut mappings = self.mappings()?;
        for mapping in &mappings {
            // A bound device node does not hold its device, and would come to mean the next one.
            if let Some(mount) = other_mount(mapping)? {
                bail!(Precondition, "the volume is still published at {}; unpublish it first", mount.path.display());
            }
        }
        // A mounted filesystem holds its device, so that is the right one even if its label is lost.
        let device = staging.filter(|mount| !mount.is_raw_block()).map(|mount| mount.device()).transpose()?.flatten();
        if let Some(mounted) = device.map(|device| Mapping::of(luks::backing_of(device)?)).transpose()?.flatten()
            && mounted.label.is_none()
            && mappings.iter().all(|mapping| mapping.device != mounted.device)
            && other_mount(&mounted)?.is_none()
        {
            mappings.push(mounted);
        }
        // The watch goes last, so that the image counts as in use for as long as it is.
        mappings.sort_by_key(|mapping| mapping.label.is_some_and(|label| label.watch_only));
        Ok(mappings)
    }
}

fn lock_directory(path: &Path) -> Result<File> {
    ensure!(path.is_dir(), Precondition, "the staging path {} is not a directory", path.display());
    step(format_args!("locking {}", path.display()));
    let directory = File::open(path).context(format_args!("open {}", path.display()))?;
    let locked = poll(Duration::from_secs(3), || match directory.try_lock() {
        Ok(()) => Ok(Some(())),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(cause),
    });
    ensure!(
        locked.context("lock the staging path")?.is_some(),
        Busy,
        "another process is working in {}",
        path.display()
    );
    Ok(directory)
}
