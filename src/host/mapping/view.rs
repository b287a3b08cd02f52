//! Read-only views of a writable device. A read-only bind mount of a device node stops no
//! write, so a raw block volume is published read-only through a loop device.

use std::path::Path;

use super::loop_device;
use crate::error::Result;
use crate::host::Device;

/// The device that `view` shows, if it is a view.
pub fn source_of(view: &Device) -> Result<Option<Device>> {
    let Some(file) = loop_device::backing_file(view)? else { return Ok(None) };
    // The path loses its `/dev` once the container that opened it is gone.
    let is_node = file.parent().is_some_and(|parent| parent == Path::new("/dev") || parent == Path::new("/"));
    match file.file_name().and_then(|name| name.to_str()) {
        Some(name) if is_node && view.is_read_only()? => Device::named(name),
        _ => Ok(None),
    }
}

pub fn all_of(device: &Device) -> Result<Vec<Device>> {
    let mut views = Vec::new();
    for candidate in Device::all()? {
        if source_of(&candidate)?.as_ref() == Some(device) {
            views.push(candidate);
        }
    }
    Ok(views)
}

/// All read-only publications of a device share one view.
pub fn find_or_create(device: &Device) -> Result<Device> {
    let view = match all_of(device)?.pop() {
        Some(view) => view,
        None => loop_device::attach(&device.open()?)?,
    };
    loop_device::bypass_cache(&view, device)?;
    loop_device::resize(&view)?;
    Ok(view)
}

pub fn refresh_all(device: &Device) -> Result<()> {
    all_of(device)?.iter().try_for_each(loop_device::resize)
}

pub fn remove_all(device: &Device) -> Result<()> {
    all_of(device)?.iter().try_for_each(loop_device::detach)
}
