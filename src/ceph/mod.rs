//! Safe handles over librados and librbd. An image holds its pool, which holds its cluster.
#![allow(unsafe_code, reason = "this is the binding layer")]

mod batch;
mod chain;
mod clients;
mod cluster;
mod command;
mod connections;
mod data;
mod emptying;
mod encoding;
mod error;
mod ffi;
mod group;
mod header;
mod image;
mod layout;
mod mirror;
mod monmap;
mod name_lock;
mod networks;
mod notes;
mod object;
mod omap;
mod pool;
mod snapshot;
mod template;
mod trash;
mod usage;

pub use chain::Relative;
pub use cluster::{ClientId, Cluster};
pub use connections::Connections;
pub use data::{Extent, merged, windows};
pub use error::CephError;
pub use group::Group;
pub use header::{Header, ImageId, MetadataChanges};
pub use image::{Image, Watcher};
pub use layout::{Features, Layout, Striping};
pub use mirror::{Demotion, MirrorMode, MirrorReports, Mirroring, SiteReport, SiteState};
pub use name_lock::NameLock;
pub use networks::parse_network;
pub use pool::Pool;
pub use snapshot::{RbdSnapshot, SnapshotKind};
pub use template::{Defaults, Template};
pub use trash::TrashEntry;
pub use usage::PoolStatus;

#[cfg(any(test, feature = "fuzz"))]
pub fn fuzz(bytes: &[u8]) {
    let _ = (chain::decode_parent(bytes), clients::decode_receivers(bytes), encoding::decode_string(bytes));
    let _ = trash::decode_times(bytes);
}
