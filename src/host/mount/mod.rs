//! Mounts, by system call. The `mount` program is slower, and drops SELinux options without a
//! word when it cannot see the host's SELinux config.

mod options;
mod table;

use std::ffi::CString;
use std::path::Path;
use std::time::Duration;

pub use options::MountOptions;
use rustix::io::Errno;
use rustix::mount::{self as sys, MountFlags, MountPropagationFlags, UnmountFlags};
pub use table::{Mount, MountTable, unescape};

use super::Device;
use super::filesystem::Filesystem;
use crate::error::{Context, Result, bail, ensure};
use crate::fail_point;
use crate::progress::{poll, step};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Mounted {
    Yes,
    /// The device is read-only, and the journal must be replayed first.
    NeedsReplay,
}

pub fn mount(device: &Device, at: &Path, filesystem: Filesystem, options: &MountOptions) -> Result<Mounted> {
    fail_point::named("stage.mount");
    step(format_args!("mounting {device}"));
    let data = CString::new(options.data(filesystem.default_mount_option())).context("pass the mount options")?;
    match sys::mount(device.path(), at, filesystem.name(), options.flags(), data.as_c_str()) {
        Err(Errno::ROFS) if options.is_read_only() => Ok(Mounted::NeedsReplay),
        Err(Errno::NODEV) => bail!(Precondition, "this node's kernel has no {filesystem}"),
        Err(cause) if is_refusal(cause, device) => bail!(
            Precondition,
            "the kernel refused to mount {device} as {filesystem} with the options {}: {cause}; \
             `dmesg` on the node tells whether an option or the filesystem is at fault",
            options.names()
        ),
        other => other
            .map(|()| fail_point::passed())
            .map(|()| Mounted::Yes)
            .context(format_args!("mount {device} at {}", at.display())),
    }
}

/// Whether the filesystem or an option is at fault. The kernel also answers EIO for a journal that is damaged.
fn is_refusal(cause: Errno, device: &Device) -> bool {
    match cause {
        Errno::INVAL | Errno::UCLEAN | Errno::BADMSG | Errno::NOENT => true,
        Errno::IO => device.read_uncached().is_ok(),
        _ => false,
    }
}

pub fn bind(source: &Path, target: &Path) -> Result<()> {
    sys::mount_bind(source, target).map(|()| fail_point::passed()).context(format_args!(
        "bind {} to {}",
        source.display(),
        target.display()
    ))
}

/// Binds `source` to `target` with other flags, by way of the directory `scratch`.
///
/// Changing the flags at `target` would leave it writable for a moment, and for good in the
/// mount namespaces that it has already spread to.
pub fn bind_with_flags(source: &Path, scratch: &Path, target: &Path, flags: MountFlags) -> Result<()> {
    bind(source, scratch)?;
    let changed = sys::mount_remount(scratch, flags | MountFlags::BIND, "").context("set the flags of a bind mount");
    let bound = changed.and_then(|()| bind(scratch, target));
    bound.and(unmount_all(scratch))
}

/// Unmounts whatever is stacked at `path`. Never lazily: that would report success while data
/// is still unwritten.
pub fn unmount_all(path: &Path) -> Result<()> {
    while MountTable::read()?.at(path).is_some() {
        step(format_args!("unmounting {}", path.display()));
        let outcome = poll(Duration::from_secs(2), || match sys::unmount(path, UnmountFlags::NOFOLLOW) {
            Err(Errno::BUSY) => Ok(None),
            other => other.map(Some),
        });
        let done = outcome.context(format_args!("unmount {}", path.display()))?.is_some();
        ensure!(
            done,
            Precondition,
            "{} is busy; end the processes that use it, and remove any loop device or swap that was set up through that path",
            path.display()
        );
        fail_point::passed();
    }
    Ok(())
}

/// Unmounts what a workload has mounted inside the mount at `path`, which would keep that mount busy for good.
pub fn unmount_nested(path: &Path) -> Result<()> {
    let table = MountTable::read()?;
    let Some(outer) = table.at(path) else { return Ok(()) };
    // Propagation can show the mount at several paths, each with its own nested mounts.
    let copies =
        table.iter().filter(|mount| mount.fs_type == outer.fs_type && mount.path.file_name() == path.file_name());
    for copy in copies.filter(|mount| table.are_same(mount, outer)) {
        if !table.iter().any(|mount| copy.has_child(mount)) {
            continue;
        }
        // The unmounts must not spread: to other pods of the volume, or to the node's own /dev if that was bound in there.
        sys::mount_change(&copy.path, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .context(format_args!("make {} private", copy.path.display()))?;
        let nested: Vec<&Mount> =
            table.iter().filter(|mount| mount.path != copy.path && mount.path.starts_with(&copy.path)).collect();
        // A later mount may cover an earlier mount, or lie inside it.
        for mount in nested.into_iter().rev() {
            unmount_all(&mount.path)?;
            tracing::warn!("unmounted {}, which a workload had left in the volume", mount.path.display());
        }
    }
    Ok(())
}
