//! Answers a delete whose ceph-csi handle leads to no image or group.

use crate::cephcsi::journal::JournalKind;
use crate::config::Secrets;
use crate::error::Result;
use crate::id::CephCsiHandle;
use crate::operations::Controller;
use crate::operations::cleanup::CleanupRequest;
use crate::resolve;

/// Fails unless the handle's image or group is certainly gone.
pub fn confirm_absence(
    controller: &Controller,
    handle: &CephCsiHandle,
    kind: JournalKind,
    secrets: &Secrets,
) -> Result<()> {
    let searched = resolve::confirm_handle_is_gone(&controller.backend, handle, kind, secrets)?;
    // An earlier attempt may have left an in-tree volume in the trash, and no journal entry leads a retry to that
    // image.
    if handle.in_tree_image().is_some() {
        for cluster in &searched {
            for pool in &cluster.pools {
                controller.cleanup.request(&cluster.session, pool, CleanupRequest::ScanTrash);
            }
        }
    }
    Ok(())
}
