//! The rules on a node. What is staged or published is read from the kernel on every call.

mod attach;
mod expand;
mod format;
mod heal;
mod inherited;
mod limits;
mod location;
mod path;
mod publish;
mod site;
mod source;
mod stage;
mod stats;
mod volume_mount;

use std::sync::Arc;
use std::time::Duration;

pub use location::Location;
pub use path::NodePath;
pub use publish::{PublishRequest, publish, unpublish};
pub use site::Handle;
pub use stage::StageRequest;
pub use stats::{Stats, Usage};
pub use volume_mount::{Staging, stagings};

use crate::error::Result;
use crate::host::mapping::Mounter;
use crate::volume::Backend;

pub struct Node {
    backend: Arc<Backend>,
    default_mounter: Mounter,
    pub location: Location,
    limits: limits::LimitKeeper,
    healer: heal::Healer,
    probes: stats::Probes,
}

impl Node {
    pub fn start(
        backend: Arc<Backend>,
        driver_name: &str,
        default_mounter: Mounter,
        location: Location,
        limit_interval: Duration,
    ) -> Result<Self> {
        let limits = limits::LimitKeeper::start(backend.clone(), limit_interval)?;
        let healer = heal::Healer::start(backend.clone(), driver_name, &location.node)?;
        Ok(Self { backend, healer, default_mounter, location, limits, probes: stats::Probes::default() })
    }
}
