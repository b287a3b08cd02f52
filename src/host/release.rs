//! Undoes what workloads have left on a device and would keep it from being unmapped: a frozen filesystem, swap,
//! partitions, device-mapper and md devices, loop devices and the read-only flag.
//!
//! It works from the top of the stack down. It only deactivates, so the data stays as the workload has left it. It forces
//! nothing: a device that something still has open stays, and the error names that user.

use std::fs::{self, File};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use rustix::fs::Dev;

use super::holders::holders_of;
use super::mapping::{Mapping, view};
use super::sys::{self, DeviceMapperRequest, LoopRequest};
use super::{Device, filesystem, swap};
use crate::error::{Context, Result, bail, ensure, error};
use crate::progress::{poll, step};

const MAX_DEPTH: usize = 16;
/// udev opens a device for a moment after every change.
const BUSY_TIMEOUT: Duration = Duration::from_secs(3);
const LOOP_STATUS_TIMEOUT: Duration = Duration::from_secs(2);

/// The caller vouches that no workload is to use the device any more. The driver's own read-only views of it stay.
pub fn release(device: &Device) -> Result<()> {
    release_at_depth(device, &attached_loops()?, 0)
}

struct AttachedLoop {
    device: Device,
    backing: [Dev; 2],
}

impl AttachedLoop {
    /// `None` if the device no longer has the same backing. While it is open, nobody can give it another file.
    fn open(&self) -> Option<File> {
        let file = File::open(self.device.path()).ok()?;
        (sys::loop_backing_devices(&file).ok()? == self.backing).then_some(file)
    }

    fn detach(&self) -> io::Result<()> {
        if let Some(file) = self.open() {
            sys::loop_ioctl(&file, LoopRequest::Detach)?;
        }
        // The kernel puts the detach off until the last user closes the device.
        match self.open() {
            Some(_) => Err(io::ErrorKind::ResourceBusy.into()),
            None => Ok(()),
        }
    }
}

fn release_at_depth(device: &Device, loops: &[AttachedLoop], depth: usize) -> Result<()> {
    ensure!(depth < MAX_DEPTH, Precondition, "too many devices are stacked below {device}; remove them by hand");
    // All that lies above needs to write through this device.
    if device.attribute("dm/suspended")?.as_deref() == Some("1") {
        device_mapper(DeviceMapperRequest::Resume, device).context(format_args!("resume {device}"))?;
    }
    match device.clear_read_only_flag() {
        // An md array refuses if a member is read-only. The array can be stopped all the same.
        Err(error) if depth > 0 => tracing::warn!("{device} stays read-only until it is removed: {error}"),
        cleared => _ = cleared?,
    }
    filesystem::thaw(device)?;
    swap::turn_off(device)?;

    for upper in loops.iter().filter(|upper| upper.backing.contains(&device.number())) {
        // It goes by itself with its last user if it was set up by `mount -o loop`.
        if upper.open().is_none() {
            continue;
        }
        release_at_depth(&upper.device, loops, depth + 1)?;
        if depth > 0 || view::source_of(&upper.device)?.as_ref() != Some(device) {
            remove(&upper.device, || upper.detach())?;
        }
    }
    for partition in device.partitions()? {
        release_at_depth(&partition, loops, depth + 1)?;
        let number = partition.attribute("partition")?.and_then(|number| number.parse().ok());
        let number = number.ok_or_else(|| error!(Internal, "{partition} has no partition number"))?;
        remove(&partition, || sys::forget_partition(&File::open(device.path())?, number))?;
    }
    // The list is read again each time, because a holder can also lie on another holder.
    while let Some(holder) = device.holders()?.pop() {
        release_at_depth(&holder, loops, depth + 1)?;
        remove_holder(&holder)?;
        ensure!(!device.holders()?.contains(&holder), Busy, "{holder} still holds {device}; retry");
    }
    // It comes last, when nothing else explains why a filesystem is still active.
    swap::search_and_turn_off(device)
}

fn remove_holder(holder: &Device) -> Result<()> {
    if holder.attribute("dm/name")?.is_some() {
        return remove(holder, || device_mapper(DeviceMapperRequest::Remove, holder));
    }
    if holder.attribute("md/array_state")?.is_some() {
        // This stops the array, and leaves its superblocks.
        return remove(holder, || fs::write(holder.sysfs_path().join("md/array_state"), "clear"));
    }
    bail!(Precondition, "a workload has left {holder} on the volume; remove that device on the node")
}

fn remove(device: &Device, attempt: impl Fn() -> io::Result<()>) -> Result<()> {
    step(format_args!("removing {device}, which a workload has left on the volume"));
    let removed = poll(BUSY_TIMEOUT, || match attempt() {
        Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => Ok(None),
        other => other.map(Some),
    });
    ensure!(
        removed.context(format_args!("remove {device}"))?.is_some(),
        Precondition,
        "a workload has left {device} on the volume, and it is still open, by {}; end that",
        holders_of(device)
    );
    tracing::warn!("removed {device}, which a workload had left on the volume");
    Ok(())
}

fn device_mapper(request: DeviceMapperRequest, device: &Device) -> io::Result<()> {
    sys::device_mapper_ioctl(&File::open("/dev/mapper/control")?, request, device.number())
}

/// The path that sysfs shows for a loop device's file is a path in the workload's container, so each device must be asked.
fn attached_loops() -> Result<Vec<AttachedLoop>> {
    let mut loops = Vec::new();
    for device in Device::all()?.into_iter().filter(|device| device.name().starts_with("loop")) {
        // The loop devices of rbd-fuse have a label, and lie on no other device.
        if Mapping::of(device.clone())?.is_none_or(|mapping| mapping.label.is_some()) {
            continue;
        }
        // The kernel examines the file, which hangs if it is on a network filesystem that is down.
        let (path, (sender, receiver)) = (device.path(), mpsc::channel());
        let ask = move || sender.send(File::open(path).and_then(|file| sys::loop_backing_devices(&file)));
        thread::Builder::new().spawn(ask).context("start a thread")?;
        if let Ok(Ok(backing)) = receiver.recv_timeout(LOOP_STATUS_TIMEOUT) {
            loops.push(AttachedLoop { device, backing });
        }
    }
    Ok(loops)
}
