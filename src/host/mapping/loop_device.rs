//! Loop devices.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use crate::error::{Context, Result, ensure, error};
use crate::host::holders::holders_of;
use crate::host::sys::{LoopRequest, loop_ioctl};
use crate::host::{Device, kernel};
use crate::progress::poll;

const CONTROL: &str = "/dev/loop-control";
const PATIENCE: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 250;

/// The device is read-only if the file was opened so.
pub fn attach(backing: &File) -> Result<Device> {
    ensure!(kernel::has_module("loop", CONTROL), Precondition, "this node has no loop devices ({CONTROL})");
    let attempt = || -> io::Result<String> {
        let name = format!("loop{}", loop_ioctl(&File::open(CONTROL)?, LoopRequest::FindFree)?);
        let device = OpenOptions::new().read(true).write(true).open(format!("/dev/{name}"))?;
        loop_ioctl(&device, LoopRequest::Attach(backing)).map(|_| name)
    };
    // Somebody else may take the free device first, or still be giving it up. One attempt can wait for any time
    // behind another's, so they are counted and not timed.
    let is_taken =
        |cause: &io::Error| cause.kind() == ErrorKind::ResourceBusy || cause.raw_os_error() == Some(libc::ENXIO);
    let name = (0..ATTEMPTS).find_map(|_| match attempt() {
        Err(cause) if is_taken(&cause) => {
            thread::sleep(PATIENCE / ATTEMPTS);
            None
        }
        outcome => Some(outcome),
    });
    let device = name.transpose().context("set up a loop device")?.map(|name| Device::named(&name)).transpose()?;
    device.flatten().ok_or_else(|| error!(Unavailable, "no loop device stayed free"))
}

pub fn backing_file(device: &Device) -> Result<Option<PathBuf>> {
    Ok(device.attribute("loop/backing_file")?.filter(|path| !path.is_empty()).map(PathBuf::from))
}

/// Direct I/O needs the sectors of the device below.
pub fn bypass_cache(device: &Device, below: &Device) -> Result<()> {
    let sector = below.attribute("queue/logical_block_size")?.and_then(|text| text.parse().ok()).unwrap_or(512);
    let opened = device.open()?;
    loop_ioctl(&opened, LoopRequest::BlockSize(sector))
        .and_then(|_| loop_ioctl(&opened, LoopRequest::BypassCache))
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
    ensure!(gone.is_some(), Precondition, "{device} is still open, by {}; end that", holders_of(device));
    Ok(())
}
