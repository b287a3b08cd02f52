//! The rules on a node. What is staged or published is read from the kernel on every call.

mod attach;
mod expand;
mod format;
mod path;
mod publish;
mod site;
mod source;
mod stage;
mod stats;
mod volume_mount;

use std::sync::Arc;

pub use path::NodePath;
pub use publish::{PublishRequest, publish, unpublish};
pub use site::Handle;
pub use stage::{StageRequest, unstage};
pub use stats::{Stats, Usage};

use crate::host::mapping::Mounter;
use crate::volume::Backend;

pub struct Node {
    backend: Arc<Backend>,
    default_mounter: Mounter,
    probes: stats::Probes,
}

impl Node {
    pub fn new(backend: Arc<Backend>, default_mounter: Mounter) -> Self {
        Self { backend, default_mounter, probes: stats::Probes::default() }
    }
}
