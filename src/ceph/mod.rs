//! Safe handles over librados and librbd. An image holds its pool, which holds its cluster.
#![allow(unsafe_code, reason = "this is the binding layer")]

mod cluster;
mod connections;
mod encoding;
mod error;
mod ffi;
mod header;
mod image;
mod layout;
mod monmap;
mod name_lock;
mod object;
mod pool;
mod trash;

pub use cluster::Cluster;
pub use connections::Connections;
pub use header::{Header, ImageId};
pub use image::{Image, Mirroring, SnapshotKind};
pub use layout::{Features, Layout, Striping};
pub use name_lock::NameLock;
pub use pool::Pool;
pub use trash::TrashEntry;
