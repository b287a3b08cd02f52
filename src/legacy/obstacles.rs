//! What ceph-csi may have put on an image that this driver cannot honour.

use crate::error::{Result, ensure};
use crate::volume::Stored;

const SERVICE_ACCOUNTS_KEY: &str = ".rbd.csi.ceph.com/serviceaccount";

/// For staging.
pub fn ensure_unrestricted(stored: &Stored) -> Result<()> {
    ensure!(
        stored.metadata(SERVICE_ACCOUNTS_KEY)?.trim_ascii().is_empty(),
        Precondition,
        "{stored} is restricted to some service accounts, which this driver cannot enforce; \
         to open it to all, remove its metadata key {SERVICE_ACCOUNTS_KEY}"
    );
    Ok(())
}
