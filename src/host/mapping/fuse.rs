//! The `rbd-fuse` daemon under a loop device. The label names its mount point and its source.

use std::fs::{self, DirBuilder, OpenOptions};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::{Label, MapRequest, Tag, Target, ceph_tool, loop_device};
use crate::error::{Context, Result, ensure};
use crate::host::program::{Program, is_running_with};
use crate::host::{Device, kernel, mount};

pub const NAME: &str = "rbd-fuse";

pub fn map(request: &MapRequest<'_>) -> Result<()> {
    let MapRequest { target: Target { access, pool, image, read_only }, label, .. } = request;
    ensure!(
        kernel::has_module("fuse", "/dev/fuse"),
        Precondition,
        "mounter rbd-fuse needs /dev/fuse, which this node lacks"
    );
    let mount_point = request.directory.join(label.to_string());
    DirBuilder::new().mode(0o700).create(&mount_point).context(format_args!("create {}", mount_point.display()))?;

    let (cluster, namespace) = (&access.cluster.id, &access.cluster.namespace);
    ceph_tool::for_cluster(Program::own_as(NAME), access)?
        .arg(&mount_point)
        .args([format!("--cluster-id={cluster}"), format!("--poolname={pool}"), format!("--namespace={namespace}")])
        .args([&format!("--image={image}"), "-o", &marker(label)])
        .run()?;

    let file = OpenOptions::new().read(true).write(!read_only).open(mount_point.join(image.as_str()));
    loop_device::attach(&file.context(format_args!("open {pool}/{image} through {NAME}"))?).map(drop)
}

/// The argument by which a staging finds its daemon, whichever release has started that.
fn marker(label: &Label) -> String {
    format!("fsname={label},direct_io,attr_timeout=0")
}

pub fn label_text(device: &Device) -> Result<Option<String>> {
    let directory_name = |file: PathBuf| Some(file.parent()?.file_name()?.to_str()?.to_owned());
    Ok(loop_device::backing_file(device)?.map(|file| directory_name(file).unwrap_or_default()))
}

pub fn is_served(label: &Label) -> Result<bool> {
    is_running_with(&marker(label))
}

pub fn refresh(device: &Device) -> Result<()> {
    // The kernel learns a FUSE file's new size only when somebody asks for it.
    loop_device::backing_file(device)?
        .map(fs::metadata)
        .transpose()
        .context(format_args!("ask {NAME} for the size"))?;
    loop_device::resize(device)
}

pub fn stop_all(directory: &Path, staging: Tag) -> Result<()> {
    for entry in fs::read_dir(directory).context(format_args!("list {}", directory.display()))? {
        let path = entry.context(format_args!("list {}", directory.display()))?.path();
        let label = path.file_name().and_then(|name| Label::parse(name.to_str()?));
        if let Some(label) = label.filter(|label| label.staging == staging) {
            mount::unmount_all(&path)?;
            ceph_tool::await_exit(NAME, &marker(&label))?;
            fs::remove_dir(&path).context(format_args!("remove {}", path.display()))?;
        }
    }
    Ok(())
}
