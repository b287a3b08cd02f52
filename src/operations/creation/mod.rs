//! CreateVolume, for an empty volume and for a volume that starts with the data of a snapshot or another volume.

pub mod clone_source;
pub mod content_source;
pub mod copy;
pub mod create;
pub mod new_keys;
pub mod owner;
pub mod populate;
pub mod reencryption;
