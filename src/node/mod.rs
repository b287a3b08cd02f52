//! The rules on a node. What is staged or published is read from the kernel on every call.

mod attach;
mod expand;
mod format;
mod heal;
mod inherited;
mod limits;
mod location;
mod path;
mod presence;
mod publish;
mod reclaim;
mod rotate;
mod site;
mod source;
mod stage;
mod stats;
mod unlock;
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

pub struct Settings {
    pub driver_name: String,
    pub default_mounter: Mounter,
    pub limit_interval: Duration,
    /// For stagings that the controller has not published with fencing.
    pub fencing: bool,
}

pub struct Node {
    pub backend: Arc<Backend>,
    settings: Settings,
    pub location: Location,
    limits: limits::LimitKeeper,
    healer: heal::Healer,
    departures: presence::Departures,
    probes: stats::Probes,
}

impl Node {
    pub fn start(backend: Arc<Backend>, location: Location, settings: Settings) -> Result<Self> {
        Ok(Self {
            limits: limits::LimitKeeper::start(backend.clone(), &settings.driver_name, settings.limit_interval)?,
            healer: heal::Healer::start(backend.clone(), &settings.driver_name, &location.node)?,
            departures: presence::Departures::default(),
            probes: stats::Probes::default(),
            backend,
            settings,
            location,
        })
    }
}
