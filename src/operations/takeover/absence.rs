//! What a delete does when a handle of ceph-csi has led to nothing.

use crate::resolve;

use crate::cephcsi::journal::Kind;
use crate::config::Secrets;
use crate::error::Result;
use crate::id::Handle;
use crate::operations::Controller;
use crate::operations::cleanup::CleanupRequest;

/// Fails unless the handle's image or group is certainly gone.
pub fn confirm_absence(controller: &Controller, handle: &Handle, kind: Kind, secrets: &Secrets) -> Result<()> {
    let searched = resolve::confirm_handle_is_gone(&controller.backend, handle, kind, secrets)?;
    // An in-tree volume has no journal entry that would lead a retry to what an earlier try has left in the trash.
    if handle.in_tree_image().is_some() {
        for cluster in &searched {
            for pool in &cluster.pools {
                controller.cleanup.request(&cluster.session, pool, CleanupRequest::ScanTrash);
            }
        }
    }
    Ok(())
}
