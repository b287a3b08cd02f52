//! The operations of the node plugin, with one file for each call, and the background tasks that look after staged
//! volumes.
//!
//! Every call reads from the kernel what is staged or published. [`Node`] holds only state that may be lost in a
//! restart. A call may assume that no other call of this process works on its volume. Another driver process may work
//! on the volume, so the call locks the staging directory. Unstaging must work without Ceph.

pub mod device;
mod expand;
pub mod filesystem;
mod handle;
mod health;
mod location;
mod path;
pub mod periodic;
mod publish;
mod reclaim;
mod rotate;
pub mod staging;
mod stats;
mod volume_mount;

use std::sync::Arc;
use std::time::Duration;

pub use device::attachment_records::is_fenced;
pub use device::fuse_daemon::{FuseExport, serve_fuse};
pub use expand::expand_volume;
pub use handle::VolumeHandle;
pub use health::{unreachable_clusters, volume_health};
pub use location::NodeLocation;
pub use path::NodePath;
pub use publish::{PublishRequest, publish_volume, unpublish_volume};
pub use reclaim::trim_volume;
pub use rotate::rotate_key;
pub use staging::stage::{StageRequest, stage_volume};
pub use staging::unstage::unstage_volume;
pub use stats::{VolumeStats, VolumeUsage, volume_stats};
pub use volume_mount::{StagedVolume, staged_volumes};

use crate::error::Result;
use crate::host::mapping::Mounter;
use crate::params::Strings;
use crate::session::Backend;

/// The command-line settings of the node plugin.
pub struct NodeSettings {
    pub driver_name: String,
    pub domain_labels: Vec<String>,
    pub default_mounter: Mounter,
    /// How often the node reads the I/O limits of its volumes again.
    pub limit_interval: Duration,
}

/// The state that the calls of the node plugin share.
pub struct Node {
    pub backend: Arc<Backend>,
    settings: NodeSettings,
    pub location: NodeLocation,
    limits: periodic::limits::LimitKeeper,
    reattacher: periodic::nbd_reattach::Reattacher,
    staged_images: device::attachment_records::StagedImages,
    growths: expand::GrowthResults,
    probes: health::ReadProbes,
    stage_secrets: staging::restage::StageSecrets,
}

impl Node {
    /// Starts the background tasks of the node plugin.
    pub fn start(backend: Arc<Backend>, location: NodeLocation, settings: NodeSettings) -> Result<Self> {
        // Wrong flags are refused at once. But the start must not wait for the API server, because the volumes that are
        // staged already depend on this process.
        if !location.asks_kubernetes() {
            location.topology(&settings.driver_name, &settings.domain_labels)?;
        }
        let staged_images = device::attachment_records::StagedImages::default();
        periodic::record_mappings::start(
            backend.clone(),
            &settings.driver_name,
            &location.node,
            staged_images.clone(),
        )?;
        Ok(Self {
            limits: periodic::limits::LimitKeeper::start(
                backend.clone(),
                &settings.driver_name,
                settings.limit_interval,
            )?,
            reattacher: periodic::nbd_reattach::Reattacher::start(
                backend.clone(),
                &settings.driver_name,
                &location.node,
            )?,
            staged_images,
            growths: expand::GrowthResults::default(),
            probes: health::ReadProbes::default(),
            stage_secrets: staging::restage::StageSecrets::default(),
            backend,
            settings,
            location,
        })
    }

    /// Returns the node's topology for NodeGetInfo. This function may ask the Kubernetes API server.
    pub fn topology(&self) -> Result<Strings> {
        self.location.topology(&self.settings.driver_name, &self.settings.domain_labels)
    }
}
