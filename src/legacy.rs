//! ceph-csi's formats. Its volumes are recognised, so that none is ever reported as gone.

use crate::error::{Result, ensure};

/// Fails for a handle that ceph-csi issued or that came from the in-tree plugin.
pub fn refuse_handle(text: &str) -> Result<()> {
    ensure!(
        !is_csi_handle(text) && !is_migration_handle(text),
        Precondition,
        "{text:?} is a ceph-csi volume handle, which this driver does not serve; use ceph-csi for this volume"
    );
    Ok(())
}

/// `0001-<length of the clusterID>-<clusterID>-<pool>-<UUID>`
fn is_csi_handle(text: &str) -> bool {
    const FIXED_BYTES: usize = 64;
    let hex = |range| text.get(range).and_then(|digits| usize::from_str_radix(digits, 16).ok());
    hex(0..4).is_some() && hex(5..9).is_some_and(|cluster_bytes| text.len() == FIXED_BYTES + cluster_bytes)
}

fn is_migration_handle(text: &str) -> bool {
    text.starts_with("mig") && text.contains("mons-") && text.contains("image-")
}
