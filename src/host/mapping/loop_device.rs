//! Loop devices.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Context, Result, ensure, error};
use crate::host::sys::{LoopRequest, loop_ioctl};
use crate::host::{Device, kernel};
use crate::progress::poll;

const CONTROL: &str = "/dev/loop-control";
const PATIENCE: Duration = Duration::from_secs(5);

/// The device is read-only if the file was opened so.
pub fn attach(backing: &File) -> Result<Device> {
    ensure!(kernel::has_module("loop", CONTROL), Precondition, "this node has no loop devices ({CONTROL})");
    let attempt = || -> io::Result<String> {
        let name = format!("loop{}", loop_ioctl(&File::open(CONTROL)?, LoopRequest::FindFree)?);
        let device = OpenOptions::new().read(true).write(true).open(format!("/dev/{name}"))?;
        loop_ioctl(&device, LoopRequest::Attach(backing)).map(|_| name)
    };
    // Somebody else may take the free device first, or still be giving it up.
    let name = poll(PATIENCE, || match attempt() {
        Err(cause) if cause.kind() == ErrorKind::ResourceBusy || cause.raw_os_error() == Some(libc::ENXIO) => Ok(None),
        other => other.map(Some),
    });
    let device = name.context("set up a loop device")?.map(|name| Device::named(&name)).transpose()?;
    device.flatten().ok_or_else(|| error!(Unavailable, "no loop device stayed free"))
}

pub fn backing_file(device: &Device) -> Result<Option<PathBuf>> {
    Ok(device.attribute("loop/backing_file")?.filter(|path| !path.is_empty()).map(PathBuf::from))
}

pub fn bypass_cache(device: &Device) -> Result<()> {
    loop_ioctl(&device.open()?, LoopRequest::BypassCache)
        .map(drop)
        .context(format_args!("turn on direct I/O for {device}"))
}

pub fn resize(device: &Device) -> Result<()> {
    loop_ioctl(&device.open()?, LoopRequest::Resize).map(drop).context(format_args!("resize {device}"))
}

pub fn detach(device: &Device) -> Result<()> {
    let attached = backing_file(device)?;
    loop_ioctl(&device.open()?, LoopRequest::Detach).context(format_args!("detach {device}"))?;
    // The kernel puts it off until the last user closes the device.
    let gone = poll(PATIENCE, || backing_file(device).map(|file| (file != attached).then_some(())))?;
    ensure!(gone.is_some(), Precondition, "{device} is still open; end the processes that use it");
    Ok(())
}
