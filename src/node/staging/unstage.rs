//! NodeUnstageVolume. With the staging directory locked, in this order:
//!
//! 1. Replace a dead rbd-nbd, so that unsynced writes can be saved.
//! 2. Undo what workloads have left behind, such as a frozen filesystem or a loop device.
//! 3. Unmount, flush, close dm-crypt and unmap.
//! 4. Remove this node's attachment record from the image, if Ceph answers.
//!
//! The record is removed last, because a node that finds no record maps the volume without fencing this node.

use super::staging_dir::StagingDir;
use crate::error::Result;
use crate::node::Node;
use crate::node::device::attachment_records::remove_after_unmap;
use crate::node::handle::VolumeHandle;
use crate::node::path::{MountPoint, NodePath};

pub fn unstage_volume(node: &Node, staging: &NodePath, handle: &VolumeHandle) -> Result<()> {
    let staging_dir = StagingDir::open(staging, handle)?;
    node.reattacher.reattach_before_unstage(&staging_dir)?;
    staging_dir.clear()?;
    if staging_dir.exists() {
        MountPoint::remove(&staging_dir.restage_marker())?;
    }
    node.stage_secrets.forget(handle);
    node.limits.forget(handle);
    node.growths.forget(handle);
    remove_after_unmap(node, handle);
    Ok(())
}
