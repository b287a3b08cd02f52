//! From the handle of a volume group or group snapshot of ceph-csi's to its entry in the journal.

use crate::cephcsi::GroupEntry;
use crate::config::Secrets;
use crate::error::{Kind, Result};
use crate::id::{Handle, Target};
use crate::session::Backend;

/// `None` is certain. No mirror carries a group, so it is only where its handle says.
pub fn find_ceph_csi_group(backend: &Backend, handle: &Handle, secrets: &Secrets) -> Result<Option<GroupEntry>> {
    let Target::Journaled(number, uuid) = &handle.target else { return Ok(None) };
    backend.config.listed_cluster(&handle.cluster)?;
    let mut outcome = Ok(None);
    for session in backend.connect(&handle.cluster, secrets)?.in_each_namespace() {
        // A user may be confined to one of two namespaces. ceph-csi's is the last.
        outcome = session.pool_numbered(*number)?.map_or(Ok(None), |pool| GroupEntry::read(&pool, uuid));
        if outcome.as_ref().map_or_else(|error| error.kind() != Kind::Denied, Option::is_some) {
            break;
        }
    }
    outcome
}
