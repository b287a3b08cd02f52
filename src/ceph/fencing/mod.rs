//! Ceph's clients and its blocklist, and the leased lock that the blocklist enforces.

pub mod absence;
pub mod clients;
pub mod lasting_fence;
pub mod networks;
pub mod pool_lock;
pub mod watcher_scan;
