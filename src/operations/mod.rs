//! The controller's calls, one file for each call or small family. A file's header gives the order of its writes.
//!
//! Every call must assume that it can be killed or paused between any two steps, and that another process runs the same
//! call at the same time. It may assume that its request has been parsed. [`Controller`] holds settings and caches only.

pub mod catalog;
mod chain_limits;
pub mod changed_extents;
pub mod cleanup;
mod copier;
pub mod creation;
pub mod hand_back;
pub mod import;
pub mod migration;
mod paging;
mod replication;
pub mod revert;
mod snapshot;
mod takeover;
pub mod volume;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use chain_limits::ChainLimits;
pub use creation::create::{CreateRequest, create_volume};
pub use paging::{Page, PageRequest};
pub use replication::{
    Health, Promotion, Request, Subject, SyncInfo, VolumeGroup, create_group, delete_group, demote_replica,
    disable_replication, enable_replication, get_group, list_groups, modify_group, promote_replica, replicated_volumes,
    replication_info, resync_replica,
};
pub use snapshot::{
    BlockScan, GroupRequest, GroupSnapshot, create_group_snapshot, create_snapshot, delete_group_snapshot,
    delete_snapshot, ensure_room_for_snapshot, get_group_snapshot, get_snapshot, list_snapshots, scan_blocks,
    take_undo_snapshot,
};
pub use takeover::prepare_for_move;
pub use volume::capacity::available_capacity;
pub use volume::delete::delete_volume;
pub use volume::describe::Volume;
pub use volume::expand::expand_volume;
pub use volume::flatten::flatten_volume;
pub use volume::list::{Report, get_volume, list_volumes};
pub use volume::modify::modify_volume;
pub use volume::publish::{PublishRequest, publish_volume, unpublish_volume};
pub use volume::purge::{images_awaiting_purge, is_backup_of_deleted_image, purge_volume};
pub use volume::reclaim::sparsify_volume;
pub use volume::release::release_volume;
pub use volume::repair::{cancel_repair, request_repair};
pub use volume::undelete::undelete_volume;
pub use volume::validate::{Expectation, validate_volume};

use self::cleanup::CleanupQueue;
use self::creation::clone_source::CloneSources;
use crate::error::{Kind, Result};
use crate::host::mapping::Mounter;
use crate::kubernetes;
use crate::session::Backend;
use crate::store::{Orchestrator, Templates};

pub struct Settings {
    /// Whether the names of claims go on their images.
    pub set_metadata: bool,
    /// The orchestrator cluster's name, which goes on images with them.
    pub cluster_name: Option<String>,
    pub default_mounter: Mounter,
    pub chain: ChainLimits,
    pub fencing: bool,
    /// How long a deleted volume is kept, if its class does not say.
    pub retention: Duration,
}

pub struct Controller {
    pub backend: Arc<Backend>,
    pub cleanup: CleanupQueue,
    pub settings: Settings,
    pub clone_sources: CloneSources,
    own_cluster: OnceLock<Orchestrator>,
    templates: Templates,
    trash_index: takeover::TrashIndex,
}

impl Controller {
    /// Nobody serves the new controller's cleanup queue. A server starts the background scheduler for it, and a command does not.
    pub fn new(backend: Arc<Backend>, settings: Settings) -> Self {
        Self {
            cleanup: CleanupQueue::default(),
            backend,
            settings,
            clone_sources: Default::default(),
            own_cluster: OnceLock::new(),
            templates: Default::default(),
            trash_index: Default::default(),
        }
    }

    /// The Kubernetes or Nomad cluster that this controller serves.
    fn own_cluster(&self) -> Result<&Orchestrator> {
        if let Some(known) = self.own_cluster.get() {
            return Ok(known);
        }
        let mut cluster = Orchestrator { uid: None, name: self.settings.cluster_name.clone() };
        cluster.name.take_if(|name| name.is_empty());
        if kubernetes::is_in_pod() {
            match kubernetes::cluster_uid() {
                Ok(uid) => cluster.uid = Some(uid),
                Err(error) if error.kind() == Kind::Unavailable => return Err(error),
                // ceph-csi's roles, for example, do not allow reading the namespace.
                Err(error) => tracing::warn!("only --clustername can tell this cluster from another cluster: {error}"),
            }
        }
        Ok(self.own_cluster.get_or_init(|| cluster))
    }
}
