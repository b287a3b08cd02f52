//! Finds the journal entry of a volume group or group snapshot that ceph-csi has made.

use crate::cephcsi::GroupEntry;
use crate::config::Secrets;
use crate::error::{Kind, Result};
use crate::id::{CephCsiHandle, HandleTarget};
use crate::session::Backend;

/// Returns the group's journal entry, or `None` if the group is certainly gone.
///
/// Mirroring does not copy a group to another site, so only the handle's own pool is read.
pub fn find_ceph_csi_group(backend: &Backend, handle: &CephCsiHandle, secrets: &Secrets) -> Result<Option<GroupEntry>> {
    let HandleTarget::Journaled(number, uuid) = &handle.target else { return Ok(None) };
    backend.config.listed_cluster(&handle.cluster)?;
    // A Ceph user may be confined to one of two namespaces. ceph-csi uses the last namespace, so only a refusal in the
    // last namespace counts.
    let mut last_answer = Ok(None);
    for session in backend.connect(&handle.cluster, secrets)?.in_each_namespace() {
        last_answer = match session.pool_by_number(*number)? {
            Some(pool) => GroupEntry::read(&pool, uuid),
            None => Ok(None),
        };
        match &last_answer {
            Ok(None) => {}
            Err(refusal) if refusal.kind() == Kind::Denied => {}
            Ok(Some(_)) | Err(_) => break,
        }
    }
    last_answer
}
