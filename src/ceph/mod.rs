//! Safe handles over librados and librbd. An [`Image`] keeps its [`Pool`] open, and a pool keeps its [`Cluster`]
//! connected.
//!
//! This module owns the C calls and RBD's on-disk format, and knows nothing of volumes or records. Every call blocks
//! and has a timeout. The caller decides what an errno means, because ENOENT may stand for a missing pool, image or
//! key.
//!
//! As in the C libraries, each call is a method of one of these three handles. The methods are grouped into files by
//! subject, such as `trash` or `mirror`. No other module spreads a type over several files.
#![allow(unsafe_code, reason = "this is the binding layer")]

mod connection;
mod contents;
mod error;
mod fencing;
mod ffi;
mod mirroring;
mod pool;
mod rados;
mod rbd;

pub use connection::cluster::{ClientId, Cluster};
pub use connection::connections::Connections;
pub use connection::full::PoolState;
pub use connection::monmap::MonitorMap;
pub use connection::usage::PoolStatus;
pub use connection::version::library_version;
pub use contents::data::{Extent, merged, windows};
pub use contents::data_objects::ObjectVersions;
pub use contents::footprint::{LISTED_NAMES_PER_LOOKUP, windows_in};
pub use contents::rollback::RollbackTargets;
pub use error::{Absent, CephError};
pub use fencing::absence::{Absence, Clients};
pub use fencing::clients::fences_in;
pub use fencing::networks::parse_network;
pub use fencing::pool_lock::PoolLock;
pub use fencing::watcher_scan::if_readable;
pub use mirroring::mirror::{Demotion, MirrorMode, Mirroring, PoolMirrorMode};
pub use mirroring::mirror_report::{MirrorReports, SiteReport, SiteState};
pub use pool::Pool;
pub use rbd::chain::RelatedImage;
pub use rbd::direct_purge::PurgeProgress;
pub use rbd::group::Group;
pub use rbd::header::{ImageHeader, ImageId, MetadataChanges};
pub use rbd::image::{Image, Watcher};
pub use rbd::layout::{DEFAULT_OBJECT_SIZE, Features, Layout, Striping};
pub use rbd::snapshot::{RbdSnapshot, SnapshotKind};
pub use rbd::template::{ImageTemplate, LayoutDefaults};
pub use rbd::trash::{TRASH, TrashEntry};

/// Passes the fuzzer's input to the decoders of Ceph's binary formats.
#[cfg(any(test, feature = "fuzz"))]
pub fn fuzz(bytes: &[u8]) {
    let _ = rbd::chain::decode_parent(bytes);
    let _ = fencing::clients::decode_notify_reply(bytes);
    let _ = rados::encoding::decode_string(bytes);
    let _ = rbd::trash::decode_entry("", bytes);
    let _ = contents::data_objects::decode_snapshot(bytes);
    let _ = contents::data_objects::decode_object_map(bytes, &ObjectVersions::default(), 0);
}
