//! What ceph-csi may have put on an image that this driver cannot honour.

use super::journal;
use crate::error::{Result, ensure};
use crate::volume::Stored;

const ENCRYPTION_KEYS: [&str; 2] = ["rbd.csi.ceph.com/encrypted", ".rbd.csi.ceph.com/encrypted"];
const SERVICE_ACCOUNTS_KEY: &str = ".rbd.csi.ceph.com/serviceaccount";

/// Served as it is, it would show its ciphertext or be given a filesystem in the clear.
pub fn ensure_plain(stored: &Stored, journal: Option<&journal::Entry>) -> Result<()> {
    let marks = stored.pool.header(&stored.image_id, &ENCRYPTION_KEYS)?.map(|header| header.metadata);
    ensure!(
        marks.unwrap_or_default().is_empty() && !journal.is_some_and(journal::Entry::is_encrypted),
        Precondition,
        "ceph-csi has encrypted {stored}, and this driver has no encryption; use ceph-csi for it"
    );
    Ok(())
}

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
