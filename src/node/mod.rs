//! The node's calls, one file for each, and the threads that look after staged volumes.
//!
//! What is staged or published is read from the kernel on every call. [`Node`] holds only what may be lost in a restart.
//! A call may assume that no other call of this process works on its volume. Another process may, so it locks the staging
//! directory. Unstaging must work without Ceph.

mod announce;
mod attach;
mod client_notes;
mod expand;
mod format;
mod format_proof;
mod fsck;
mod fuse_daemon;
mod handle;
mod header_turn;
mod health;
mod inherited;
mod limits;
mod location;
mod nbd_image;
mod nbd_reattach;
mod path;
mod protocol;
mod publish;
mod readiness;
mod reclaim;
mod restage;
mod rotate;
mod route;
mod source;
mod stage;
mod staging_dir;
mod stats;
mod unlock;
mod unstage;
mod volume_mount;

use std::sync::Arc;
use std::time::Duration;

pub use client_notes::is_fenced;
pub use expand::expand_volume;
pub use fuse_daemon::{FuseExport, serve_fuse};
pub use handle::Handle;
pub use health::{unreachable_clusters, volume_health};
pub use location::Location;
pub use path::NodePath;
pub use publish::{PublishRequest, publish_volume, unpublish_volume};
pub use reclaim::trim_volume;
pub use rotate::rotate_key;
pub use stage::{StageRequest, stage_volume};
pub use stats::{Stats, Usage, volume_stats};
pub use unstage::unstage_volume;
pub use volume_mount::{Staging, stagings};

use crate::error::Result;
use crate::host::mapping::Mounter;
use crate::params::Strings;
use crate::session::Backend;

pub struct Settings {
    pub driver_name: String,
    pub domain_labels: Vec<String>,
    pub default_mounter: Mounter,
    pub limit_interval: Duration,
}

pub struct Node {
    pub backend: Arc<Backend>,
    settings: Settings,
    pub location: Location,
    limits: limits::LimitKeeper,
    reattacher: nbd_reattach::Reattacher,
    staged_images: client_notes::StagedImages,
    growths: expand::Growths,
    probes: health::Probes,
    stage_secrets: restage::StageSecrets,
}

impl Node {
    pub fn start(backend: Arc<Backend>, location: Location, settings: Settings) -> Result<Self> {
        // Wrong flags are refused at once. But the start must not wait for the API server, because the volumes that are
        // staged already depend on this process.
        if !location.asks_kubernetes() {
            location.topology(&settings.driver_name, &settings.domain_labels)?;
        }
        let staged_images = client_notes::StagedImages::default();
        announce::start(backend.clone(), &settings.driver_name, &location.node, staged_images.clone())?;
        Ok(Self {
            limits: limits::LimitKeeper::start(backend.clone(), &settings.driver_name, settings.limit_interval)?,
            reattacher: nbd_reattach::Reattacher::start(backend.clone(), &settings.driver_name, &location.node)?,
            staged_images,
            growths: expand::Growths::default(),
            probes: health::Probes::default(),
            stage_secrets: restage::StageSecrets::default(),
            backend,
            settings,
            location,
        })
    }

    /// The answer to NodeGetInfo, which may need the API server.
    pub fn topology(&self) -> Result<Strings> {
        self.location.topology(&self.settings.driver_name, &self.settings.domain_labels)
    }
}
