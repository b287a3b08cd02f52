//! Read-only views of a writable device. A view is a read-only loop device on top of the device.
//!
//! A read-only bind mount of a device node does not stop writes. So a raw block volume is published read-only through a
//! view.

use std::path::Path;

use super::loop_device;
use crate::error::Result;
use crate::host::Device;

/// Returns the device below `view`, or `None` if `view` is not a view.
pub fn source_of(view: &Device) -> Result<Option<Device>> {
    let Some(file) = loop_device::backing_file(view)? else { return Ok(None) };
    // The path loses its `/dev` prefix once the container that opened the device is gone.
    let is_node = file.parent().is_some_and(|parent| parent == Path::new("/dev") || parent == Path::new("/"));
    match file.file_name().and_then(|name| name.to_str()) {
        Some(name) if is_node && view.is_read_only()? => Device::named(name),
        _ => Ok(None),
    }
}

/// Lists the views of the device.
pub fn all_of(device: &Device) -> Result<Vec<Device>> {
    let mut views = Vec::new();
    for candidate in Device::all()? {
        if source_of(&candidate)?.as_ref() == Some(device) {
            views.push(candidate);
        }
    }
    Ok(views)
}

/// Returns a view of the device, and creates the view if there is none. All read-only publications of a device share
/// one view.
pub fn find_or_create(device: &Device) -> Result<Device> {
    let view = match all_of(device)?.pop() {
        Some(view) => view,
        None => loop_device::attach(&device.open()?)?,
    };
    loop_device::bypass_cache(&view, device)?;
    loop_device::resize(&view)?;
    Ok(view)
}

/// Resizes the views of the device after the device has grown.
pub fn refresh_all(device: &Device) -> Result<()> {
    for view in all_of(device)? {
        loop_device::resize(&view)?;
    }
    Ok(())
}

pub fn remove_all(device: &Device) -> Result<()> {
    for view in all_of(device)? {
        loop_device::detach(&view)?;
    }
    Ok(())
}
