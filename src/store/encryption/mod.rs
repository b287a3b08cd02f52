//! The keys that a volume has in a KMS, from before they are stored until after they are removed.

pub mod keys;
pub mod pending_keys;
