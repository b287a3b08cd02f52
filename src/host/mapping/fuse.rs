//! The `rbd-fuse` daemon under a loop device. The label names its mount point and its source.

use std::fs::{self, DirBuilder, OpenOptions};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::{Label, MapRequest, Tag, Target, ceph_tool, loop_device};
use crate::error::{Context, Result, ensure};
use crate::host::program::is_running_with;
use crate::host::{Device, kernel, mount};

const NAME: &str = "rbd-fuse";

pub fn map(request: &MapRequest<'_>) -> Result<()> {
    let MapRequest { target: Target { access, pool, image, read_only }, label, .. } = request;
    ensure!(
        kernel::has_module("fuse", "/dev/fuse"),
        Precondition,
        "mounter rbd-fuse needs /dev/fuse, which this node lacks"
    );
    let mount_point = request.directory.join(label.to_string());
    DirBuilder::new().mode(0o700).create(&mount_point).context(format_args!("create {}", mount_point.display()))?;

    let namespace = Some(&access.cluster.namespace).filter(|namespace| !namespace.is_default());
    ceph_tool::program(NAME, access)?
        .arg(&mount_point)
        .args([format!("--poolname={pool}"), format!("--image={image}")])
        .args(namespace.map(|namespace| format!("--namespace={namespace}")))
        // rbd-fuse drops the errors of a flush, so no write may wait in a cache for one.
        .args(["--rbd-cache=false", "-o", &fuse_options(label)])
        .run()?;

    let file = OpenOptions::new().read(true).write(!read_only).open(mount_point.join(image.as_str()));
    loop_device::attach(&file.context(format_args!("open {pool}/{image} through {NAME}"))?).map(drop)
}

fn fuse_options(label: &Label) -> String {
    format!("fsname={label},direct_io,attr_timeout=0")
}

pub fn label_text(device: &Device) -> Result<Option<String>> {
    let directory_name = |file: PathBuf| Some(file.parent()?.file_name()?.to_str()?.to_owned());
    Ok(loop_device::backing_file(device)?.map(|file| directory_name(file).unwrap_or_default()))
}

pub fn is_served(label: &Label) -> Result<bool> {
    is_running_with(&fuse_options(label))
}

pub fn refresh(device: &Device) -> Result<()> {
    // The kernel learns a FUSE file's new size only when somebody asks for it.
    loop_device::backing_file(device)?
        .map(fs::metadata)
        .transpose()
        .context(format_args!("ask {NAME} for the size"))?;
    loop_device::resize(device)
}

pub fn stop_all(directory: &Path, site: Tag) -> Result<()> {
    for entry in fs::read_dir(directory).context(format_args!("list {}", directory.display()))? {
        let path = entry.context(format_args!("list {}", directory.display()))?.path();
        let label = path.file_name().and_then(|name| Label::parse(name.to_str()?));
        if let Some(label) = label.filter(|label| label.site == site) {
            mount::unmount_all(&path)?;
            ceph_tool::await_exit(NAME, &fuse_options(&label))?;
            fs::remove_dir(&path).context(format_args!("remove {}", path.display()))?;
        }
    }
    Ok(())
}
