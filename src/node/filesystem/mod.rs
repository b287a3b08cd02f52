//! Formats a device, or checks its filesystem, before the filesystem is mounted.

pub mod format;
pub mod format_proof;
pub mod fsck;
