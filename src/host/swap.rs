//! Turns off swap that a workload has put on a device, or in a file on the device.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::filesystem::open_active_root;
use super::mount::unescape;
use super::{Device, sys};
use crate::error::{Context, Result};
use crate::progress::step;

pub fn turn_off(device: &Device) -> Result<()> {
    let areas = active_areas();
    if areas.is_empty() {
        return Ok(());
    }
    // The kernel recognizes a device by any of its nodes.
    turn_off_path(device, &device.path())?;
    let Some(root) = open_active_root(device)? else { return Ok(()) };
    let root_path = PathBuf::from(format!("/proc/self/fd/{}", root.as_raw_fd()));
    // The listed path leads through the workload's own mounts. Only its end is a path in the filesystem.
    for area in areas {
        for skipped in 1..area.components().count() {
            let candidate = root_path.join(area.components().skip(skipped).collect::<PathBuf>());
            if fs::symlink_metadata(&candidate).is_ok_and(|file| file.is_file() && file.dev() == device.number()) {
                turn_off_path(device, &candidate)?;
            }
        }
    }
    Ok(())
}

fn turn_off_path(device: &Device, path: &Path) -> Result<()> {
    step(format_args!("making sure that no swap is on {device}"));
    match sys::swap_off(path) {
        Ok(()) => tracing::warn!("turned off the swap that a workload had left on {device}"),
        Err(cause) if cause.raw_os_error() == Some(libc::ENOMEM) => {
            return Err(cause)
                .context(format_args!("turn off the swap on {device} until the node has more free memory"));
        }
        // It is no swap. If it is, the unmap fails and says that the device is in use.
        Err(cause) => tracing::debug!("no swap was turned off at {}: {cause}", path.display()),
    }
    Ok(())
}

/// A kernel without swap has no such list.
fn active_areas() -> Vec<PathBuf> {
    let list = fs::read("/proc/swaps").unwrap_or_default();
    let mut areas = Vec::new();
    for line in list.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"/")) {
        areas.extend(line.split(u8::is_ascii_whitespace).next().map(|path| PathBuf::from(unescape(path))));
    }
    areas
}
