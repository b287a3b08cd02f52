//! Images as block devices, through one of three mounters.
//!
//! Every mapping carries a [`Label`] that the kernel keeps for it. That is all the node needs to
//! find it again, whatever became of the process, the config or the cluster.

mod ceph_tool;
mod daemon_log;
mod daemon_spec;
mod fuse;
mod krbd;
mod label;
mod loop_device;
mod nbd;
mod nbd_errors;
mod nbd_netlink;
mod options;
pub mod view;
mod write_loss;

use std::fmt;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

pub use ceph_tool::become_rbd;
pub use daemon_log::{DaemonLog, LogOptions, LogStrategy};
pub use daemon_spec::DaemonSpec;
pub use fuse::NAME as FUSE_DAEMON;
pub use krbd::{KernelRoute, Protocol, krbd_features, krbd_has_msgr2, krbd_takes_key};
pub use label::{Label, Tag};
pub use nbd::nbd_options;
pub use options::{MapOptions, UnmapOptions};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
pub use write_loss::PendingWrites;

use super::holders::holders_of;
use super::{Device, luks};
use crate::config::Access;
use crate::error::{Context, Result, bail, ensure, error};
use crate::fail_point;
use crate::id::{ImageName, PoolName};
use crate::progress::step;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Mounter {
    Krbd,
    Nbd,
    Fuse,
}

impl Mounter {
    pub fn parse(text: &str) -> Result<Self> {
        // Classes say so, since ceph-csi takes every word but rbd-nbd for krbd.
        let text = if matches!(text, "krbd" | "kernel") { "rbd" } else { text };
        let found = [Self::Krbd, Self::Nbd, Self::Fuse].into_iter().find(|mounter| mounter.to_string() == text);
        found.ok_or_else(|| error!(Invalid, "mounter {text:?} is unknown; use rbd, rbd-nbd or rbd-fuse"))
    }
}

impl fmt::Display for Mounter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Krbd => "rbd",
            Self::Nbd => "rbd-nbd",
            Self::Fuse => "rbd-fuse",
        })
    }
}

pub enum Route {
    Krbd(KernelRoute),
    Nbd(DaemonSpec),
    Fuse,
}

pub struct Target<'a> {
    pub access: &'a Access,
    pub pool: PoolName,
    pub image: &'a ImageName,
    pub read_only: bool,
}

pub struct MapRequest<'a> {
    pub target: Target<'a>,
    pub label: Label,
    pub options: &'a MapOptions,
    /// Where rbd-fuse may make its mount point.
    pub directory: &'a Path,
}

#[derive(Clone, Debug)]
pub struct Mapping {
    pub device: Device,
    pub mounter: Mounter,
    /// `None` for a mapping that somebody else made.
    pub label: Option<Label>,
    /// The text that the kernel keeps, whoever wrote it.
    pub mark: String,
    pub log: Option<DaemonLog>,
}

impl Mapping {
    pub fn create(route: &Route, request: &MapRequest<'_>) -> Result<Self> {
        let Target { access, pool, image, .. } = &request.target;
        fail_point::named("stage.map");
        step(format_args!("mapping {pool}/{image}"));
        on_own_thread(access, || match route {
            Route::Krbd(route) => krbd::map(route, request),
            Route::Nbd(daemon_spec) => nbd::map(&request.target, daemon_spec, &daemon_spec.cookie(&request.label)?),
            Route::Fuse => fuse::map(request),
        })?;
        fail_point::passed();
        let Some(mapping) = Self::all()?.into_iter().find(|mapping| mapping.label == Some(request.label)) else {
            bail!(Internal, "{pool}/{image} was mapped, but no device shows it");
        };
        ensure!(
            mapping.mounter != Mounter::Nbd || nbd::kept_cookie(&mapping.device)?.is_some(),
            Precondition,
            "rbd-nbd needs Linux 5.14 or later, or its volumes would fail when the driver's container restarts"
        );
        mapping.device.await_node()?;
        // The last user of a loop or nbd device may have left the flag.
        mapping.device.clear_read_only_flag()?;
        if let Route::Nbd(daemon_spec) = route {
            nbd::shorten_timer(&mapping.device, daemon_spec);
        }
        Ok(mapping)
    }

    /// The device that workloads use: the decrypted one, if there is one.
    pub fn front(&self) -> Result<Device> {
        luks::front_of(&self.device)
    }

    /// Takes the decryption off the device, if it has any.
    pub fn lock(&self) -> Result<()> {
        let Some(opened) = luks::Opened::on(&self.device)? else { return luks::close_remains(&self.device) };
        self.flush(&opened.device)?;
        opened.close(self.is_forced())
    }

    pub fn is_forced(&self) -> bool {
        self.label.is_some_and(|label| label.force_unmap)
    }

    fn flush(&self, device: &Device) -> Result<()> {
        let Err(failure) = device.flush() else { return Ok(()) };
        // With force, nothing about the device may stand in the way, and a read could wait for long.
        let has_daemon = self.is_forced() || self.is_served()?;
        let answers_reads = has_daemon && (self.is_forced() || self.device.read_uncached().is_ok());
        if PendingWrites::on_device(has_daemon, answers_reads).may_be_given_up(self.is_forced()) {
            tracing::warn!("giving up what was not yet written: {failure}");
            return Ok(());
        }
        Err(failure.about("writes have not reached Ceph, so the device stays mapped").after_write())
    }

    pub fn daemon_spec(&self) -> Option<DaemonSpec> {
        DaemonSpec::in_cookie(&self.mark)
    }

    /// Gives an nbd device a new daemon. The caller vouches that it is the same image.
    pub fn reattach(&self, target: &Target<'_>, daemon_spec: &DaemonSpec) -> Result<()> {
        fail_point::named("nbd.reattach");
        step(format_args!("reattaching {}", self.device));
        on_own_thread(target.access, || nbd::attach(self, target, daemon_spec))?;
        nbd::shorten_timer(&self.device, daemon_spec);
        Ok(())
    }

    /// Fails the waiting requests of an nbd device that has no daemon, and all later requests.
    pub fn fail_requests(&self) -> Result<()> {
        nbd::fail_requests(self)
    }

    /// Leaves an nbd device waiting for the next one.
    pub fn kill_daemon(&self) -> Result<()> {
        nbd::kill(&self.mark)
    }

    /// `None` for a device of another kind, or one that is not connected.
    pub fn of(device: Device) -> Result<Option<Self>> {
        let (mounter, name) = match device.name().trim_end_matches(|c: char| c.is_ascii_digit()) {
            "rbd" => (Mounter::Krbd, krbd::label_text(&device)?),
            "nbd" => (Mounter::Nbd, nbd::label_text(&device)?),
            "loop" => (Mounter::Fuse, fuse::label_text(&device)?),
            _ => return Ok(None),
        };
        let log = name.as_deref().and_then(DaemonSpec::in_cookie).and_then(|daemon_spec| daemon_spec.log);
        Ok(name.map(|mark| Self { device, mounter, label: Label::parse(&mark), mark, log }))
    }

    pub fn all() -> Result<Vec<Self>> {
        Device::all()?.into_iter().filter_map(|device| Self::of(device).transpose()).collect()
    }

    /// Cheap enough to ask often: with no nbd device connected, it looks at no process.
    pub fn any_nbd_lacks_daemon() -> Result<bool> {
        let mut cookies = Vec::new();
        for device in Device::all()?.iter().filter(|device| device.name().starts_with("nbd")) {
            cookies.extend(nbd::kept_cookie(device)?);
        }
        Ok(!cookies.is_empty() && !nbd::are_served(&cookies)?)
    }

    /// False if the daemon that served the device has died.
    pub fn is_served(&self) -> Result<bool> {
        match (self.mounter, &self.label) {
            (Mounter::Nbd, Some(_)) if !self.mark.is_empty() => nbd::is_served(&self.mark),
            (Mounter::Fuse, Some(label)) => fuse::is_served(label),
            _ => Ok(true),
        }
    }

    /// Makes the device notice that its image has grown. For rbd-nbd that is up to the daemon.
    pub fn refresh(&self) -> Result<()> {
        step(format_args!("refreshing the size of {}", self.device));
        match self.mounter {
            Mounter::Krbd => krbd::refresh(&self.device),
            Mounter::Nbd => Ok(()),
            Mounter::Fuse => fuse::refresh(&self.device),
        }
    }

    /// Grows an nbd device whose daemon has not. `size` must be the image's real size: the daemon
    /// drops writes beyond that without an error.
    pub fn grow_nbd(&self, size: u64) -> Result<()> {
        nbd::resize(&self.device, size)
    }

    /// Fails the requests that a dead rbd-nbd has left unanswered, for which an unmount would wait
    /// for ever. Says whether it did; the device then goes by itself when it is closed.
    pub fn disconnect_if_dead(&self) -> Result<bool> {
        let is_dead = self.mounter == Mounter::Nbd && !self.is_served()?;
        if is_dead {
            step(format_args!("disconnecting {}", self.device));
            nbd::unmap(self)?;
        }
        Ok(is_dead)
    }

    /// rbd-fuse's own mount stays, for [`stop_daemons`].
    pub fn remove(&self) -> Result<()> {
        let device = &self.device;
        let force = self.is_forced();
        ensure!(force || !device.is_claimed(), Precondition, "{device} is still in use, by {}", holders_of(device));
        fail_point::named("unstage.unmap");
        step(format_args!("unmapping {device}"));
        // A dead device has nothing left to save, and must still be removable.
        if self.is_served()? {
            self.flush(device)?;
        }
        match self.mounter {
            Mounter::Krbd => krbd::unmap(device, force),
            Mounter::Nbd => nbd::unmap(self),
            Mounter::Fuse => loop_device::detach(device),
        }
        .map(|()| fail_point::passed())
    }
}

/// Ends what outlives the devices of a staging, or was started for one that never got a device.
pub fn stop_daemons(directory: &Path, staging: Tag) -> Result<()> {
    fuse::stop_all(directory, staging)
}

/// The thread takes a key and perhaps a network namespace to its grave.
fn on_own_thread(access: &Access, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let span = tracing::Span::current();
    let run = || {
        let _span = span.enter();
        access.cluster.net_namespace.as_deref().map(enter_network_namespace).transpose()?;
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, run).context("start a thread")?;
        thread.join().unwrap_or_else(|_| Err(error!(Internal, "mapping panicked")))
    })
}

fn enter_network_namespace(path: &Path) -> Result<()> {
    let entered = File::open(path)
        .and_then(|file| Ok(move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?));
    entered.map_err(|cause| error!(Precondition, "cannot enter netNamespaceFilePath {}: {cause}", path.display()))
}
