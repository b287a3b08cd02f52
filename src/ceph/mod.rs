//! Safe handles over librados and librbd. An image holds its pool, which holds its cluster.
//!
//! This module owns the C calls and RBD's on-disk format, and knows nothing of volumes or records. Every call blocks, and
//! has a timeout. An errno gets its meaning from the caller, since a missing pool, image and key are different answers.
//!
//! As in the C libraries, the calls hang on three handles: [`Cluster`], [`Pool`] and [`Image`]. Their methods are filed by
//! subject, such as `trash` or `mirror`. No other module spreads a type over several files.
#![allow(unsafe_code, reason = "this is the binding layer")]

mod absence;
mod batch;
mod census;
mod chain;
mod clients;
mod cluster;
mod command;
mod connect;
mod connections;
mod data;
mod data_objects;
mod emptying;
mod encoding;
mod error;
mod exclusive_lock;
mod ffi;
mod footprint;
mod full;
mod group;
mod header;
mod image;
mod lasting_fence;
mod layout;
mod locked_name;
mod markers;
mod mirror;
mod mirror_report;
mod monmap;
mod name_lock;
mod networks;
mod notes;
mod object;
mod object_list;
mod omap;
mod osd_map;
mod pool;
mod report;
mod rollback;
mod snapshot;
mod template;
mod trash;
mod usage;
mod version;

pub use absence::{Absence, Clients};
pub use census::if_readable;
pub use chain::Relative;
pub use clients::fences_in;
pub use cluster::{ClientId, Cluster};
pub use connections::Connections;
pub use data::{Extent, merged};
pub use data_objects::Versions;
pub use emptying::Emptied;
pub use error::{Absent, CephError};
pub use footprint::{NAMES_PER_QUESTION, windows_in};
pub use full::PoolState;
pub use group::Group;
pub use header::{Header, ImageId, MetadataChanges};
pub use image::{Image, Watcher};
pub use layout::{Features, Layout, Striping};
pub use locked_name::LockedName;
pub use markers::MarkerKind;
pub use mirror::{Demotion, MirrorMode, Mirroring, PoolMirrorMode};
pub use mirror_report::{MirrorReports, SiteReport, SiteState};
pub use monmap::MonitorMap;
pub use name_lock::NameLock;
pub use networks::parse_network;
pub use pool::Pool;
pub use rollback::RollbackTargets;
pub use snapshot::{RbdSnapshot, SnapshotKind};
pub use template::{Defaults, Template};
pub use trash::TrashEntry;
pub use usage::PoolStatus;
pub use version::library_version;

#[cfg(any(test, feature = "fuzz"))]
pub fn fuzz(bytes: &[u8]) {
    let _ = (chain::decode_parent(bytes), clients::decode_receivers(bytes), encoding::decode_string(bytes));
    let _ = (trash::decode_entry("", bytes), data_objects::decode_snapshot(bytes));
    let _ = data_objects::decode_object_map(bytes, &Versions::default(), 0);
}
