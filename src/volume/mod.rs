//! The rules for volumes: what is stored on an image, and how one is made, grown and deleted.

mod backend;
mod capability;
mod capacity;
mod create;
mod delete;
mod expand;
mod locate;
mod parameters;
mod purge;
mod record;
mod stored;
mod validate;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

pub use backend::{Backend, Session};
pub use capability::{AccessMode, AccessType, Capability};
pub use capacity::CapacityRange;
pub use create::CreateRequest;
pub use locate::parse_handle;
pub use parameters::{Class, Context, NodeOptions, Strings, boolean};
pub use record::Contents;
pub use stored::{Entry, Stored};
pub use validate::Expectation;

use crate::error::Result;
use crate::host::mapping::Mounter;
use crate::id::{ClusterId, InstanceId, PoolNumber, VolumeId};

pub struct Settings {
    pub instance: InstanceId,
    /// Whether the names of claims go on their images.
    pub set_metadata: bool,
    /// The orchestrator cluster's name, which goes on images with them.
    pub cluster_name: Option<String>,
    pub default_mounter: Mounter,
}

/// A volume as the orchestrator sees it.
pub struct Volume {
    pub id: VolumeId,
    pub size: u64,
    pub context: Strings,
}

pub struct Volumes {
    backend: Arc<Backend>,
    purger: purge::Purger,
    settings: Settings,
    pools_with_trash: Mutex<HashSet<(ClusterId, PoolNumber)>>,
}

impl Volumes {
    /// Also starts purging what earlier processes left in the trash.
    pub fn start(backend: Arc<Backend>, settings: Settings) -> Result<Self> {
        Ok(Self {
            purger: purge::Purger::start(backend.clone())?,
            backend,
            settings,
            pools_with_trash: Mutex::default(),
        })
    }
}
