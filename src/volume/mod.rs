//! The rules for volumes: what is stored on an image, and how one is made, grown and deleted.

mod attendance;
mod backend;
mod background;
mod capability;
mod capacity;
mod chain;
mod create;
mod delete;
mod expand;
mod inspect;
mod keys;
mod locate;
mod modify;
mod paging;
mod parameters;
mod populate;
mod publish;
mod reachability;
mod reclaim;
pub mod record;
mod repair;
mod room;
mod scan;
mod stored;
mod templates;
mod undelete;
mod users;
mod validate;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use attendance::{Fencing, is_among};
pub use backend::{Backend, Session};
pub use background::{Backlog, Work};
pub use capability::{Access, AccessMode, AccessType, Capability};
pub use capacity::CapacityRange;
pub use chain::{ChainLimits, MAX_ANCESTORS, Purpose, ancestors};
pub use create::CreateRequest;
pub use delete::{clear_headless, ensure_unused};
pub use inspect::Report;
pub use keys::capacity_of;
pub use locate::id_for_existing;
pub use paging::{Page, PageRequest};
pub use parameters::{
    Class, Context, GroupClass, Limits, NodeOptions, OWNER_KEYS, ReplicationClass, Requirement, SnapshotClass, Strings,
    asks_for_encryption, boolean, fence_cluster, label_name,
};
pub use populate::TEMPORARY_SNAPSHOT_PREFIX;
pub use reachability::Reachability;
pub use reclaim::Reclaimed;
pub use record::{ContentSource, Contents, Protector, State};
pub use stored::{Entry, Stored};
pub use users::User;
pub use validate::Expectation;

use crate::ceph::Pool;
use crate::error::Result;
use crate::host::mapping::Mounter;
use crate::id::{ClusterId, PoolNumber};
use crate::legacy::VolumeRef;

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

/// A volume as the orchestrator sees it.
pub struct Volume {
    pub id: VolumeRef,
    pub size: u64,
    pub context: Strings,
    pub source: Option<ContentSource>,
    /// Empty if it can be used anywhere.
    pub topology: Strings,
}

pub struct Volumes {
    pub backend: Arc<Backend>,
    background: background::Background,
    pub settings: Settings,
    templates: templates::Templates,
    pools_with_trash: Mutex<HashSet<(ClusterId, PoolNumber)>>,
}

impl Volumes {
    /// Also takes up the purges and flattens that earlier processes left.
    pub fn start(backend: Arc<Backend>, settings: Settings) -> Result<Self> {
        Ok(Self {
            background: background::Background::start(backend.clone())?,
            backend,
            settings,
            pools_with_trash: Mutex::default(),
            templates: Default::default(),
        })
    }

    /// Frees the space of the pool's deleted images, after the reply.
    pub fn purge(&self, session: &Session, pool: &Pool) {
        self.background.purge(session, pool);
    }

    pub fn backlogs(&self) -> Vec<Backlog> {
        self.background.backlogs()
    }
}
