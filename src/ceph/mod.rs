//! Safe handles over librados and librbd. An image holds its pool, which holds its cluster.
//!
//! This module owns the C calls and RBD's on-disk format, and knows nothing of volumes or records. Every call blocks, and
//! has a timeout. An errno gets its meaning from the caller, since a missing pool, image and key are different answers.
//!
//! As in the C libraries, the calls hang on three handles: [`Cluster`], [`Pool`] and [`Image`]. Their methods are filed by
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
pub use contents::data_objects::Versions;
pub use contents::footprint::{NAMES_PER_QUESTION, windows_in};
pub use contents::rollback::RollbackTargets;
pub use error::{Absent, CephError};
pub use fencing::absence::{Absence, Clients};
pub use fencing::census::if_readable;
pub use fencing::clients::fences_in;
pub use fencing::networks::parse_network;
pub use fencing::pool_lock::PoolLock;
pub use mirroring::mirror::{Demotion, MirrorMode, Mirroring, PoolMirrorMode};
pub use mirroring::mirror_report::{MirrorReports, SiteReport, SiteState};
pub use pool::Pool;
pub use rbd::chain::Relative;
pub use rbd::emptying::Emptied;
pub use rbd::group::Group;
pub use rbd::header::{Header, ImageId, MetadataChanges};
pub use rbd::image::{Image, Watcher};
pub use rbd::layout::{DEFAULT_OBJECT_SIZE, Features, Layout, Striping};
pub use rbd::snapshot::{RbdSnapshot, SnapshotKind};
pub use rbd::template::{Defaults, Template};
pub use rbd::trash::{TRASH, TrashEntry};

#[cfg(any(test, feature = "fuzz"))]
pub fn fuzz(bytes: &[u8]) {
    let _ = (
        rbd::chain::decode_parent(bytes),
        fencing::clients::decode_receivers(bytes),
        rados::encoding::decode_string(bytes),
    );
    let _ = (rbd::trash::decode_entry("", bytes), contents::data_objects::decode_snapshot(bytes));
    let _ = contents::data_objects::decode_object_map(bytes, &Versions::default(), 0);
}
