//! RBD images: their headers, snapshots, clones and groups, and the trash.

pub mod by_name;
pub mod chain;
pub mod direct_purge;
pub mod exclusive_lock;
pub mod group;
pub mod header;
pub mod image;
pub mod layout;
pub mod snapshot;
pub mod template;
pub mod trash;
